"""The network that estimates degradation parameters. `scripts/train_estimator.py` trains it."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from sodasr_plugin.degradation.model import DegradationParameters
from sodasr_plugin.image_ops import compute_windowed_spectrum

PATCH_SIZE = 32
SET_SIZE = 16
_PARAMETER_COUNT = 9
NOISE_SETTINGS = slice(6, 8)
"""The indices of the settings from which `decode_parameters` computes the noise."""


class DegradationType(IntEnum):
    """The competing hypotheses about a set of images. Each may include noise and JPEG."""

    BICUBIC = 0
    """No blur or sharpening: any apparent softness is the content's."""
    BLURRED = 1
    """Lens blur, defocus or shake."""
    SHARPENED = 2
    """An unsharp mask, perhaps over blur."""
    PROCESSED = 3
    """A consumer camera's nonlinear pipeline, which sharpens and smooths."""


class EstimatorOutput(NamedTuple):
    """Each tensor has the shape (sets, `DegradationType`, ...)."""

    logits: Tensor
    settings: Tensor
    """The input of `decode_parameters`, given each type."""
    log_error: Tensor
    """The logarithm of the expected response error."""

    @classmethod
    def concatenate_outputs(cls, estimates: Iterable[EstimatorOutput]) -> EstimatorOutput:
        return cls(*map(torch.cat, zip(*estimates, strict=True)))


class AttentionPool(nn.Module):
    """A mean over dimension 1, with softmax weights for each feature."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.logits = nn.Linear(features, features)

    def forward(self, x: Tensor) -> Tensor:
        return (self.logits(x).softmax(1) * x).sum(1)


class DegradationEstimator(nn.Module):
    """Predicts blur, sharpening, smoothing and luma noise from a set of patches of one camera.

    One patch cannot distinguish blur from smooth content. Attention over the set takes the blur from the sharpest
    edges and the noise from the flattest regions. With `is_for_jpeg`, the JPEG quality is an input too, because it
    determines how much of the noise survives.
    """

    def __init__(self, is_for_jpeg: bool = False) -> None:
        super().__init__()
        self.compression = nn.Linear(2, 3 * 48 + 2, bias=False) if is_for_jpeg else None
        self.local = nn.Sequential(
            nn.Conv2d(1, 16, 5), nn.LeakyReLU(0.1, inplace=True),
            nn.Conv2d(16, 32, 4, stride=2), nn.LeakyReLU(0.1, inplace=True),
            nn.Conv2d(32, 48, 3), nn.LeakyReLU(0.1, inplace=True),
            nn.Conv2d(48, 48, 3),
        )  # fmt: skip
        self.exposure = nn.Conv2d(2, 16, 5, bias=False)
        nn.init.zeros_(self.exposure.weight)
        self.within = AttentionPool(48)
        self.spectral = nn.Linear(PATCH_SIZE // 2 * (PATCH_SIZE // 4 + 1), 48)
        self.patch = nn.Sequential(nn.Linear(3 * 48 + 2, 128), nn.GELU(), nn.Linear(128, 96))
        self.across = AttentionPool(96)
        self.head = nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 128), nn.GELU())
        self.overall = nn.Sequential(nn.LayerNorm(2 * 96), nn.Linear(2 * 96, 128), nn.GELU())
        self.kinds = nn.Sequential(
            nn.Linear(256, 192), nn.GELU(), nn.Linear(192, len(DegradationType) * (_PARAMETER_COUNT + 2))
        )

    def forward(self, sets: Tensor, jpeg_quality: Tensor) -> EstimatorOutput:
        """`sets` is (sets, SET_SIZE, 1, PATCH_SIZE, PATCH_SIZE) luma, and `jpeg_quality` is (sets,), from 1 to 100."""
        x = sets.flatten(0, 1)
        std, mean = torch.std_mean(x, (2, 3), keepdim=True)
        # Where black or white is reached, the halos of sharpening and half of the noise are cut off.
        exposure = self.exposure(torch.cat([x - 0.5, (40 * (x - 0.5).abs() - 19).clamp(min=0)], 1))
        local = self.local[1:](self.local[0]((x - mean) / (std + 0.01)) + exposure)
        local = rearrange(local, "n c h w -> n (h w) c")
        power = F.avg_pool2d(compute_windowed_spectrum(x).abs().square(), 2, ceil_mode=True)
        spectrum = self.spectral((power + 1e-7).log().flatten(1) / 4 + 2.5)
        levels = torch.cat([4 * mean - 2, (std + 1e-3).log() + 3], 1).flatten(1)
        features = torch.cat([self.within(local), local.mean(1), spectrum, levels], 1).unflatten(0, sets.shape[:2])
        if self.compression:
            step_size = (102 - jpeg_quality) / 20  # Roughly proportional to the quantization steps.
            features = features + self.compression(torch.stack([step_size - 1, step_size.log()], 1))[:, None]
        patches = self.patch(features)
        overall = torch.cat([patches.mean(1), (patches.var(1) + 1e-4).sqrt()], 1)
        outputs = self.kinds(torch.cat([self.head(self.across(patches)), self.overall(overall)], 1)).float()
        logits, error, size, direction, rest = outputs.unflatten(1, (len(DegradationType), -1)).split(
            [1, 1, 1, 2, 6], 2
        )
        # Bounded here, not in `decode`, so that readings can be averaged however narrow the blur.
        direction = direction / (1 + direction.square().sum(2, keepdim=True)).sqrt()
        return EstimatorOutput(logits[..., 0], torch.cat([size, direction, rest], 2), error[..., 0] - 3)


def decode_parameters(settings: Tensor, kind: Tensor) -> DegradationParameters[Tensor]:
    """Map unconstrained `settings` (..., 9) to valid parameters of the types `kind` (...)."""
    size, stretch, shear, sharpen, radius, smoothing, dark, bright, evenness = settings.unbind(-1)
    variance = 0.25 * F.softplus(size, 4) * (kind != DegradationType.BICUBIC)
    norm = (stretch**2 + shear**2).clamp(min=1).sqrt()
    return DegradationParameters(
        blur_xx=variance * (1 + stretch / norm),
        blur_yy=variance * (1 - stretch / norm),
        blur_xy=variance * shear / norm,
        kernel_shape=(2 * evenness).sigmoid() * (kind == DegradationType.BLURRED),
        sharpen=0.5 * F.softplus(sharpen, 4) * (kind >= DegradationType.SHARPENED),
        sharpen_radius=0.5 + 1.7 * radius.sigmoid(),
        smoothing=(1 + F.softplus(smoothing + 1, 4)) * (kind == DegradationType.PROCESSED),
        noise_dark=F.softplus(2 * dark) ** 2 / 255,
        noise_bright=F.softplus(2 * bright) ** 2 / 255,
    )


def compute_response_error(a: DegradationParameters, b: DegradationParameters) -> Tensor:
    """Return the mean absolute difference of two frequency responses, weighted by 1 / (0.1 + f)^2.

    Batched parameters need two trailing dimensions of size 1.
    """
    fy, fx = torch.linspace(-0.45, 0.45, 19)[:, None], torch.linspace(0, 0.45, 10)
    importance = 1 / (0.1 + torch.hypot(fy, fx)) ** 2
    return ((a.compute_frequency_response(fy, fx) - b.compute_frequency_response(fy, fx)).abs() * importance).mean(
        (-2, -1)
    ) / importance.mean()
