"""Random degradations, applied with the deviations from the model that the estimator must be robust to."""

import math
import random
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from sodasr_plugin.degradation.estimator_arch import DegradationType
from sodasr_plugin.degradation.jpeg import JpegSettings
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.image_ops import apply_frequency_filter, compute_luma, quantize_to_8bit

SCALE = 2
_TYPE_PROBABILITIES = {
    DegradationType.BICUBIC: 0.27,
    DegradationType.BLURRED: 0.3,
    DegradationType.SHARPENED: 0.16,
    DegradationType.PROCESSED: 0.27,
}


def sample_or_zero(probability: float, low: float, high: float) -> float:
    return random.uniform(low, high) if random.random() < probability else 0.0


def sample_degradation(is_jpeg: bool = False) -> tuple[DegradationType, Degradation]:
    (kind,) = random.choices(list(_TYPE_PROBABILITIES), list(_TYPE_PROBABILITIES.values()))
    processed = kind == DegradationType.PROCESSED
    noise = math.exp(random.uniform(-1.2, 1.8 if processed else 3.2)) / 255 * (random.random() < 0.6)
    slope, quality = math.exp(sample_or_zero(0.5, -0.8, 0.8)), int(sample_or_zero(0.22, 30, 98))
    if is_jpeg:  # Cameras use the high qualities. Compression erases faint noise, so more of the noise is strong.
        quality = random.randint(random.choice([30, 55, 85]), 98)
        noise = math.exp(random.uniform(-0.3, 1.8 if processed else 2.9)) / 255 * (random.random() < 0.65)
    blur, stretch, evenness, sharpen = 0.0, 0.0, 0.0, 0.0
    if kind == DegradationType.BLURRED:
        blur, stretch = random.uniform(0.22, 1.15), min(sample_or_zero(0.45, 0, 1.1), 0.95)
        evenness = sample_or_zero(0.45, 0.6 + 0.3 * stretch, 0.8 + 0.2 * stretch)
    elif kind != DegradationType.BICUBIC:
        blur, sharpen = (
            sample_or_zero(0.5 + 0.4 * processed, 0.1, 0.7 + 0.2 * processed),
            random.uniform(0.3, 2 - processed),
        )
    degradation = Degradation.create_gaussian(
        blur=blur,
        across=blur * (1 - stretch),
        angle=random.uniform(0, 180),
        kernel_shape=evenness,
        sharpen=sharpen,
        sharpen_radius=random.uniform(0.6, 2),
        smoothing=random.uniform(1, 3.6) * processed,
        noise_dark=noise / slope,
        noise_bright=noise * slope,
        jpeg=(JpegSettings.from_quality(quality),) if quality else (),
    )
    return kind, _match_sharpening_to_blur(degradation) if processed and random.random() < 0.88 else degradation


def _match_sharpening_to_blur(degradation: Degradation) -> Degradation:
    """Set the sharpening as manufacturers do: just enough to lift middle frequencies slightly above unit gain."""
    blur = random.uniform(0.35, 1) ** 2
    degradation = replace(
        degradation, blur_xx=blur, blur_yy=blur, blur_xy=0, sharpen=0, smoothing=random.uniform(1.6, 3.5)
    )
    radius, middle = random.uniform(1, 2.2), 0.14
    requested = random.gauss(1.14, 0.07) / float(
        degradation.compute_frequency_response(torch.tensor(middle), torch.tensor(0))
    )
    amount = (requested - 1) / (1 - math.exp(-2 * (math.pi * radius * middle) ** 2))
    return replace(degradation, sharpen=max(amount, 0), sharpen_radius=radius)


def apply_realistic_degradation(hr_images: Tensor, kind: DegradationType, degradation: Degradation) -> Tensor:
    """Return the LQ of `hr` (N, 1, H, W). Its outer four pixels are invalid."""
    processed = kind == DegradationType.PROCESSED
    # The HR image has its own sharpening or blur, and is not always in focus.
    own = Degradation.create_gaussian(
        sample_or_zero(0.2 + 0.3 * processed, 0, 0.6), sharpen=sample_or_zero(0.6, 0, 0.6), sharpen_radius=0.8
    )
    missed = torch.rand(len(hr_images), 1, 1, 1) < sample_or_zero(0.3 + 0.5 * processed, 0, 0.7 + 0.3 * processed)
    defocus = (missed * 2 * torch.rand(missed.shape)) ** 2
    hr_images = apply_frequency_filter(
        hr_images,
        lambda fy, fx: own.compute_frequency_response(fy, fx) * torch.exp(-2 * math.pi**2 * defocus * (fy**2 + fx**2)),
        margin=0,
    ).clamp(0, 1)
    rest = replace(degradation, jpeg=())
    if kind != DegradationType.BICUBIC and random.random() < (
        0.7 if processed else 0.15
    ):  # Optical blur applies in linear light.
        gamma = random.uniform(1.5, 2.6)
        light = apply_frequency_filter(
            hr_images**gamma, lambda fy, fx: degradation.compute_blur_response(SCALE * fy, SCALE * fx), margin=0
        )
        hr_images, rest = light.clamp(min=0) ** (1 / gamma), replace(rest, blur_xx=0, blur_yy=0, blur_xy=0)
    if (
        not processed and degradation.noise_dark > 1 / 255 and random.random() < 0.7
    ):  # Each channel clips its own noise.
        hr_images, rest = hr_images.expand(-1, 3, -1, -1), replace(rest, noise_color=1.5 * degradation.noise_bright)
    shots = compute_luma(rest.apply_degradation(hr_images, SCALE))
    if processed:
        if random.random() < 0.75:  # Denoising removes faint detail, and sharpening halos are clipped.
            detail = shots - apply_frequency_filter(
                shots, Degradation.create_gaussian(blur=1).compute_frequency_response, margin=0
            )
            gate, limit = random.uniform(0, 0.025), random.uniform(0.05, 0.4)
            curbed = 1.15 * limit * torch.tanh(F.softshrink(detail, gate) / limit)
            shots = shots + random.uniform(0, 0.9) * (curbed - detail)
            shots = shots + sample_or_zero(0.5, 0, 0.15) * detail * torch.randn_like(shots)
        shots = quantize_to_8bit(shots + torch.randn_like(shots) * sample_or_zero(0.35, 0, 1) / 255)
    return degradation.jpeg[0].compress_images(shots) if degradation.jpeg else shots
