"""The table of file formats."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from sodasr_plugin.progress import format_count

OutputName = Literal["png", "jpg", "tif", "webp"]


@dataclass(frozen=True)
class ImageFormat:
    name: str
    suffixes: tuple[str, ...]
    magic: bytes | None
    """A pattern for the file's first bytes. Raw files and videos are identified by their suffix."""
    output_format: OutputName
    """What `enhance` writes for a still image."""
    max_size: int = 2**31 - 1
    supports_16_bits: bool = True


def _list_suffixes(extensions: str) -> tuple[str, ...]:
    return tuple(f".{extension}" for extension in extensions.split())


PNG = ImageFormat("PNG", (".png", ".apng"), rb"\x89PNG", "png")
JPEG = ImageFormat("JPEG", (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"), rb"\xff\xd8", "jpg", 65500, False)
TIFF = ImageFormat("TIFF", (".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]", "tif")
WEBP = ImageFormat("WebP", (".webp",), rb"RIFF....WEBP", "webp", 16383, False)
AVIF = ImageFormat("AVIF", (".avif",), rb"....ftyp(....){0,5}avi[fs]", "jpg")
HEIC = ImageFormat("HEIC", (".heic", ".heif", ".hif"), rb"....ftyp(he..|m[is]f1)", "jpg")
GIF = ImageFormat("GIF", (".gif",), rb"GIF8", "png")
BMP = ImageFormat("BMP", (".bmp",), rb"BM", "png")
PPM = ImageFormat("PPM", (".ppm", ".pgm", ".pbm", ".pnm"), rb"P[1-6]\s", "png")
RAW = ImageFormat(
    "camera raw",
    _list_suffixes(
        "3fr arw cr2 cr3 crw dcr dng erf iiq kdc mef mos mrw nef nrw orf pef raf raw rw2 rwl sr2 srf srw x3f"
    ),
    None,
    "tif",
)
VIDEO = ImageFormat(
    "video",
    _list_suffixes("mp4 m4v mov mkv webm avi mts m2ts ts mpg mpeg vob wmv flv 3gp ogv dv mxf"),
    None,
    "png",
    16384,
)
UNSUPPORTED = ImageFormat(
    "unsupported",
    _list_suffixes("jxl tga psd psb exr hdr jp2 j2k jpf jpx jxr wdp pcx dds ico qoi sgi xcf pam pfm fits"),
    rb"\xff\x0a|....JXL ",
    "png",
)

FORMATS = (PNG, JPEG, TIFF, WEBP, AVIF, HEIC, GIF, BMP, PPM, RAW, VIDEO, UNSUPPORTED)
SUFFIXES = {suffix: image_format for image_format in FORMATS for suffix in image_format.suffixes}
OUTPUTS: dict[OutputName, ImageFormat] = {entry.output_format: entry for entry in (PNG, JPEG, TIFF, WEBP)}
ANIMATED_FORMATS = (GIF, PNG, WEBP)
VIDEO_CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"} | dict.fromkeys(
    (".ts", ".mts", ".m2ts"), "mpegts"
)
"""FFmpeg's name for each container that can be written. Other videos become Matroska."""
MAGIC_LENGTH = 40

_EMBEDDED_IMAGE = re.compile(
    rb"\xff\xd8\xff[\xc0-\xfe]|\x89PNG\r\n|RIFF....WEBP|ftyp(?:hei|avi|mif|mp4|iso)|GIF8[79]a"
    rb"|/9j/[2-9][\w+/]{12}|iVBORw0KGgo|UklGR[\w+/]{6}XRUJQ|GZ0eX|R0lGOD[dl]h|SUkqA[\w+/]{12}|TU0AK[\w+/]{12}"
    rb"|(?i:ffd8ff[de][0-9a-f]{17}|89504e470d0a)",
    re.DOTALL,
)


def detect_format(name: PurePath, header: bytes) -> ImageFormat | None:
    """Return the format of a file that starts with `header`. Only formats without a magic pattern depend on `name`."""
    by_suffix = SUFFIXES.get(name.suffix.lower())
    if by_suffix in (RAW, UNSUPPORTED):
        return by_suffix
    by_magic = next((entry for entry in FORMATS if entry.magic and re.match(entry.magic, header, re.DOTALL)), None)
    return by_magic or (VIDEO if by_suffix is VIDEO else None)


def contains_image(data: bytes) -> bool:
    """Return whether `data` contains the start of an image or video file, as bytes, base64 or hex."""
    return bool(_EMBEDDED_IMAGE.search(data))


def format_file_count(paths: Iterable[PurePath]) -> str:
    """Return, for example, `9 photos and 1 video`."""
    counts = Counter("video" if SUFFIXES.get(path.suffix.lower()) is VIDEO else "photo" for path in paths)
    return " and ".join(format_count(count, noun) for noun, count in sorted(counts.items())) or "0 photos"
