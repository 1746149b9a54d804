"""Direct noise estimation from the highest frequencies of the flattest blocks."""

from dataclasses import replace

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.image_ops import compute_luma

_BLOCK = 16
_QUANTILE, _QUANTILE_OF_PURE_NOISE = 0.07, 0.8
_QUANTIZATION_VARIANCE = 1 / (12 * 255**2)
_MIN_SIGNIFICANT_STD = 1.5 / 255
_FLOOR_BLOCK, _FLOOR_QUANTILE, _MAX_FLOOR_RATIO = 5, 0.02, 6
_MIN_WHITE_FLOOR_STD, _MAX_WHITE_FLOOR_RATIO = 3 / 255, 1.5
"""Compression leaves a lower floor than this. White noise has a floor of 0.72 times its standard deviation."""
_MAX_ESTIMATE_RATIO = 3
"""Clipping and denoising make flat blocks show less noise than there is, by at most this factor."""


class FlatRegionNoiseEstimator:
    """The high-frequency energy of each block of some patches. Its low quantile is the noise."""

    def __init__(self, patches: Tensor) -> None:
        blocks = rearrange(patches, "n c (i h) (j w) -> (n i j) c h w", h=_BLOCK, w=_BLOCK)
        gray = compute_luma(blocks)
        self.brightness = gray.mean((1, 2, 3))
        self.gray, self.color = (x.diff(dim=-1).diff(dim=-2).square().mean((1, 2, 3)) for x in (gray, blocks - gray))
        # Dense lines leave no large block empty, but some small ones.
        self.small_block_energy = F.avg_pool2d(gray.diff(dim=-1).diff(dim=-2).square(), _BLOCK // 2 - 1).flatten()
        # Over all frequencies, because compression and denoising remove only the highest ones of real noise.
        stds, means = torch.std_mean(
            gray.unfold(2, _FLOOR_BLOCK, _FLOOR_BLOCK).unfold(3, _FLOOR_BLOCK, _FLOOR_BLOCK), (4, 5)
        )
        is_unclipped = (means - 0.5).abs() < 0.45
        stds, means = (values[is_unclipped] if is_unclipped.any() else values.flatten() for values in (stds, means))
        self.floor_std = float(stds.quantile(_FLOOR_QUANTILE))
        self.bright_floor_std = float(stds[means >= means.quantile(0.7)].quantile(_FLOOR_QUANTILE))
        self.has_color = bool((blocks - gray).abs().max() > 0.01)

    def estimate_std(self, degradation: Degradation) -> float:
        """Return the luma noise's standard deviation in the flattest blocks, before `degradation`'s processing."""
        return _estimate_variance(self.gray, degradation) ** 0.5

    def refine_noise(self, degradation: Degradation) -> Degradation:
        """Return `degradation` with chroma noise, and with its luma noise bounded by the direct estimate.

        The direct estimate confuses texture with noise, which the learned estimator rarely does. That decides whether
        there is noise, and this gives its dependence on intensity and, within bounds, its amount.
        """
        level = float(degradation.compute_noise_std(self.brightness.mean()))
        # Taking luma from unit noise leaves a variance of 0.78 in each channel.
        color = (_estimate_variance(self.color, degradation) / 0.78) ** 0.5
        if degradation.jpeg:  # It removes the highest frequencies and chroma noise; assume a typical sensor's chroma.
            return replace(degradation, noise_color=1.5 * level if self.has_color else color)
        measured = self.estimate_std(degradation)
        # Flat content has no chroma speckle, so chroma noise implies luma noise.
        level = max(level, min(measured, 0.669 * color))
        level = min(level, _MAX_ESTIMATE_RATIO * _estimate_variance(self.small_block_energy, degradation) ** 0.5)
        # Dense texture resembles noise, but noise also covers the few flat blocks between it.
        if level > max(_MIN_SIGNIFICANT_STD, _MAX_FLOOR_RATIO * self.floor_std):
            level, color = self.floor_std, min(color, self.floor_std)
        dark = bright = level
        if level > _MIN_SIGNIFICANT_STD:
            thirds = self.brightness.argsort(stable=True).tensor_split(3)
            centers = np.array([float(self.brightness[third].mean()) for third in thirds])
            variances = (
                np.array([_estimate_variance(self.gray[third], degradation) for third in thirds]) + (level / 4) ** 2
            )
            # The second term keeps the line level when the photos span too little brightness to show a slope.
            slope = np.cov(centers, variances, bias=True)[0, 1] / (centers.var() + 0.002)
            ends = np.maximum(variances.mean() + slope * (np.array([0, 1]) - centers.mean()), variances.min() / 4)
            measured = variances.mean() ** 0.5
            if not degradation.smoothing:
                level = min(max(0.97 * measured, 0.85 * level), 1.5 * level)
            dark, bright = (level * np.minimum(ends**0.5 / measured, 1.6)).tolist()
            if self.floor_std > _MIN_WHITE_FLOOR_STD and not degradation.smoothing:
                limit = _MAX_WHITE_FLOOR_RATIO * max(self.floor_std, self.bright_floor_std)
                dark, bright = min(dark, limit), min(bright, limit)
        return replace(degradation, noise_dark=dark, noise_bright=bright, noise_color=color)


def _estimate_variance(finest: Tensor, degradation: Degradation) -> float:
    """Return the variance, before processing, of the white noise that explains the flattest blocks."""
    frequency = torch.fft.fftfreq(_BLOCK)
    difference = 2 * torch.sin(torch.pi * frequency)
    gain = torch.outer(difference, difference) * degradation.compute_processing_response(frequency[:, None], frequency)
    variance = finest.quantile(_QUANTILE) / _QUANTILE_OF_PURE_NOISE - 4 * _QUANTIZATION_VARIANCE
    return float(variance.clamp(min=0) / gain.square().mean().clamp(min=0.5))
