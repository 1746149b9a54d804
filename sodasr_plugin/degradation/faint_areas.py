"""Denoising the SR of a real camera's photos where they have little contrast. Images are (B, C, H, W).

In-camera denoising leaves faint low-frequency noise that the degradation model lacks, so a PSNR-trained network
amplifies it as if it were detail.
"""

from torch import Tensor
from torch.nn import functional as F

from sodasr_plugin.degradation.model import apply_gaussian_blur
from sodasr_plugin.image_ops import compute_luma, downsample_and_clamp, upsample_bicubic

_FAINT_DETAIL_STD, _FINE_NOISE_STD, _COARSE_NOISE_STD = 2 / 255, 1 / 255, 0.7 / 255


def denoise_faint_areas(sr: Tensor, lq: Tensor, strength: float = 1) -> Tensor:
    """Where `lq` has only faint detail, remove what `sr` has above the LQ's resolution, and restore the LQ's color.

    Two coarser bands are removed where they are at the level of noise. No step depends on the estimated degradation.
    """
    scale = sr.shape[-1] // lq.shape[-1]
    fine_energy = _measure_band_energy(lq - apply_gaussian_blur(lq, 1))
    coarse_energy = _measure_band_energy(_split_bands(compute_luma(lq))[1])
    fine_weight = 1 / (1 + (fine_energy / _FINE_NOISE_STD**2) ** 2)
    coarse_weight = fine_weight / (1 + (coarse_energy / _COARSE_NOISE_STD**2) ** 2)  # Defocused detail is coarse only.
    denoised = downsample_and_clamp(sr, scale)
    denoised = denoised + apply_gaussian_blur(lq - denoised, 6, margin=16)
    fine_band, coarse_band = _split_bands(denoised)
    denoised = denoised - fine_weight * fine_band - coarse_weight * compute_luma(coarse_band)
    weight = F.interpolate(strength / (1 + fine_energy / _FAINT_DETAIL_STD**2), scale_factor=scale, mode="bilinear")
    return sr.lerp(upsample_bicubic(denoised, scale), weight)


def _split_bands(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the detail that a blur of 1.2 pixels removes, and what a blur of 4 pixels removes in addition."""
    blurred = apply_gaussian_blur(images, 1.2)
    return images - blurred, blurred - apply_gaussian_blur(images, 4, margin=12)


def _measure_band_energy(band: Tensor) -> Tensor:
    """Return the local mean square. The wide window is stable on noise; the narrow one detects an isolated line."""
    energy = band.square().mean(1, keepdim=True)
    return apply_gaussian_blur(energy, 5, margin=16).maximum(0.75 * apply_gaussian_blur(energy, 1.5)).clamp(min=0)
