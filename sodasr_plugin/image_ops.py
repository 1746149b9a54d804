"""Operations on (..., C, H, W) images with values in [0, 1]."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F


def sort_by_gradient_energy(patches: Tensor) -> Tensor:
    """Return the indices of (N, C, H, W) `patches` by descending mean squared luma gradient."""
    gray = compute_luma(patches)
    energy = gray.diff(dim=-1).square().mean((1, 2, 3)) + gray.diff(dim=-2).square().mean((1, 2, 3))
    return energy.argsort(descending=True, stable=True)


FrequencyResponse = Callable[[Tensor, Tensor], Tensor]
"""A filter's gain at vertical and horizontal frequencies, in cycles per pixel."""

LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def normalize_to_unit_range(value: float, low: float, high: float) -> float:
    """Return (value - low) / (high - low), clamped to [0, 1]."""
    return min(max((value - low) / (high - low), 0.0), 1.0)


def compute_luma(image: Tensor) -> Tensor:
    """Return BT.601 luma as one channel. A gray image is returned unchanged."""
    if image.shape[-3] == 1:
        return image
    red, green, blue = image.split(1, -3)
    return (LUMA_WEIGHTS[0] * red).add(green, alpha=LUMA_WEIGHTS[1]).add(blue, alpha=LUMA_WEIGHTS[2])


def quantize_to_8bit(image: Tensor) -> Tensor:
    """Clamp to [0, 1] and round to multiples of 1/255."""
    return (image.clamp(0, 1) * 255).round() / 255


def downsample_bicubic(image: Tensor, scale: int) -> Tensor:
    """Antialiased bicubic downsampling, the degradation that most public checkpoints were trained on."""
    size = (image.shape[-2] // scale, image.shape[-1] // scale)
    return F.interpolate(image, size, mode="bicubic", antialias=True)


def downsample_and_clamp(image: Tensor, scale: int) -> Tensor:
    """Downsample with clamping before and after, as in a real LQ.

    Otherwise text would show a false brightness shift.
    """
    return downsample_bicubic(image.clamp(0, 1), scale).clamp(0, 1)


def upsample_bicubic(image: Tensor, scale: int) -> Tensor:
    return F.interpolate(image, scale_factor=scale, mode="bicubic")


def crop_border(image: Tensor, margin: int) -> Tensor:
    """Remove `margin` pixels from every edge."""
    return image[..., margin : image.shape[-2] - margin, margin : image.shape[-1] - margin]


def pad_symmetric(image: Tensor, top: int, bottom: int, left: int, right: int) -> Tensor:
    """Pad by mirroring, including the edge pixel. The padding may exceed the image's size."""
    for dim, before, after in ((-2, top, bottom), (-1, left, right)):
        if before or after:
            size = image.shape[dim]
            index = torch.arange(-before, size + after, device=image.device) % (2 * size)
            image = image.index_select(dim, torch.minimum(index, 2 * size - 1 - index))
    return image


def get_frequency_grid(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the vertical and horizontal frequency of each entry of `rfft2(image)`, in cycles per pixel."""
    height, width = image.shape[-2:]
    return torch.fft.fftfreq(height, device=image.device)[:, None], torch.fft.rfftfreq(width, device=image.device)


def apply_frequency_filter(image: Tensor, response: FrequencyResponse, margin: int = 8) -> Tensor:
    """Apply a filter given by its frequency response, mirroring `margin` pixels at the borders."""
    padded = pad_symmetric(image, margin, margin, margin, margin)
    spectrum = torch.fft.rfft2(padded) * response(*get_frequency_grid(padded))
    return crop_border(torch.fft.irfft2(spectrum, padded.shape[-2:]), margin)


def compute_windowed_spectrum(patches: Tensor) -> Tensor:
    """Return the orthonormal `rfft2` of each mean-subtracted patch under a Hann window."""
    height, width = patches.shape[-2:]
    window = torch.outer(*(torch.hann_window(size, device=patches.device) for size in (height, width)))
    return torch.fft.rfft2((patches - patches.mean((-2, -1), keepdim=True)) * window, norm="ortho")


def extract_high_frequencies(images: Tensor) -> Tensor:
    """Return the luma's highest octave: luma - upsample(downsample(luma, 2))."""
    gray = compute_luma(images)
    return gray - F.interpolate(downsample_bicubic(gray, 2), gray.shape[-2:], mode="bicubic")


def measure_texture(images: Tensor) -> float:
    """Return the mean absolute value of the luma's highest octave."""
    return float(extract_high_frequencies(images).abs().mean())


def compute_psnr(a: Tensor, b: Tensor) -> float:
    """Return the PSNR in dB for a peak of 1, or minus infinity if either image is not finite."""
    error = float((a - b).square().mean())
    return -10 * math.log10(max(error, 1e-12)) if math.isfinite(error) else -math.inf
