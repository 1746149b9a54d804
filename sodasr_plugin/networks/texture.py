"""Detecting networks that synthesize texture."""

from collections.abc import Callable

import torch
from torch import Tensor

from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.image_ops import (
    compute_windowed_spectrum,
    crop_border,
    extract_high_frequencies,
    get_frequency_grid,
    measure_texture,
    upsample_bicubic,
)

_BLUR_DEGRADATION = Degradation.create_gaussian(blur=0.7)


@torch.no_grad()
def detect_texture_synthesis(network: Callable[[Tensor], Tensor], hr: Tensor, scale: int) -> bool:
    """Return whether `network` synthesizes high frequencies, as a GAN does, instead of recovering them.

    A blurred LQ of `hr` has almost none. A PSNR-trained network then outputs about as little texture as bicubic
    upsampling, and half as much as for a sharp LQ. A GAN outputs far more, and nearly as much.
    """
    sharp, soft = (
        degradation.apply_seeded_degradation(hr, scale) for degradation in (Degradation(), _BLUR_DEGRADATION)
    )
    outputs = [
        crop_border(output, 4 * scale) for output in (network(sharp), network(soft), upsample_bicubic(soft, scale))
    ]
    from_sharp, from_soft, from_bicubic = map(measure_texture, outputs)
    # The more a network adds to bicubic's texture, the less it needs to match its own on a sharp LQ.
    adds_texture = any(
        from_soft > min_gain * from_bicubic and from_soft > min_retention * from_sharp
        for min_gain, min_retention in ((1.5, 0.63), (1.9, 0.55))
    )
    return adds_texture and _measure_aperiodic_fraction(outputs[1], scale) > 0.2


def _measure_aperiodic_fraction(output: Tensor, scale: int) -> float:
    """Return the fraction of the highest octave's power that is not a checkerboard artifact."""
    power = compute_windowed_spectrum(extract_high_frequencies(output)).abs().square()
    from_grid = torch.hypot(*((frequency * scale + 0.5) % 1 - 0.5 for frequency in get_frequency_grid(output)))
    return float((power * (from_grid > 0.3)).sum() / power.sum())
