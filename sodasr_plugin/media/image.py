"""A decoded image, and conversions between its pixels and tensors."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from sodasr_plugin.media.metadata import Metadata


@dataclass(frozen=True)
class DecodedImage:
    """Upright pixels, as uint8 or uint16."""

    pixels: np.ndarray
    """(H, W, 1) gray or (H, W, 3) RGB, not multiplied by alpha."""
    alpha: np.ndarray | None = None
    """(H, W, 1), if the file has transparency. It may be smaller than `pixels`; the writer stretches it."""
    metadata: Metadata = field(default_factory=Metadata)


def to_tensor(pixels: np.ndarray) -> Tensor:
    """(H, W, C) integers as a (C, H, W) image in [0, 1]."""
    return torch.from_numpy(pixels.astype(np.float32, order="C")).div_(np.iinfo(pixels.dtype).max).permute(2, 0, 1)


def to_pixels(image: Tensor, dtype: type | np.dtype = np.uint8) -> np.ndarray:
    """The inverse of `to_tensor`, with rounding."""
    levels = image.clamp(0, 1).mul_(np.iinfo(dtype).max).round_()
    return levels.permute(1, 2, 0).cpu().numpy().astype(dtype, order="C")


def crop_center(pixels: np.ndarray, size: int) -> np.ndarray:
    """Return the central `size` x `size` region of (H, W, ...) `pixels`, or less if they are smaller."""
    top, left = (max(length - size, 0) // 2 for length in pixels.shape[:2])
    return pixels[top : top + size, left : left + size]


def fill_transparent_pixels(image: DecodedImage) -> DecodedImage:
    """Give each fully transparent pixel the color of the nearest visible one, so that hidden colors cause no fringe."""
    if image.alpha is None or image.alpha.all() or not image.alpha.any():
        return image
    from scipy.ndimage import distance_transform_edt

    nearest = distance_transform_edt(image.alpha[..., 0] == 0, return_distances=False, return_indices=True)
    return replace(image, pixels=image.pixels[tuple(nearest)])
