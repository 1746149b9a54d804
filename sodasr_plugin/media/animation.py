"""Animated GIF, WebP and APNG: composited frames with their durations and loop count."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from sodasr_plugin.media.image import DecodedImage
from sodasr_plugin.media.metadata import Metadata


class AnimationFrame(NamedTuple):
    image: DecodedImage
    duration_ms: float
    loop: int | None
    """The file's own loop count: 0 is forever, and None is a GIF that plays once."""


def iterate_frames(file: BinaryIO) -> Iterator[AnimationFrame]:
    with Image.open(file, formats=("GIF", "PNG", "WEBP")) as image:
        loop, metadata = image.info.get("loop"), Metadata(profile=image.info.get("icc_profile"))
        first_index = 1 if image.info.get("default_image") else 0  # An APNG's fallback image is not a frame.
        for index in range(first_index, getattr(image, "n_frames", 1)):
            image.seek(index)
            pixels = np.array(image.convert("RGBA"))
            alpha = None if pixels[..., 3].min() == 255 else pixels[..., 3:]
            yield AnimationFrame(DecodedImage(pixels[..., :3], alpha, metadata), image.info.get("duration", 0), loop)


def encode_animation(file: BinaryIO, frames: Iterable[AnimationFrame], format_name: str, quality: int) -> None:
    """`format_name` is Pillow's. A frame's alpha may be smaller than its pixels."""
    images, durations, settings = [], [], dict[str, Any]()
    for decoded, duration_ms, loop in frames:
        image = Image.fromarray(decoded.pixels)
        if decoded.alpha is not None:
            alpha = Image.fromarray(decoded.alpha[..., 0]).resize(image.size, Image.Resampling.BICUBIC)
            image.putalpha(alpha.point(lambda value: 255 * (value >= 128)) if format_name == "GIF" else alpha)
        images.append(image)
        durations.append(duration_ms)
        settings = {"loop": loop, "icc_profile": decoded.metadata.profile}
    if any(image.mode == "RGBA" for image in images):
        images = [image.convert("RGBA") for image in images]
        settings |= {"disposal": 2} if format_name == "GIF" else {}  # Clear each frame, or it shows through the next.
    if format_name == "WEBP":
        settings |= {"quality": quality, "lossless": quality == 100}
    settings = {key: value for key, value in settings.items() if value is not None}
    images[0].save(file, format_name, save_all=True, append_images=images[1:], duration=durations, **settings)
