"""The arguments that determine an output file, and the format and size that they give each input."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from sodasr_plugin.commands.arguments import check_output_directory, validate_flag
from sodasr_plugin.errors import SodaError
from sodasr_plugin.inference.sizing import MAX_OUTPUT_MEGAPIXELS, OutputSize
from sodasr_plugin.media import formats
from sodasr_plugin.media.formats import OUTPUTS, SUFFIXES, VIDEO_CONTAINERS, OutputName
from sodasr_plugin.media.reader import ImageFile
from sodasr_plugin.media.time_range import TimeRange
from sodasr_plugin.media.writer import QUALITY

ANIMATION_EXTENSIONS = ("gif", "png", "webp")
_MAX_GIF_SIZE = 65535


class OutputSpec(NamedTuple):
    extension: str
    """As `get_canonical_extension` returns it."""
    size: tuple[int, int]


@dataclass(frozen=True)
class OutputOptions:
    format: OutputName | None
    quality: int
    size: OutputSize
    strip_metadata: bool
    time_range: TimeRange = field(default_factory=TimeRange)
    variant: str = ""
    """A hash of the options that change pixels only slightly or rarely."""
    default_format: OutputName | None = None
    """For still images without `format`. None keeps each one's own."""

    def hash_settings(self, method_key: str, network_scale: int, file: ImageFile) -> str:
        """Hash all that `file`'s output depends on, except `variant`. Options at their defaults keep 0.2.0's hash."""
        text = f"{method_key} {self.quality} {self.size.scale or float(network_scale)} {self.strip_metadata}"
        if self.size.width or self.size.height:
            text += f" {self.size.width}x{self.size.height}"
        if file.video and self.time_range != TimeRange():
            text += f" {tuple(self.time_range)}"
        return hash_text(text)

    def select_spec(self, file: ImageFile, network_scale: int, extension: str | None = None) -> OutputSpec:
        """Return `file`'s output format and size. `extension` is that of a single output file."""
        pixel_aspect = float(file.video.pixel_aspect) if file.video else 1
        height, width = self.size.compute_size(file.size, network_scale, pixel_aspect)
        if height * width > MAX_OUTPUT_MEGAPIXELS * 1e6:
            raise SodaError(
                f"{file.path} would exceed the limit of {MAX_OUTPUT_MEGAPIXELS} megapixels; use a lower --scale"
            )
        if extension and bool(file.video) != (f".{extension}" in VIDEO_CONTAINERS):
            raise SodaError(
                f"{file.path} is {'a video' if file.video else 'an image'}, so -o cannot be a .{extension} file"
            )
        if file.video:
            return self._select_video_spec(file, extension, height, width)
        requested = extension or self.format
        if file.is_animation:
            extension = requested or ("gif" if file.format is formats.GIF else file.format.output_format)
        else:
            extension = requested or self.default_format or file.format.output_format
        if extension == "gif" and not file.is_animation:
            raise SodaError(f"{file.path} is not animated, so -o cannot be a .gif file; use .png")
        output_format = SUFFIXES[f".{extension}"]
        is_too_large = max(height, width) > (_MAX_GIF_SIZE if extension == "gif" else output_format.max_size)
        if extension != "png" and (is_too_large or file.has_cicp) and requested:
            reason = f"would be {width}x{height} pixels" if is_too_large else "is in an HDR or wide color space"
            raise SodaError(f"{file.path} {reason}, which {output_format.name} cannot hold; use --format png")
        needs_png = is_too_large or file.has_cicp or (file.has_alpha and extension == "jpg" and not requested)
        return OutputSpec("png" if needs_png else extension, (height, width))

    def _select_video_spec(self, file: ImageFile, extension: str | None, height: int, width: int) -> OutputSpec:
        assert file.video
        if max(height, width) > formats.VIDEO.max_size:
            raise SodaError(
                f"{file.path} would be {width}x{height} pixels; a video's limit is {formats.VIDEO.max_size}"
            )
        if 0 < file.video.duration <= self.time_range.start:
            raise SodaError(f"{file.path} ends at {file.video.duration:.2f} s, before --start")
        suffix = file.path.suffix.lower()
        even_size = (max(2, height // 2 * 2), max(2, width // 2 * 2))
        return OutputSpec(extension or (suffix[1:] if suffix in VIDEO_CONTAINERS else "mkv"), even_size)


def build_output_options(
    output_format: Any,
    quality: Any,
    size: OutputSize,
    strip_metadata: bool,
    time_range: TimeRange,
    variant: tuple[Any, ...],
    default_format: OutputName | None = None,
) -> OutputOptions:
    """Validate a command's arguments."""
    if isinstance(output_format, str):
        output_format = {"jpeg": "jpg", "tiff": "tif"}.get(output_format.lower(), output_format.lower())
    return OutputOptions(
        validate_flag(OutputName | None, output_format, "--format"),
        validate_flag(Annotated[int, Field(ge=1, le=100)], QUALITY if quality is None else quality, "--quality"),
        size,
        bool(strip_metadata),
        time_range,
        hash_text(repr(variant)),
        default_format,
    )


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:24]


def get_canonical_extension(path: PurePath) -> str | None:
    """Return one extension per writable format, such as `jpg` for `a.JPEG`; None for other files."""
    suffix = path.suffix.lower()
    if suffix in VIDEO_CONTAINERS or suffix == ".gif":
        return suffix[1:]
    is_writable = SUFFIXES.get(suffix) in OUTPUTS.values() and suffix != ".mpo"
    return SUFFIXES[suffix].output_format if is_writable else None


def is_file_output(out: Path) -> bool:
    return get_canonical_extension(out) is not None and not out.is_dir()


def check_output_path(out: Path) -> None:
    if out.suffix.lower() in SUFFIXES and not (out.is_dir() or is_file_output(out)):
        raise SodaError(
            f"-o: {out.suffix} files cannot be written; use one of .{', .'.join(OUTPUTS)}, .gif, .mp4, .mov, .mkv, "
            ".webm, or a directory"
        )
    check_output_directory(out.parent if is_file_output(out) else out)
