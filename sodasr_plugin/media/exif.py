"""EXIF: extracting it from TIFF structures, removing embedded images, and writing it into a TIFF."""

import io
import re
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO

import pyvips
from PIL import ExifTags, Image

from sodasr_plugin.media.formats import contains_image

_Tag = ExifTags.Base
_DESCRIPTIVE_TAGS = (
    *(_Tag.ImageDescription, _Tag.Make, _Tag.Model, _Tag.Software, _Tag.DateTime, _Tag.Artist, _Tag.Copyright),
    *(_Tag.Rating, _Tag.RatingPercent, _Tag.XPTitle, _Tag.XPComment, _Tag.XPAuthor, _Tag.XPKeywords, _Tag.XPSubject),
    *(ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo),
)
_RESOLUTION_TAGS = (_Tag.XResolution, _Tag.YResolution, _Tag.ResolutionUnit)
_PRIVATE_TAGS = (_Tag.MakerNote, _Tag.JpegIFOffset, _Tag.JpegIFByteCount, _Tag.StripOffsets, _Tag.StripByteCounts)
"""A MakerNote often holds a preview in a proprietary encoding, and its offsets are invalid in another file."""
_SRGB_COLOR_SPACE = 1
_INCH_UNIT = 2


def read_tiff_tags(file: BinaryIO) -> dict[str, Any] | None:
    """Return tifftools' description of a TIFF structure, or None if `file` does not have a valid one."""
    import tifftools

    file.seek(0)
    try:
        content = tifftools.read_tiff(file)
        interop = _get_exif_tags(content["ifds"][0]["tags"]).get(ExifTags.IFD.Interop)
        if interop and "ifds" not in interop:  # tifftools does not follow this pointer inside the Exif IFD.
            interop |= {"datatype": tifftools.Datatype.IFD, "ifds": [[]]}
            tag_set = tifftools.constants.InteroperabilityTag
            tifftools.tifftools.read_ifd(file, content, interop["data"][0], interop["ifds"][0], tag_set)
    except Exception:  # Invalid offsets and counts raise many types.
        return None
    return content


def serialize_exif(content: dict[str, Any] | None, is_srgb: bool = False) -> bytes | None:
    """Return the descriptive, Exif and GPS tags of `read_tiff_tags`' result as an EXIF block without any image.

    With `is_srgb`, the tags that declare another color space are corrected.
    """
    import tifftools

    if content is None:
        return None
    tags = {k: v for k, v in content["ifds"][0]["tags"].items() if k in (*_DESCRIPTIVE_TAGS, *_RESOLUTION_TAGS)}
    if tags.keys() <= set(_RESOLUTION_TAGS):
        return None
    directory = _remove_images(content["ifds"][0] | {"tags": tags})
    if is_srgb and (exif_tags := _get_exif_tags(directory["tags"])):
        exif_tags.pop(ExifTags.IFD.Interop, None)
        exif_tags[_Tag.ColorSpace] = {"datatype": tifftools.Datatype.SHORT, "data": [_SRGB_COLOR_SPACE]}
    tifftools.write_tiff([directory], output := io.BytesIO(), bigEndian=content["bigEndian"], bigtiff=False)
    exif, layout = output.getvalue(), ">HHI" if content["bigEndian"] else "<HHI"
    for tag in (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo, ExifTags.IFD.Interop):  # EXIF requires LONG pointers.
        old, new = (
            struct.pack(layout, tag, int(datatype), 1) for datatype in (tifftools.Datatype.IFD, tifftools.Datatype.LONG)
        )
        exif = exif.replace(old, new)
    return exif


def sanitize_exif(exif: bytes | None, is_srgb: bool = False) -> bytes | None:
    return serialize_exif(read_tiff_tags(io.BytesIO(exif.removeprefix(b"Exif\0\0"))), is_srgb) if exif else None


def update_exif_geometry(exif: bytes, size: tuple[int, int], dpi: Sequence[int]) -> bytes | None:
    """Return `exif` for an upright image of `size` (height, width) and `dpi` (x, y)."""
    import tifftools

    if not (content := read_tiff_tags(io.BytesIO(exif))):
        return None
    tags, datatype = content["ifds"][0]["tags"], tifftools.Datatype
    for tag, value in zip((_Tag.XResolution, _Tag.YResolution), dpi, strict=True):
        tags[tag] = {"datatype": datatype.RATIONAL, "data": [value, 1]}
    tags[_Tag.ResolutionUnit] = {"datatype": datatype.SHORT, "data": [_INCH_UNIT]}
    for tag, value in zip((_Tag.ExifImageHeight, _Tag.ExifImageWidth), size, strict=True):
        _get_exif_tags(tags)[tag] = {"datatype": datatype.LONG, "data": [value]}
    return serialize_exif(content)


def _remove_images(directory: dict[str, Any]) -> dict[str, Any]:
    tags = {}
    for tag, entry in directory["tags"].items():
        data = entry.get("data")
        if "ifds" in entry:
            if children := [[_remove_images(chain[0])] for chain in entry["ifds"][:1] if chain]:
                tags[tag] = entry | {"ifds": children}
        elif tag not in _PRIVATE_TAGS and not contains_image(_convert_to_bytes(data)):
            tags[tag] = entry
    return directory | {"tags": tags}


def _convert_to_bytes(data: Any) -> bytes:
    if isinstance(data, list):
        return bytes(data) if all(isinstance(value, int) and 0 <= value < 256 for value in data) else b""
    return data.encode(errors="replace") if isinstance(data, str) else data or b""


def _get_exif_tags(tags: dict[int, Any]) -> dict[int, Any]:
    return tags[ExifTags.IFD.Exif]["ifds"][0][0]["tags"] if tags.get(ExifTags.IFD.Exif, {}).get("ifds") else {}


def copy_tiff_with_tags(tiff: BinaryIO, exif: bytes | None, iptc: bytes | None, output: BinaryIO) -> None:
    """libvips writes no EXIF into a TIFF, and only a quarter of the IPTC."""
    import tifftools

    content = tifftools.read_tiff(tiff)
    tags = content["ifds"][0]["tags"]
    if exif and (exif_content := read_tiff_tags(io.BytesIO(exif))):
        tags |= {tag: entry for tag, entry in exif_content["ifds"][0]["tags"].items() if tag in _DESCRIPTIVE_TAGS}
        exif_tags = _get_exif_tags(tags)
        for tag, size_tag in ((_Tag.ExifImageWidth, _Tag.ImageWidth), (_Tag.ExifImageHeight, _Tag.ImageLength)):
            if tag in exif_tags:
                exif_tags[tag] = tags[size_tag]
    if iptc:
        tags[_Tag.IPTCNAA] = {"datatype": tifftools.Datatype.UNDEFINED, "data": iptc}
    tifftools.write_tiff(content, output)


def create_metadata_image(exif: bytes | None) -> pyvips.Image:
    """Return one pixel with `exif` parsed into libvips fields. libvips parses EXIF only when it loads a file."""
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "WEBP", exif=exif or b"")
    return pyvips.Image.webpload_buffer(file.getvalue())


def get_field(image: pyvips.Image, name: str) -> Any:
    return image.get(name) if image.get_typeof(name) else None


def get_exif_text(image: pyvips.Image, tag: str) -> str:
    """Return a tag's value without libvips' description, `value (value, type, ...)`. Empty if missing or not UTF-8."""
    try:
        text = get_field(image, f"exif-{tag}") or ""
    except UnicodeDecodeError:
        return ""
    match = re.match(r"(.*) \(\1\s*, ", text, re.DOTALL)
    return (match[1] if match else text.partition(" (")[0]).strip()
