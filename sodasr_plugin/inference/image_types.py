"""Converting the image types that `Upscaler.upscale_image` accepts to and from (B, H, W, C) tensors."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sodasr_plugin.errors import SodaError
from sodasr_plugin.media.image import DecodedImage, fill_transparent_pixels

_RANGE_TOLERANCE = 0.01


def convert_to_pixels(image: Any) -> tuple[Tensor, Image.Image | None]:
    """Return `image` as a uint8, uint16 or float32 batch, and a PIL image's alpha channel."""
    if isinstance(image, Image.Image):
        return _convert_pil_image(image)
    if isinstance(image, np.ndarray):
        if image.ndim != 3 or image.shape[2] not in (1, 3):
            raise SodaError(f"image: expected an array of shape (height, width, 3), not {image.shape}")
        if image.dtype.kind != "f" and image.dtype.name not in ("uint8", "uint16"):
            raise SodaError(f"image: expected dtype uint8, uint16 or float, not {image.dtype}")
        pixels = torch.from_numpy(np.array(image, "float32" if image.dtype.kind == "f" else image.dtype.name))[None]
    elif isinstance(image, Tensor):
        if image.ndim != 4 or image.shape[1] not in (1, 3) or not image.is_floating_point():
            raise SodaError(
                f"image: expected a float tensor of shape (B, 3, H, W), not {image.dtype} {tuple(image.shape)}"
            )
        pixels = image.detach().float().permute(0, 2, 3, 1)
    else:
        raise SodaError(f"image: expected a NumPy array, a PIL image or a tensor, not {type(image).__name__}")
    if not pixels.numel():
        raise SodaError(f"image: it is empty, with shape {tuple(image.shape)}")
    if pixels.is_floating_point():
        low, high = map(float, pixels.aminmax())
        if not -_RANGE_TOLERANCE <= low <= high <= 1 + _RANGE_TOLERANCE:
            raise SodaError(f"image: float values must be in [0, 1], not [{low:g}, {high:g}]")
    return pixels, None


def _convert_pil_image(image: Image.Image) -> tuple[Tensor, Image.Image | None]:
    if image.mode in ("I", "F"):
        raise SodaError(f"image: PIL mode {image.mode} has no defined range; convert it to an array in [0, 1]")
    if image.mode.startswith("I;16"):
        return convert_to_pixels(np.atleast_3d(image))
    color_mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return convert_to_pixels(np.atleast_3d(image.convert(color_mode)))
    image = image.convert(f"{color_mode}A")
    channels = np.asarray(image)
    filled = fill_transparent_pixels(DecodedImage(channels[..., :-1], channels[..., -1:]))
    return convert_to_pixels(filled.pixels)[0], image.getchannel("A")


def convert_from_pixels(outputs: list[Tensor], alpha: Image.Image | None, original: Any) -> Any:
    """Return the (H, W, C) `outputs` with the type of `original`."""
    if isinstance(original, Tensor):
        return torch.stack(outputs).permute(0, 3, 1, 2).to(original)
    array = outputs[0].cpu().numpy()
    if isinstance(original, np.ndarray):
        return array.astype(original.dtype, copy=False)
    image = Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
    if alpha:
        image.putalpha(alpha.resize(image.size, Image.Resampling.BICUBIC))
    if original.mode != "CMYK" and "icc_profile" in original.info:
        image.info["icc_profile"] = original.info["icc_profile"]
    return image
