"""Inverting a degradation: the Wiener filter, and back-projection of the LR residual. Images are (B, C, H, W)."""

from functools import partial

import torch
from torch import Tensor

from sodasr_plugin.degradation.detail_balance import (
    compute_chroma_correction,
    compute_excess_halo,
)
from sodasr_plugin.degradation.model import Degradation, apply_gaussian_blur
from sodasr_plugin.image_ops import (
    apply_frequency_filter,
    compute_luma,
    downsample_and_clamp,
    downsample_bicubic,
    normalize_to_unit_range,
    upsample_bicubic,
)

_WIENER_FLOOR = 0.003
_WIENER_UNCERTAINTY_SLOPE = 0.1
_MAX_FAINT_NOISE_STD = 2 / 255
"""Stronger noise makes `_split_residual` smooth the high band and drop its chroma."""
_MIN_BLOTCHY_JPEG_STD = 1 / 255
"""That of quality 90 without noise."""
_NOISE_GATE_FACTOR = 3
"""Pure noise then passes at about a tenth of its amplitude."""
_ROUNDING_VARIANCE = 1 / (12 * 255**2)


def compute_wiener_response(degradation: Degradation, uncertainty: float, fy: Tensor, fx: Tensor) -> Tensor:
    """H (1 + k) / (H^2 + k), where H is the degradation's response and k = 0.003 + 0.1 * uncertainty."""
    response = degradation.compute_frequency_response(fy, fx)
    floor = _WIENER_FLOOR + _WIENER_UNCERTAINTY_SLOPE * uncertainty
    return response * (1 + floor) / (response**2 + floor)


def apply_wiener_filter(lq: Tensor, degradation: Degradation, uncertainty: float) -> Tensor:
    """Estimate the bicubic downsampling of `lq`'s HR image."""
    return apply_frequency_filter(lq, partial(compute_wiener_response, degradation, uncertainty))


def correct_low_frequencies(pseudo_labels: Tensor, deconvolved_lq: Tensor) -> Tensor:
    """pseudo_labels + upsample(blur(deconvolved_lq - downsample(pseudo_labels), 0.7)). The blur prevents ringing."""
    scale = pseudo_labels.shape[-1] // deconvolved_lq.shape[-1]
    residual = deconvolved_lq.clamp(0, 1) - downsample_and_clamp(pseudo_labels, scale)
    return (pseudo_labels + upsample_bicubic(apply_gaussian_blur(residual, 0.7), scale)).clamp(0, 1)


def extract_lost_chroma(downsampled_sr: Tensor, degradation: Degradation) -> Tensor:
    """Return the chroma detail of `downsampled_sr` that compression removes, and that the LQ therefore cannot show."""
    if not degradation.chroma_blur:
        return torch.zeros_like(downsampled_sr)
    chroma = downsampled_sr - compute_luma(downsampled_sr)
    return chroma - apply_gaussian_blur(chroma, degradation.chroma_blur)


def remove_blooming(lq: Tensor, sr: Tensor, degradation: Degradation) -> Tensor:
    """Return `lq` as it would be with a `degradation.gamma` of 1, given its SR. The rest of this module is then linear.

    A blur in linear light spreads bright detail over dark detail, which raises the local mean of the pixel values.
    """
    if degradation.gamma == 1:
        return lq
    scale = sr.shape[-1] // lq.shape[-1]
    light, pixels = (
        apply_frequency_filter(downsample_bicubic(each, scale), degradation.compute_blur_response)
        for each in (degradation.convert_to_light(sr), sr.clamp(0, 1))
    )
    blooming = degradation.convert_to_pixels(light) - pixels.clamp(min=0)
    return lq - apply_frequency_filter(blooming, degradation.compute_processing_response)


def compute_lr_residual(sr: Tensor, lq: Tensor, degradation: Degradation) -> Tensor:
    """lq - degrade(sr), using only the linear part of `degradation`."""
    downsampled = downsample_and_clamp(sr, sr.shape[-1] // lq.shape[-1])
    degraded = apply_frequency_filter(downsampled, degradation.compute_frequency_response)
    return lq - degraded + extract_lost_chroma(degraded, degradation)


def _split_residual(sr: Tensor, lq: Tensor, degradation: Degradation, uncertainty: float) -> tuple[Tensor, Tensor]:
    """Return the LR residual's low band, and the deconvolved part of its high band that is not noise.

    That part is where the luma exceeds `degradation.noise_std`; chroma counts only below about 1/255 of noise.
    """
    noise_std, residual = degradation.noise_std, compute_lr_residual(sr, lq, degradation)
    low_band = apply_gaussian_blur(residual, 2)
    high_band = apply_gaussian_blur(residual - low_band, min(40 * noise_std + 0.5 * uncertainty, 0.7))
    luma = compute_luma(high_band)
    energy = _measure_local_energy(luma)
    chroma_weight = 1 - normalize_to_unit_range(255 * noise_std, 1, 2)
    high_band = luma * (energy / (energy + (noise_std / 2) ** 2)) ** 2 + (high_band - luma) * chroma_weight
    return low_band, apply_wiener_filter(high_band, degradation, uncertainty)


def _measure_local_energy(luma: Tensor) -> Tensor:
    return apply_gaussian_blur(luma.square(), 1.5).clamp(min=1e-10)


def _suppress_amplified_noise(high_band: Tensor, degradation: Degradation, uncertainty: float) -> Tensor:
    """Gate deconvolved `high_band`. Under strong blur, even faint noise and 8-bit rounding would mottle flat areas."""
    frequencies = torch.fft.fftfreq(32)
    response = compute_wiener_response(degradation, uncertainty, frequencies[:, None], frequencies)
    excess_gain = float((response.square() - 1).clamp(min=0).mean())
    luma_variance = degradation.noise_std**2 + _ROUNDING_VARIANCE
    chroma_variance = max(degradation.noise_color**2 + _ROUNDING_VARIANCE, luma_variance)
    luma = compute_luma(high_band)

    def gate_component(component: Tensor, variance: float) -> Tensor:
        energy = apply_gaussian_blur(component.square().mean(1, keepdim=True), 1.5).clamp(min=1e-10)
        return component * energy**2 / (energy**2 + (_NOISE_GATE_FACTOR * excess_gain * variance) ** 2)

    return gate_component(luma, luma_variance) + gate_component(high_band - luma, chroma_variance)


def back_project_pseudo_labels(
    pseudo_labels: Tensor, lq: Tensor, degradation: Degradation, uncertainty: float
) -> Tensor:
    """Add both bands of `_split_residual` to `pseudo_labels`."""
    low_band, high_band = _split_residual(
        pseudo_labels, remove_blooming(lq, pseudo_labels, degradation), degradation, uncertainty
    )
    return (pseudo_labels + upsample_bicubic(low_band + high_band, pseudo_labels.shape[-1] // lq.shape[-1])).clamp(0, 1)


def enforce_lr_consistency(
    sr: Tensor,
    lq: Tensor,
    degradation: Degradation,
    uncertainty: float,
    keep_noise: float = 0,
    strength: float = 1,
    balances_chroma: bool = False,
    balances_luma: bool = False,
    is_graphics: bool = False,
) -> Tensor:
    """Restore the color and the detail of `lq` that `sr` lacks.

    The higher `uncertainty` is, the more the high band is restricted to where it raises local contrast, so that edges
    stay sharp. `strength` scales that correction. `keep_noise` is the fraction of the remaining residual to add, which
    is mostly the photo's noise. The `balances_*` flags add the LQ-sized corrections of `detail_balance`.
    """
    scale = sr.shape[-1] // lq.shape[-1]
    downsampled, lq = downsample_and_clamp(sr, scale), remove_blooming(lq, sr, degradation)
    low_band, high_band = _split_residual(downsampled, lq, degradation, uncertainty)
    if uncertainty < 1 and degradation.noise_std < _MAX_FAINT_NOISE_STD:
        high_band = high_band.lerp(_suppress_amplified_noise(high_band, degradation, uncertainty), 1 - uncertainty)
    if degradation.jpeg and degradation.noise_std >= _MIN_BLOTCHY_JPEG_STD:  # Its chroma errors span 16 pixels.
        low_luma, high_band = compute_luma(low_band), compute_luma(high_band)
        low_band = low_luma + apply_gaussian_blur(low_band - low_luma, 4)
    luma, missing_detail = compute_luma(downsampled), compute_luma(high_band)
    detail = luma - apply_gaussian_blur(luma, 2)
    energy_ratio = _measure_local_energy(detail + missing_detail) / _measure_local_energy(detail)
    is_contrast_gain = (100 * energy_ratio.log()).sigmoid()  # A smooth step, so that neighboring tiles agree.
    correction = strength * (low_band + high_band * (1 - uncertainty * (1 - is_contrast_gain)))
    if is_graphics and degradation.noise_std >= _MAX_FAINT_NOISE_STD:  # Noise and ringing would stain flat fills.
        correction = apply_gaussian_blur(correction, 6, margin=16)
    if keep_noise:
        correction = correction + keep_noise * compute_lr_residual(downsampled + correction, lq, degradation)
    if balances_chroma:
        correction = correction + strength * compute_chroma_correction(downsampled + correction)
    if balances_luma:
        correction = correction - strength * compute_excess_halo(downsampled + correction)
    return sr + upsample_bicubic(correction, scale)
