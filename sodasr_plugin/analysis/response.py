"""Measuring a network's response on LQ images, without ground truth."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from sodasr_plugin.degradation.back_projection import remove_blooming
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.image_ops import (
    apply_frequency_filter,
    compute_luma,
    compute_windowed_spectrum,
    crop_border,
    downsample_and_clamp,
    get_frequency_grid,
    measure_texture,
)

BANDS = (0.04, 0.09, 0.16, 0.24, 0.32, 0.42)
"""The center frequencies at which gains are measured, in cycles per LQ pixel."""

_BAND_EDGES = (0.02, 0.06, 0.12, 0.2, 0.28, 0.36, 0.5)
_BAND_WEIGHTS = (0.15, 0.25, 0.25, 0.2, 0.1, 0.05)
_MARGIN = 4
_LOW_PASS_RESPONSE = Degradation.create_gaussian(blur=1).compute_frequency_response

Network = Callable[[Tensor], Tensor]
Gains = tuple[float, ...]


@dataclass(frozen=True)
class NetworkResponse:
    """A network's effect on a group's images. Amplitudes are in 8-bit units."""

    gain: Gains
    """The downsampled SR's gain over the LQ in each of `BANDS`."""
    color_shift: float
    """The mean absolute difference of the channel means, with or without the LQ's blooming, whichever is less."""
    lr_consistency_error: float
    """The low-pass RMSE between the degraded SR and the LQ."""
    noise: float
    """The SR's standard deviation on a degraded constant image."""
    texture: float
    """The mean absolute value of the SR's highest octave."""


@torch.no_grad()
def measure_network_response(network: Network, lq: Tensor, output: Tensor, degradation: Degradation) -> NetworkResponse:
    """`output` is `network`'s SR of `lq` (N, C, H, W)."""
    scale = output.shape[-1] // lq.shape[-1]
    returned = downsample_and_clamp(output, scale)
    bloom_free_lq = remove_blooming(lq, output, degradation)
    shifts = torch.stack([crop_border(returned - each, _MARGIN).mean((2, 3)) for each in (lq, bloom_free_lq)])
    plain = lq[:2].mean((2, 3), keepdim=True).expand(-1, -1, 24 * scale, 24 * scale)
    return NetworkResponse(
        gain=estimate_band_gains(lq, returned),
        color_shift=255 * float(shifts.abs().amin(0).mean()),
        lr_consistency_error=_compute_low_pass_rmse(_apply_linear_degradation(returned, degradation), bloom_free_lq),
        noise=255
        * float(
            crop_border(compute_luma(network(degradation.apply_seeded_degradation(plain, scale))), _MARGIN * scale)
            .std((2, 3))
            .mean()
        ),
        texture=255 * measure_texture(crop_border(output.clamp(0, 1), _MARGIN * scale)),
    )


def measure_noise_floor(lq: Tensor, degradation: Degradation) -> float:
    """Return the LR-consistency error that noise and compression cause even for a perfect SR."""
    return _compute_low_pass_rmse(
        degradation.apply_seeded_degradation(lq, 1), _apply_linear_degradation(lq, degradation)
    )


def _apply_linear_degradation(ideal: Tensor, degradation: Degradation) -> Tensor:
    return apply_frequency_filter(ideal, degradation.compute_frequency_response).clamp(0, 1)


def _compute_low_pass_rmse(a: Tensor, b: Tensor) -> float:
    return 255 * float(crop_border(apply_frequency_filter(a - b, _LOW_PASS_RESPONSE), _MARGIN).square().mean().sqrt())


def estimate_band_gains(before: Tensor, after: Tensor) -> Gains:
    """Return the least-squares factor from `before` to `after` in each band."""
    a, b = compute_windowed_spectrum(compute_luma(before)), compute_windowed_spectrum(compute_luma(after))
    radius = torch.hypot(*get_frequency_grid(before))
    bands = torch.stack([(radius >= low) & (radius < high) for low, high in pairwise(_BAND_EDGES)])
    shared, power = ((bands * x.sum((0, 1))).sum((1, 2)) + 1e-6 for x in ((a.conj() * b).real, a.abs().square()))
    return tuple((shared / power).tolist())


def compute_gain_distance(a: Gains, b: Gains) -> float:
    """Return the weighted mean relative difference between two sets of gains."""
    return sum(w * 2 * abs(x - y) / max(x + y, 0.2) for w, x, y in zip(_BAND_WEIGHTS, a, b, strict=True))


def measure_detailed_fraction(crops: Tensor) -> float:
    """Return the fraction of 16x16 blocks whose RMS horizontal gradient exceeds 1.5/255."""
    slopes = F.avg_pool2d(compute_luma(crops).diff(dim=-1).square(), 16).sqrt()
    return float((slopes > 1.5 / 255).float().mean())
