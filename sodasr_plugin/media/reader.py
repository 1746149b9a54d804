"""`ImageFile`: the header of an image, animation or video, and access to its pixels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import pyvips
from PIL import JpegImagePlugin

from sodasr_plugin.degradation.jpeg import JpegSettings
from sodasr_plugin.errors import SodaError, format_error, import_optional_module
from sodasr_plugin.files import compute_content_hash, compute_partial_hash, get_stat_key
from sodasr_plugin.media import animation, formats
from sodasr_plugin.media.decoders import DECODERS
from sodasr_plugin.media.exif import create_metadata_image, get_exif_text, get_field
from sodasr_plugin.media.image import DecodedImage

if TYPE_CHECKING:
    from sodasr_plugin.media.video_reader import VideoInfo

MAX_MEGAPIXELS = 260
SAMPLE_FRAME_COUNT = 16
_VALUE_RANGES = {
    "char": (-128, 127),
    "short": (-(2**15), 2**15 - 1),
    "int": (-(2**31), 2**31 - 1),
    "uint": (0, 2**32 - 1),
}


@dataclass(frozen=True)
class ImageFile:
    """A file's header. It holds no pixels and no metadata, so that a large index stays small."""

    path: Path
    """For an LMDB entry, the database's path followed by the key."""
    relative: PurePath
    """The path under the indexed directory."""
    open: Callable[[], BinaryIO]
    partial_hash: str
    """Orders images and identifies group members. It does not detect every edit; `content_hash` does."""
    format: formats.ImageFormat
    size: tuple[int, int]
    """The upright height and width."""
    page_count: int = 1
    """Pages or frames. For a video it is an estimate."""
    camera: str = ""
    """From EXIF."""
    iso: int | None = None
    capture_time: str = ""
    has_alpha: bool = False
    has_cicp: bool = False
    """Whether its color space, such as HDR, can only be declared by a PNG output."""
    video: VideoInfo | None = None

    @classmethod
    def read_header(cls, path: Path, relative: PurePath, opener: Callable[[], BinaryIO]) -> ImageFile:
        """Read only the header, so that an oversized image is rejected before it is decoded."""
        with wrap_decode_errors(path), opener() as file:
            image_format = formats.detect_format(path, file.read(formats.MAGIC_LENGTH))
            if image_format is None:
                raise SodaError("it is empty, damaged or not an image")
            identity = (path, relative, opener, compute_partial_hash(file), image_format)
            if image_format is formats.VIDEO:
                import_optional_module("av", "video")
                from sodasr_plugin.media.video_reader import read_video_info

                video = read_video_info(path)
                return cls(*identity, video.size, video.estimate_frame_count(), video=video)
            file.seek(0)
            header = DECODERS[image_format](file)
            if header.size[0] * header.size[1] > MAX_MEGAPIXELS * 1e6:
                raise SodaError(f"it is larger than the limit of {MAX_MEGAPIXELS} megapixels")
            camera_fields = _read_camera_fields(header.exif)
        return cls(*identity, header.size, header.page_count, *camera_fields, header.has_alpha, header.has_cicp)

    @classmethod
    def from_path(cls, path: Path, root: Path | None = None) -> ImageFile:
        return cls.read_header(path, path.relative_to(root or path.parent), partial(_open_file, path))

    @property
    def pixel_count(self) -> int:
        """Of one frame."""
        return self.size[0] * self.size[1]

    @property
    def is_animation(self) -> bool:
        return self.page_count > 1 and self.format in formats.ANIMATED_FORMATS

    @property
    def frame_count(self) -> int:
        return self.page_count if self.video or self.is_animation else 1

    def get_stat_key(self) -> str:
        """Return an empty string for an LMDB entry."""
        return get_stat_key(self.path, include_ctime=True) if self.path.is_file() else ""

    @cached_property
    def content_hash(self) -> str:
        with wrap_decode_errors(self.path), self.open() as file:
            return compute_content_hash(file)

    def decode_image(self) -> DecodedImage:
        """Return the first page or frame."""
        if self.video:
            return self.decode_sample_frames(1)[0]
        with wrap_decode_errors(self.path), self.open() as file:
            image, metadata = DECODERS[self.format](file).decode()
            image = _convert_to_gray_or_rgb(image)
            pixels = np.atleast_3d(image.numpy())
            color_count = 1 if image.bands < 3 else 3
            alpha = pixels[..., color_count : color_count + 1] if image.bands > color_count else None
            if self.format is formats.GIF and alpha is not None and alpha.all():
                alpha = None
            return DecodedImage(pixels[..., :color_count], alpha, metadata.sanitize_fields())

    def decode_sample_frames(self, count: int = SAMPLE_FRAME_COUNT) -> list[DecodedImage]:
        """Return up to `count` frames from across a clip's duration, or the only frame of a still image."""
        if not (self.video or self.is_animation):
            return [self.decode_image()]
        with wrap_decode_errors(self.path):
            if self.video:
                from sodasr_plugin.media.video_reader import sample_frames

                return [DecodedImage(pixels) for pixels in sample_frames(self.path, self.video, count)]
            with self.open() as file:
                stride = -(-self.page_count // count)
                return [
                    frame.image for index, frame in enumerate(animation.iterate_frames(file)) if index % stride == 0
                ]

    def read_jpeg_settings(self) -> JpegSettings | None:
        """Return the encoder settings for the upright image, if this is a JPEG file."""
        if self.format is not formats.JPEG:
            return None
        with wrap_decode_errors(self.path), self.open() as file:
            return JpegSettings.from_header(JpegImagePlugin.JpegImageFile(file))


def _read_camera_fields(exif: bytes | None) -> tuple[str, int | None, str]:
    """Return the camera's name, the ISO speed and the capture time."""
    if not exif:
        return "", None, ""
    image = create_metadata_image(exif)
    tags = ("ifd0-Make", "ifd0-Model", "ifd2-ISOSpeedRatings", "ifd2-DateTimeOriginal")
    maker, model, iso, capture_time = (get_exif_text(image, tag) for tag in tags)
    camera = model if model.lower().startswith(maker.lower().partition(" ")[0]) else f"{maker} {model}".strip()
    return camera, (int(iso) or None) if iso.isdecimal() else None, capture_time


def _open_file(path: Path) -> BinaryIO:
    """Not a lambda: DataLoader pickles an `ImageFile` under the forkserver and spawn start methods."""
    return path.open("rb")


@contextmanager
def wrap_decode_errors(path: Path) -> Iterator[None]:
    """Convert any decoder exception to a `SodaError` that names `path`, so that other files can continue."""
    try:
        yield
    except Exception as error:
        detail = error.detail.strip().partition("\n")[0] if isinstance(error, pyvips.Error) else format_error(error)
        if isinstance(error, MemoryError):
            detail = f"out of memory ({detail})"
        raise SodaError(f"{path} cannot be read: {detail or 'it is truncated or damaged'}") from None


def _convert_to_gray_or_rgb(image: pyvips.Image) -> pyvips.Image:
    """Return 8- or 16-bit gray or RGB. Values that already are such stay unchanged."""
    if image.interpretation == "cmyk" and get_field(image, "icc-profile-data"):
        return image.icc_transform("srgb", embedded=True, intent="relative", black_point_compensation=True)
    if image.interpretation == "cmyk":
        white = 255 if image.format == "uchar" else 65535
        return (image[:3].invert() * image[3].invert() / white).rint().cast(image.format)
    if image.interpretation in ("lab", "labq", "labs", "xyz"):
        return image.colourspace("rgb16")
    if image.format in ("uchar", "ushort"):
        return image
    if not np.isfinite(image.numpy()).all():
        raise SodaError("it contains NaN or infinite values")
    low, high = _VALUE_RANGES.get(image.format, (0, 1))
    min_value, max_value = image.min(), image.max()
    if not (min_value >= low - 0.1 and max_value <= high + 0.1):
        raise SodaError(
            f"its values range from {min_value:g} to {max_value:g}, not from 0 to 1; save it with 8 or 16 bits"
        )
    low = 0 if min_value >= 0 else low  # Images of a signed type rarely use negative values.
    return ((image.cast("double") - low) * (65535 / (high - low))).rint().cast("ushort")
