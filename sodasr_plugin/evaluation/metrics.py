"""The plugin's metrics. As for BasicSR's, images are 8-bit BGR or gray arrays."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn
from torch.nn import functional as F

from sodasr_plugin.image_ops import compute_psnr, crop_border, measure_texture
from sodasr_plugin.inference.backends.winograd_layers import replace_convolutions
from sodasr_plugin.media.image import to_tensor
from sodasr_plugin.networks.vgg import Dists, Lpips
from sodasr_plugin.schema import UserPath


def calculate_consistency(img: np.ndarray, lq: np.ndarray, **_: Any) -> float:
    """Return the PSNR between the 4x4 block means of `lq` and of the same areas of `img`. It measures color shift."""
    output, photo = (to_tensor(np.atleast_3d(image)) for image in (img, lq))
    block = 4 * output.shape[-1] // photo.shape[-1]
    return compute_psnr(F.avg_pool2d(output, block, ceil_mode=True), F.avg_pool2d(photo, 4, ceil_mode=True))


_TILE = 1024


def calculate_lpips(
    img: np.ndarray,
    img2: np.ndarray,
    crop_border: NonNegativeInt = 0,
    weights: UserPath | None = None,
    bf16: bool = False,
    device: str = "cpu",
    **_: Any,
) -> float:
    """Zhang et al., 2018. Lower is better.

    `bf16` runs VGG in that type, which is twice as fast on hardware that has it, and moves the third decimal.
    """
    return _compute_distance(
        _load_distance_network(Lpips, weights, device), _stack_image_pair(img, img2, crop_border).to(device), bf16
    )


def calculate_dists(
    img: np.ndarray,
    img2: np.ndarray,
    crop_border: NonNegativeInt = 0,
    weights: UserPath | None = None,
    device: str = "cpu",
    **_: Any,
) -> float:
    """Ding et al., 2020. Lower is better. Unlike LPIPS, it rises when texture is smoothed away."""
    return _compute_distance(
        _load_distance_network(Dists, weights, device), _stack_image_pair(img, img2, crop_border).to(device), bf16=False
    )


def calculate_texture(img: np.ndarray, crop_border: NonNegativeInt = 0, **_: Any) -> float:
    """Return the mean absolute value of the highest octave, in 8-bit units. It needs no ground truth."""
    return 255 * measure_texture(_stack_image_pair(img, img, crop_border)[:1])


@lru_cache(maxsize=2)
def _load_distance_network(kind: type[Lpips | Dists], weights: Path | None, device: str) -> nn.Module:
    return replace_convolutions(kind(Path(weights).expanduser() if weights else None).to(device))


def _stack_image_pair(img: np.ndarray, img2: np.ndarray, border: int) -> Tensor:
    return crop_border(
        torch.stack([to_tensor(np.atleast_3d(image).astype(np.uint8)).flip(0) for image in (img, img2)]), border
    )


@torch.no_grad()
def _compute_distance(network: nn.Module, pair: Tensor, bf16: bool) -> float:
    """Return the mean distance over tiles of at most 1024 pixels."""
    rows, columns = (-(-size // _TILE) for size in pair.shape[-2:])
    parts = [part for strip in pair.tensor_split(rows, 2) for part in strip.tensor_split(columns, 3)]
    with torch.autocast(pair.device.type, torch.bfloat16, enabled=bf16):
        return float(torch.cat([network(part[:1], part[1:]).float() for part in parts]).mean())
