"""The degradation model: how an LQ image differs from bicubic downsampling of its HR image."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sodasr_plugin.degradation.jpeg import JpegSettings
from sodasr_plugin.degradation.video_codec import compress_as_video, estimate_error_std
from sodasr_plugin.image_ops import (
    LUMA_WEIGHTS,
    apply_frequency_filter,
    compute_luma,
    downsample_bicubic,
    quantize_to_8bit,
)

_LUMA_STD_OF_UNIT_NOISE = math.hypot(*LUMA_WEIGHTS)
_BLACK_OFFSET = 0.055
"""That of sRGB's transfer function. It keeps the slope at black finite."""


@dataclass(frozen=True)
class DegradationParameters[Number: (float, Tensor)]:
    """The parameters that the estimator predicts, as floats or as a batch of tensors.

    Lengths are in LQ pixels, so they hold at every scale. Frequencies are in cycles per LQ pixel. Intensities are in
    [0, 1].
    """

    blur_xx: Number
    """With `blur_yy` and `blur_xy`, the covariance of the blur kernel."""
    blur_yy: Number
    blur_xy: Number
    kernel_shape: Number
    """0 is a Gaussian, 0.75 a defocus disk and 1 a uniform motion streak."""
    sharpen: Number
    """The amount of unsharp masking."""
    sharpen_radius: Number
    smoothing: Number
    """The period below which demosaicing, denoising and resampling remove detail."""
    noise_dark: Number
    """The luma noise's standard deviation at black. The variance is linear up to `noise_bright` at white."""
    noise_bright: Number

    def compute_blur_response(self, fy: Tensor, fx: Tensor) -> Tensor:
        """lerp(exp(-2 pi^2 q), sinc(sqrt(12 q)), kernel_shape), where q = f' covariance f."""
        q = self.blur_xx * fx**2 + self.blur_yy * fy**2 + 2 * self.blur_xy * fx * fy
        gaussian = torch.exp(-2 * math.pi**2 * q)
        uniform = torch.sinc((12 * q).clamp(min=1e-8).sqrt())
        return gaussian + self.kernel_shape * (uniform - gaussian)

    def compute_processing_response(self, fy: Tensor, fx: Tensor) -> Tensor:
        """The response of sharpening and smoothing, which follow sampling and therefore also filter the noise."""
        f2 = fx**2 + fy**2
        sharpening = 1 + self.sharpen * (1 - torch.exp(-2 * math.pi**2 * self.sharpen_radius**2 * f2))
        return sharpening * torch.exp(-((self.smoothing**2 * f2) ** 2))

    def compute_frequency_response(self, fy: Tensor, fx: Tensor) -> Tensor:
        """The total linear response, relative to bicubic downsampling."""
        return self.compute_blur_response(fy, fx) * self.compute_processing_response(fy, fx)

    def compute_noise_std(self, luma: Tensor) -> Tensor:
        """The luma noise's standard deviation at intensity `luma`, before processing."""
        return (self.noise_dark**2 + (self.noise_bright**2 - self.noise_dark**2) * luma.clamp(0, 1)).sqrt()


@dataclass(frozen=True)
class Degradation(DegradationParameters[float]):
    """Blur, downsampling, noise, in-camera processing and compression, in that order. `Degradation()` is plain bicubic.

    A custom degradation overrides `apply_degradation`, `compute_frequency_response` and `noise_std`.
    """

    blur_xx: float = 0.0
    blur_yy: float = 0.0
    blur_xy: float = 0.0
    kernel_shape: float = 0.0
    sharpen: float = 0.0
    sharpen_radius: float = 1.0
    smoothing: float = 0.0
    noise_dark: float = 0.0
    noise_bright: float = 0.0
    noise_color: float = 0.0
    jpeg: tuple[JpegSettings, ...] = ()
    """The encoder settings found in the images. Each call of `apply_degradation` samples one."""
    video_qp: int | None = None
    """For a video, the H.264 quantization parameter that is equivalent to its compression."""
    gamma: float = 1.0
    """The exponent from pixel values to the linear light that a lens blurs. 1 is a blur of the values themselves."""

    @classmethod
    def create_gaussian(
        cls, blur: float = 0, across: float | None = None, angle: float = 0, noise: float = 0, **fields: Any
    ) -> Degradation:
        """Blur with standard deviations `blur` along `angle` (degrees) and `across`; independent RGB `noise`."""
        along_variance = blur**2
        across_variance = (blur if across is None else across) ** 2
        cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        luma_noise = noise * _LUMA_STD_OF_UNIT_NOISE
        return cls(
            blur_xx=along_variance * cos**2 + across_variance * sin**2,
            blur_yy=along_variance * sin**2 + across_variance * cos**2,
            blur_xy=(along_variance - across_variance) * cos * sin,
            **{"noise_dark": luma_noise, "noise_bright": luma_noise, "noise_color": noise, **fields},
        )

    @property
    def is_custom(self) -> bool:
        return type(self) is not Degradation

    @property
    def is_processed(self) -> bool:
        """Whether it has the smoothing of in-camera processing."""
        return self.smoothing > 1

    @property
    def min_jpeg_quality(self) -> int:
        return min((settings.quality for settings in self.jpeg), default=100)

    @property
    def noise_std(self) -> float:
        """The approximate standard deviation of noise and compression error in luma."""
        compression_error = estimate_error_std(self.video_qp) if self.video_qp else (100 - self.min_jpeg_quality) / 2550
        return math.hypot(max(self.noise_dark, self.noise_bright), compression_error)

    @property
    def chroma_blur(self) -> float:
        """The Gaussian standard deviation that approximates chroma subsampling and quantization; 0 without them."""
        if self.video_qp:
            return 0.8 + max(self.video_qp - 20, 0) / 20
        return 0.8 + (100 - self.min_jpeg_quality) / 100 if any(settings.subsampling for settings in self.jpeg) else 0

    def get_blur_axes(self) -> tuple[float, float, float]:
        """Return the blur's standard deviations along its major and minor axes, and the major axis in degrees."""
        mean = (self.blur_xx + self.blur_yy) / 2
        anisotropy = math.hypot((self.blur_xx - self.blur_yy) / 2, self.blur_xy)
        angle = math.degrees(math.atan2(2 * self.blur_xy, self.blur_xx - self.blur_yy) / 2)
        return math.sqrt(mean + anisotropy), math.sqrt(max(mean - anisotropy, 0)), angle

    def is_directional(self) -> bool:
        """Return whether flipping or rotating an image would noticeably change its degradation."""
        if self.is_custom:
            fy, fx = torch.tensor([[0.2, 0.0, 0.14, -0.14], [0.0, 0.2, 0.14, 0.14]])
            response = self.compute_frequency_response(fy, fx)
            return bool(response.max() - response.min() > 0.08)
        major, minor, _ = self.get_blur_axes()
        return major**2 - minor**2 > 0.1 + 0.2 * minor**2

    def perturb_parameters(self, log_std: float) -> Degradation:
        """Return a copy with blur, sharpening and smoothing scaled by log-normal factors. A custom one is unchanged."""
        if self.is_custom:
            return self
        factors = (torch.randn(4) * log_std * torch.tensor([1, 1, 1 / 2, 1 / 3])).exp()
        blur, sharpen, radius, smoothing = factors.tolist()
        return replace(
            self,
            blur_xx=self.blur_xx * blur,
            blur_yy=self.blur_yy * blur,
            blur_xy=self.blur_xy * blur,
            sharpen=self.sharpen * sharpen,
            sharpen_radius=self.sharpen_radius * radius,
            smoothing=self.smoothing * smoothing,
        )

    def convert_to_light(self, pixels: Tensor) -> Tensor:
        return pixels if self.gamma == 1 else (pixels.clamp(0, 1) + _BLACK_OFFSET) ** self.gamma

    def convert_to_pixels(self, light: Tensor) -> Tensor:
        return (
            light if self.gamma == 1 else light.clamp(min=_BLACK_OFFSET**self.gamma) ** (1 / self.gamma) - _BLACK_OFFSET
        )

    def apply_degradation(self, hr: Tensor, scale: int) -> Tensor:
        """Return the 8-bit (B, C, H / scale, W / scale) LQ of `hr` (B, C, H, W). `scale` may be 1."""
        blurred = apply_frequency_filter(
            self.convert_to_light(hr),
            lambda fy, fx: self.compute_blur_response(fy * scale, fx * scale),
            margin=2 * scale,
        )
        lq = self.convert_to_pixels(downsample_bicubic(blurred, scale))
        noise = torch.randn_like(lq)
        luma_noise = compute_luma(noise)
        unit_noise = luma_noise / _LUMA_STD_OF_UNIT_NOISE if noise.shape[1] == 3 else luma_noise
        lq = lq + unit_noise * self.compute_noise_std(compute_luma(lq)) + (noise - luma_noise) * self.noise_color
        lq = quantize_to_8bit(apply_frequency_filter(lq, self.compute_processing_response, margin=4))
        if self.video_qp:
            return compress_as_video(lq, self.video_qp)
        return self.jpeg[int(torch.randint(len(self.jpeg), ()))].compress_images(lq) if self.jpeg else lq

    def apply_seeded_degradation(self, hr: Tensor, scale: int) -> Tensor:
        """`apply_degradation` with a fixed seed, for measurements. The global generator is left unchanged."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return self.apply_degradation(hr.cpu(), scale).to(hr)


class DegradationRegistry(dict[str, type[Degradation]]):
    """Subclasses of `Degradation` by name, for `train.camera.known.type`. It is used like BasicSR's registries."""

    def register(self) -> Any:
        def add_class(degradation_class: type[Degradation]) -> type[Degradation]:
            self[degradation_class.__name__] = degradation_class
            return degradation_class

        return add_class


DEGRADATION_REGISTRY = DegradationRegistry()


def apply_gaussian_blur(images: Tensor, std: float, margin: int = 8) -> Tensor:
    """Blur (..., H, W) `images` by `std` pixels, mirroring `margin` pixels at the borders."""
    return apply_frequency_filter(images, Degradation.create_gaussian(blur=std).compute_frequency_response, margin)
