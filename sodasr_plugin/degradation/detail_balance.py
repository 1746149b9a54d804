"""Correcting the spectrum of an adapted GAN's SR. Images are (B, C, H, W).

docs/method.md gives the measurements behind the constants.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sodasr_plugin.degradation.model import apply_gaussian_blur
from sodasr_plugin.image_ops import compute_luma

_HALO_ATTENUATION = 0.1
_CHROMA_GAIN = 0.7
_CHROMA_STD = 2.5
"""In LQ pixels."""
_MAX_CHROMA_BOOST = 3 / 255


class DetailLimit(NamedTuple):
    """How far `compute_excess_detail` attenuates the finest band."""

    max_octave_ratio: float
    min_gain: float
    faint_texture_std: float


CAMERA_DETAIL_LIMIT = DetailLimit(0.33, 0.5, 0.6 / 255)
"""For a network trained on a real camera's photos."""
SHARP_PHOTO_DETAIL_LIMIT = DetailLimit(0.55, 0.3, 2 / 255)
"""For a network trained on the bundled sharp photos. A lower ratio visibly softens edges."""


def compute_chroma_correction(downsampled_sr: Tensor) -> Tensor:
    """Return an LQ-sized correction that restores faint color detail.

    Cameras denoise chroma more than luma. Strong color edges survive that, so their boost is limited.
    """
    chroma = downsampled_sr - compute_luma(downsampled_sr)
    detail = chroma - apply_gaussian_blur(chroma, _CHROMA_STD)
    energy = apply_gaussian_blur(detail.square().mean(1, keepdim=True), 1).clamp(min=0)
    return _CHROMA_GAIN * detail * (1 + energy / _MAX_CHROMA_BOOST**2).rsqrt()


def compute_excess_halo(downsampled_sr: Tensor) -> Tensor:
    """Return the LQ-sized part of the luma that remains of the camera's sharpening."""
    luma = compute_luma(downsampled_sr)
    return _HALO_ATTENUATION * (apply_gaussian_blur(luma, 0.6) - apply_gaussian_blur(luma, 1.4))


def compute_excess_detail(sr: Tensor, scale: int, limit: DetailLimit) -> Tensor:
    """Return the part of the luma's finest band that exceeds `limit.max_octave_ratio` times the next band, locally.

    A GAN synthesizes hairlines that no lens resolves. Faint texture is exempt.
    """
    luma = compute_luma(sr)
    once = _apply_binomial_blur(luma, 1)
    finest, coarser = luma - once, once - _apply_binomial_blur(once, 2)
    energies = F.avg_pool2d(torch.cat([finest, coarser], 1).square(), scale)
    finest_energy, coarser_energy = apply_gaussian_blur(energies, 1).clamp(min=1e-12).split(1, 1)
    gain = ((limit.max_octave_ratio**2 * coarser_energy + limit.faint_texture_std**2) / finest_energy).sqrt()
    return finest * F.interpolate(1 - gain.clamp(limit.min_gain, 1), scale_factor=scale, mode="bilinear")


def _apply_binomial_blur(images: Tensor, spacing: int) -> Tensor:
    """Filter both axes with (1, 2, 1) / 4, whose taps are `spacing` pixels apart. It is much faster than an FFT."""
    images = F.pad(images, (spacing,) * 4, "replicate")
    for dim in (2, 3):
        before, center, after = (images.narrow(dim, i * spacing, images.shape[dim] - 2 * spacing) for i in range(3))
        images = (before + after).add_(center, alpha=2)
    return images / 16
