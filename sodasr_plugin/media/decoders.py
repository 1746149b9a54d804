"""Opening each still-image format. One library provides both the header and the pixels of a file."""

import io
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pyvips
import simplejpeg
from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin

from sodasr_plugin.errors import SodaError, import_optional_module
from sodasr_plugin.media import formats, png_chunks
from sodasr_plugin.media.exif import get_field, read_tiff_tags, sanitize_exif, serialize_exif
from sodasr_plugin.media.metadata import Metadata
from sodasr_plugin.media.xmp import merge_jpeg_segments

pyvips.cache_set_max(0)  # The cache would keep files open and their pixels in memory.
logging.getLogger("pyvips").setLevel(logging.ERROR)  # Real failures arrive as exceptions.

_SRGB_PRIMARIES = (1, 2)
_SRGB_TRANSFERS = (1, 2, 6, 13, 14, 15)
"""ITU-T H.273 codes that viewers display as sRGB. Code 2 is unspecified."""
_HEIF_HEADER_BYTES = 2**18
_ALPHA_SAMPLE_TYPES = (1, 2)
_GAIN_MAP_MARKERS = rb"hdr-gain-map|HDRGainMap|hdrgainmap|urn:iso:std:iso:ts:21496|tmap\0"
_GAIN_MAP_OMISSION = "the HDR gain map was not kept"

Decoded = tuple[pyvips.Image, Metadata]


@dataclass(frozen=True)
class ImageHeader:
    size: tuple[int, int]
    """The upright height and width."""
    exif: bytes | None
    decode: Callable[[], Decoded]
    """Returns the first page, upright and in memory, with unsanitized metadata."""
    page_count: int = 1
    has_alpha: bool = False
    has_cicp: bool = False
    """Whether H.273 codes declare a color space other than sRGB."""


def _load_with_vips(file: BinaryIO, loader: str, **settings: Any) -> pyvips.Image:
    file.seek(0)
    source = pyvips.SourceCustom()
    source.on_read(file.read)
    source.on_seek(file.seek)
    image = getattr(pyvips.Image, f"{loader}_source")(source, access="sequential", **{"fail_on": "error"} | settings)
    image._references.append(source)  # As `new_from_source` does, which cannot select a loader.
    return image


def _open_with_vips(file: BinaryIO, loader: str, **settings: Any) -> ImageHeader:
    def decode_pixels() -> Decoded:
        image = _load_with_vips(file, loader, **settings).copy_memory().autorot()
        return image, Metadata.from_vips(image)

    header = _load_with_vips(file, loader, **settings)
    is_transposed = (get_field(header, "orientation") or 1) > 4
    size = (header.width, header.height) if is_transposed else (header.height, header.width)
    page_count = get_field(header, "n-pages") or 1
    return ImageHeader(size, get_field(header, "exif-data"), decode_pixels, page_count, bool(header.hasalpha()))


def _open_jpeg(file: BinaryIO) -> ImageHeader:
    header = _open_with_vips(file, "jpegload", unlimited=True)

    def decode_pixels() -> Decoded:
        file.seek(0)
        _check_jpeg_is_complete(data := file.read())
        image, metadata = header.decode()
        file.seek(0)
        segments = JpegImagePlugin.JpegImageFile(file).applist
        xmp = merge_jpeg_segments(data for name, data in segments if name == "APP1")
        photoshop = b"".join(data.removeprefix(b"Photoshop 3.0\0") for name, data in segments if name == "APP13")
        return image, replace(metadata, xmp=xmp, iptc=photoshop, omissions=_list_jpeg_attachments(data, segments))

    return replace(header, decode=decode_pixels)


def _check_jpeg_is_complete(data: bytes) -> None:
    """libjpeg only warns about truncation, as it does about the stray bytes that many cameras write.

    libvips cannot tell the two apart, because all its threads share one buffer of messages.
    """
    try:
        is_cmyk = simplejpeg.decode_jpeg_header(data)[2] in ("CMYK", "YCCK")
        simplejpeg.decode_jpeg(data, "CMYK" if is_cmyk else "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        if "premature end" in str(error).lower():
            raise


def _list_jpeg_attachments(content: bytes, segments: list[tuple[str, bytes]]) -> tuple[str, ...]:
    omissions = []
    if re.search(_GAIN_MAP_MARKERS.removesuffix(rb"|tmap\0"), content):
        omissions.append(_GAIN_MAP_OMISSION)
    elif any(name == "APP2" and data.startswith(b"MPF\0") for name, data in segments):
        omissions.append("it has several frames (MPO); only the first was used")
    if re.search(rb"ftyp(?:mp4|iso|qt|avc)|MotionPhoto|MicroVideo", content):
        omissions.append("the motion photo's video was not kept")
    return tuple(omissions)


def _get_cicp_chunks(primaries: int, transfer: int) -> dict[bytes, bytes]:
    """Return a `cICP` chunk for full-range RGB, or none for sRGB. An unspecified code becomes sRGB's."""
    if primaries in _SRGB_PRIMARIES and transfer in _SRGB_TRANSFERS:
        return {}
    return {b"cICP": bytes([1 if primaries == 2 else primaries, 13 if transfer == 2 else transfer, 0, 1])}


def _open_png(file: BinaryIO) -> ImageHeader:
    chunks = dict(png_chunks.read_chunks(file, (*png_chunks.COLOR_CHUNK_NAMES, b"acTL"), header_only=True))
    frame_count = int.from_bytes(chunks.pop(b"acTL", b"\0\0\0\1")[:4])
    if len(cicp := chunks.get(b"cICP", b"")) < 2 or not _get_cicp_chunks(cicp[0], cicp[1]):
        chunks.pop(b"cICP", None)
    header = _open_with_vips(file, "pngload")

    def decode_pixels() -> Decoded:
        image, metadata = header.decode()
        texts = png_chunks.read_texts(file)
        profiles = {
            keyword.removeprefix(png_chunks.RAW_PROFILE_PREFIX).lower(): png_chunks.decode_raw_profile(
                texts.pop(keyword)
            )
            for keyword in list(texts)
            if keyword.startswith(png_chunks.RAW_PROFILE_PREFIX)
        }
        return image, replace(
            metadata,
            exif=metadata.exif or profiles.get("exif") or profiles.get("app1"),
            xmp=texts.pop(png_chunks.XMP_KEYWORD, "").encode() or profiles.get("xmp"),
            iptc=profiles.get("iptc") or profiles.get("8bim"),
            color_chunks=chunks,
            texts=texts,
        )

    return replace(header, decode=decode_pixels, page_count=frame_count, has_cicp=b"cICP" in chunks)


def _get_tiff_value(content: dict[str, Any] | None, tag: int) -> Any:
    return content["ifds"][0]["tags"].get(tag, {}).get("data") if content else None


def _open_tiff(file: BinaryIO) -> ImageHeader:
    content = read_tiff_tags(file)
    exif, header = serialize_exif(content), _open_with_vips(file, "tiffload", unlimited=True)
    extra_samples = _get_tiff_value(content, ExifTags.Base.ExtraSamples) or []
    alpha_offsets = [offset for offset, value in enumerate(extra_samples) if value in _ALPHA_SAMPLE_TYPES][:1]

    def decode_pixels() -> Decoded:
        image, metadata = header.decode()
        if len(extra_samples) > len(alpha_offsets):
            color_count = image.bands - len(extra_samples)
            alpha = [image[color_count + offset] for offset in alpha_offsets]
            image = image[:color_count].bandjoin(alpha) if alpha else image[:color_count]
            metadata = replace(metadata, omissions=("extra channels that are not alpha were not kept",))
        return image, replace(metadata, exif=exif)

    has_alpha = bool(alpha_offsets) if extra_samples else header.has_alpha
    return replace(header, exif=exif, decode=decode_pixels, has_alpha=has_alpha)


def _convert_array(pixels: np.ndarray) -> pyvips.Image:
    return pyvips.Image.new_from_array(pixels, interpretation="auto")


def _open_bmp(file: BinaryIO) -> ImageHeader:
    image: Image.Image = BmpImagePlugin.BmpImageFile(file)
    mode = image.mode if image.mode in ("L", "RGBA") else "L" if image.mode == "1" else "RGB"
    return ImageHeader(image.size[::-1], None, lambda: (_convert_array(np.asarray(image.convert(mode))), Metadata()))


def _open_ppm(file: BinaryIO) -> ImageHeader:
    from netpbmfile import NetpbmFile

    image = NetpbmFile(file)

    def decode_pixels() -> Decoded:
        values = image.asarray().reshape(-1, image.height, image.width, image.depth)[0]
        values = ~values if values.dtype == bool else values
        dtype = np.uint8 if image.maxval < 256 else np.uint16
        pixels = (values * np.float32(np.iinfo(dtype).max / image.maxval)).round().astype(dtype)
        return _convert_array(pixels), Metadata()

    return ImageHeader((image.height, image.width), None, decode_pixels)


def _correct_heif(file: BinaryIO, header: ImageHeader, bit_depth: int, has_profile: bool) -> ImageHeader:
    """Apply what libheif leaves to its caller: full-range samples, straight alpha, and the `nclx` color codes."""
    file.seek(0)
    boxes = file.read(_HEIF_HEADER_BYTES).partition(b"mdat")[0]
    nclx = re.search(rb"colrnclx\0(.)\0(.)", boxes, re.DOTALL)
    chunks = _get_cicp_chunks(ord(nclx[1]), ord(nclx[2])) if nclx and not has_profile else {}

    def decode_pixels() -> Decoded:
        image, metadata = header.decode()
        dtype, max_value = image.format, 255 if image.format == "uchar" else 65535
        if dtype == "ushort":  # The samples are left-shifted.
            image = (image * (max_value / (2**16 - 2 ** (16 - bit_depth)))).rint().cast(dtype)
        if header.has_alpha and re.search(rb"\0\0\0[\x0e\x12]prem", boxes):
            image = image.unpremultiply(max_alpha=max_value).rint().cast(dtype)
        omissions = (_GAIN_MAP_OMISSION,) if re.search(_GAIN_MAP_MARKERS, boxes) else ()
        return image, replace(metadata, color_chunks=chunks, omissions=omissions)

    return replace(header, decode=decode_pixels, has_cicp=bool(chunks))


def _open_avif(file: BinaryIO) -> ImageHeader:
    image = _load_with_vips(file, "heifload", unlimited=True)
    bit_depth, profile = get_field(image, "bits-per-sample") or 8, get_field(image, "icc-profile-data")
    return _correct_heif(file, _open_with_vips(file, "heifload", unlimited=True), bit_depth, bool(profile))


def _open_heic(file: BinaryIO) -> ImageHeader:
    heif = import_optional_module("pillow_heif", "heic").open_heif(file, convert_hdr_to_8bit=False)
    metadata = Metadata(heif.info.get("exif"), heif.info.get("xmp"), profile=heif.info.get("icc_profile"))
    header = ImageHeader(
        heif.size[::-1], metadata.exif, lambda: (_convert_array(np.array(heif)), metadata), len(heif), heif.has_alpha
    )
    return _correct_heif(file, header, heif.info["bit_depth"], bool(metadata.profile))


def _open_raw(file: BinaryIO) -> ImageHeader:
    rawpy = import_optional_module("rawpy", "raw")
    content = read_tiff_tags(file)
    exif, xmp = serialize_exif(content, is_srgb=True), _get_tiff_value(content, ExifTags.Base.XMLPacket)
    file.seek(0)
    raw = rawpy.RawPy()
    raw.open_buffer(file)
    if exif is None:  # A proprietary container, whose preview has the tags.
        try:
            exif = sanitize_exif(Image.open(io.BytesIO(raw.extract_thumb().data)).info.get("exif"), is_srgb=True)
        except rawpy.LibRawError, OSError:
            exif = None
    flip, (rows, columns) = raw.sizes.flip, _get_raw_crop(raw.sizes)

    def decode_pixels() -> Decoded:
        pixels = raw.postprocess(
            use_camera_wb=True,
            no_auto_bright=True,
            adjust_maximum_thr=0,
            user_flip=0,
            output_bps=16,
            gamma=(2.4, 12.92),
        )[rows, columns]
        pixels = pixels[:: -1 if flip & 2 else 1, :: -1 if flip & 1 else 1]
        pixels = np.ascontiguousarray(pixels.swapaxes(0, 1) if flip & 4 else pixels)
        return _convert_array(pixels), Metadata(exif, xmp.encode() if isinstance(xmp, str) else xmp and bytes(xmp))

    height, width = rows.stop - rows.start, columns.stop - columns.start
    return ImageHeader((width, height) if flip & 4 else (height, width), exif, decode_pixels)


def _get_raw_crop(sizes: Any) -> list[slice]:
    """Return the rows and columns of the default crop in LibRaw's output, which it has stretched to square pixels."""
    spans = []
    for length, start, crop_length, stretch in (
        (sizes.height, sizes.crop_top_margin - sizes.top_margin, sizes.crop_height, max(1 / sizes.pixel_aspect, 1)),
        (sizes.width, sizes.crop_left_margin - sizes.left_margin, sizes.crop_width, max(sizes.pixel_aspect, 1)),
    ):
        is_valid = crop_length and start >= 0 and start + crop_length <= length
        first, last = (start, start + crop_length) if is_valid else (0, length)
        spans.append(slice(int(first * stretch + 0.5), int(last * stretch + 0.5)))
    return spans


def _reject_format(_: BinaryIO) -> ImageHeader:
    raise SodaError("its format is not supported; export it as PNG, TIFF or JPEG")


DECODERS: dict[formats.ImageFormat, Callable[[BinaryIO], ImageHeader]] = {
    formats.PNG: _open_png,
    formats.JPEG: _open_jpeg,
    formats.TIFF: _open_tiff,
    formats.WEBP: partial(_open_with_vips, loader="webpload"),
    formats.AVIF: _open_avif,
    formats.GIF: partial(_open_with_vips, loader="gifload"),
    formats.HEIC: _open_heic,
    formats.BMP: _open_bmp,
    formats.PPM: _open_ppm,
    formats.RAW: _open_raw,
    formats.UNSUPPORTED: _reject_format,
}
