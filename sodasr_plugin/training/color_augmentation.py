"""Recoloring the sharp photos. They have few saturated colors, and a network draws stripes on colors it never saw."""

import numpy as np
import torch
from torch import Tensor

from sodasr_plugin.image_ops import compute_luma

_MAX_CHANNEL_GAIN = 1.5
"""More would clip too many highlights."""
_SATURATED_CHROMA_RMS, _MAX_SATURATION_GAIN = 0.25, 6


def augment_colors(hr: Tensor, lq: Tensor, rng: np.random.Generator) -> Tensor:
    """Saturate a quarter of `hr` (B, C, H, W), and give another quarter the mean colors of the real patches `lq`.

    The counts are rounded at random, so that batches of fewer than four get both on average.
    """
    offset = rng.random()
    quarter, half = int(len(hr) / 4 + offset), int(len(hr) / 2 + offset)
    return torch.cat([saturate_colors(hr[:quarter]), match_mean_color(hr[quarter:half], lq[quarter:half]), hr[half:]])


def saturate_colors(images: Tensor) -> Tensor:
    """Permute the channels at random, and amplify the chroma toward `_SATURATED_CHROMA_RMS`."""
    channels = images.unbind(1)
    images = torch.stack([channels[index] for index in torch.randperm(len(channels)).tolist()], 1)
    luma = compute_luma(images)
    chroma_rms = (images - luma).square().mean((1, 2, 3), keepdim=True).sqrt()
    return luma.lerp(images, (_SATURATED_CHROMA_RMS / (chroma_rms + 0.01)).clamp(1, _MAX_SATURATION_GAIN)).clamp(0, 1)


def match_mean_color(images: Tensor, references: Tensor) -> Tensor:
    """Scale the channels of each image toward its reference's means, as a change of illuminant would."""
    means, reference_means = (each.mean((2, 3), keepdim=True) + 0.01 for each in (images, references))
    gains = reference_means / means
    return (images * gains / (gains.amax(1, keepdim=True) / _MAX_CHANNEL_GAIN).clamp(min=1)).clamp(0, 1)
