"""Encoding a still image with its metadata."""

import io
import struct
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyvips

from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import open_atomic_file
from sodasr_plugin.media import iptc, png_chunks, xmp
from sodasr_plugin.media.color_profiles import build_gamma_profile
from sodasr_plugin.media.exif import copy_tiff_with_tags, create_metadata_image, update_exif_geometry
from sodasr_plugin.media.formats import OUTPUTS, OutputName
from sodasr_plugin.media.image import DecodedImage
from sodasr_plugin.media.metadata import Metadata
from sodasr_plugin.media.png_encoder import encode_png

QUALITY = 92
_INTERPRETATIONS = {(1, 1): "b-w", (1, 2): "grey16", (3, 1): "srgb", (3, 2): "rgb16"}
"""By channel count and bytes per sample."""
_MILLIMETERS_PER_INCH = 25.4
_DEFAULT_RESOLUTION = (72 / _MILLIMETERS_PER_INCH,) * 2


@dataclass(frozen=True)
class Encoding:
    format: OutputName = "png"
    quality: int = QUALITY
    """Of JPEG and WebP. WebP at 100 is lossless."""


def write_image(path: Path, image: DecodedImage, encoding: Encoding | None = None) -> None:
    with open_atomic_file(path) as file:
        encode_image(file, image, encoding or Encoding())


def encode_to_bytes(image: DecodedImage, encoding: Encoding | None = None) -> bytes:
    encode_image(file := io.BytesIO(), image, encoding or Encoding())
    return file.getvalue()


def list_encoding_omissions(image: DecodedImage, encoding: Encoding) -> list[str]:
    """Describe what `encoding`'s format cannot store."""
    omissions = []
    if encoding.format == "jpg" and image.alpha is not None and (image.alpha < np.iinfo(image.alpha.dtype).max).any():
        omissions.append("JPEG has no alpha, so it was flattened on white")
    if encoding.format == "webp" and image.metadata.iptc:
        omissions.append("WebP cannot store IPTC")
    return omissions


def encode_image(file: BinaryIO, image: DecodedImage, encoding: Encoding) -> None:
    vips_image, metadata = _build_vips_image(image, encoding), image.metadata
    if encoding.format != "png":
        profile = metadata.profile or build_gamma_profile(metadata.color_chunks, is_gray=vips_image.bands < 3)
        metadata = replace(metadata, profile=profile, xmp=xmp.add_png_text(metadata.xmp, metadata.texts))
    if metadata.profile and metadata.profile[16:20] != (b"GRAY" if vips_image.bands < 3 else b"RGB "):
        metadata = replace(metadata, profile=None)
    if encoding.format == "png":
        return encode_png(file, vips_image, _list_png_chunks(metadata, (vips_image.height, vips_image.width)))
    vips_image, quality = _attach_metadata(vips_image, metadata, encoding.format), encoding.quality
    keep = pyvips.enums.ForeignKeep.ALL ^ (pyvips.enums.ForeignKeep.EXIF if metadata.exif is None else 0)
    if encoding.format == "jpg":
        writer = _JpegSegmentInserter(file, _encode_jpeg_segments(vips_image, metadata))
        _save_with_vips(writer, vips_image, ".jpg", keep=keep, Q=quality)
    elif encoding.format == "webp":
        _save_with_vips(file, vips_image, ".webp", keep=keep, Q=quality, lossless=quality == 100, effort=2)
    else:
        settings = {"compression": "deflate", "level": 2, "bigtiff": image.pixels.nbytes > 3e9, "resunit": "inch"}
        if metadata.exif is None and not metadata.iptc:
            return _save_with_vips(file, vips_image, ".tif", **settings)
        with tempfile.TemporaryFile(dir=Path(file.name).parent if hasattr(file, "name") else None) as untagged:
            _save_with_vips(untagged, vips_image, ".tif", **settings)
            copy_tiff_with_tags(untagged, metadata.exif, metadata.iptc, file)


def _build_vips_image(image: DecodedImage, encoding: Encoding) -> pyvips.Image:
    vips_image, sample_bytes = _wrap_array(image.pixels), image.pixels.itemsize
    if image.alpha is not None:
        vips_image = vips_image.bandjoin(resize_alpha(image.alpha, image.pixels.shape[:2]))
    if sample_bytes == 2 and not OUTPUTS[encoding.format].supports_16_bits:
        vips_image, sample_bytes = (vips_image / 257).rint().cast("uchar"), 1
    vips_image = vips_image.copy(interpretation=_INTERPRETATIONS[image.pixels.shape[2], sample_bytes])
    if image.alpha is not None and encoding.format == "jpg":
        vips_image = vips_image.flatten(background=255)
    return vips_image.colourspace("srgb") if encoding.format == "webp" else vips_image


def _wrap_array(pixels: np.ndarray) -> pyvips.Image:
    (height, width, bands), band_format = pixels.shape, "uchar" if pixels.itemsize == 1 else "ushort"
    return pyvips.Image.new_from_memory(
        np.ascontiguousarray(pixels).reshape(-1).data, width, height, bands, band_format
    )


def resize_alpha(alpha: np.ndarray, size: tuple[int, ...]) -> pyvips.Image:
    """Resize (H, W, 1) `alpha` to `size` (height, width), lazily."""
    image, zoom_y, zoom_x = _wrap_array(alpha), size[0] / alpha.shape[0], size[1] / alpha.shape[1]
    if min(zoom_x, zoom_y) < 1:
        return image.resize(zoom_x, vscale=zoom_y, gap=0)
    # libvips' `resize` would shift an upsampled image by a fraction of a pixel.
    offsets = {"odx": (zoom_x - 1) / 2, "ody": (zoom_y - 1) / 2, "oarea": [0, 0, size[1], size[0]]}
    return image.affine([zoom_x, 0, 0, zoom_y], interpolate=pyvips.Interpolate.new("bicubic"), extend="copy", **offsets)


def _attach_metadata(image: pyvips.Image, metadata: Metadata, output_format: OutputName) -> pyvips.Image:
    """libvips updates the EXIF's orientation, size and resolution from the image's."""
    if metadata.exif:
        pixel = create_metadata_image(metadata.exif)[0].cast(image.format)
        image = pixel.insert(image, 0, 0, expand=True).copy(interpretation=image.interpretation)
    xres, yres = metadata.resolution or _DEFAULT_RESOLUTION
    image = image.copy(xres=xres, yres=yres)
    image.set_type(pyvips.GValue.gint_type, "orientation", 1)
    if metadata.profile:
        image.set_type(pyvips.GValue.blob_type, "icc-profile-data", metadata.profile)
    if metadata.xmp and output_format in ("tif", "webp"):
        image.set_type(pyvips.GValue.blob_type, "xmp-data", metadata.xmp)
    return image


def _list_png_chunks(metadata: Metadata, size: tuple[int, int]) -> list[tuple[bytes, bytes]]:
    resolution = metadata.resolution or _DEFAULT_RESOLUTION
    chunks = [*metadata.color_chunks.items(), png_chunks.encode_resolution(resolution)]
    if metadata.profile:
        chunks.append(png_chunks.encode_profile(metadata.profile))
    if metadata.exif and (exif := update_exif_geometry(metadata.exif, size, _convert_to_dpi(resolution))):
        chunks.append((b"eXIf", exif))
    chunks += [png_chunks.encode_text(keyword, text.encode()) for keyword, text in metadata.texts.items()]
    if metadata.xmp:
        chunks.append(png_chunks.encode_text(png_chunks.XMP_KEYWORD, metadata.xmp))
    if metadata.iptc:
        chunks.append(png_chunks.encode_raw_profile("iptc", metadata.iptc))
    return chunks


def _convert_to_dpi(resolution: tuple[float, float]) -> list[int]:
    return [min(max(round(_MILLIMETERS_PER_INCH * value), 1), 65535) for value in resolution]


def _encode_jpeg_segments(image: pyvips.Image, metadata: Metadata) -> bytes:
    """libvips drops XMP above 60,000 bytes, and writes no resolution without EXIF."""
    segments = []
    if metadata.exif is None:
        dpi = _convert_to_dpi((image.xres, image.yres))
        segments.append((0xE0, struct.pack(">5s3B2H2B", b"JFIF", 1, 1, 1, *dpi, 0, 0)))
    if metadata.xmp:
        segments += [(0xE1, payload) for payload in xmp.split_into_jpeg_segments(metadata.xmp)]
    if metadata.iptc:
        segments += [(0xED, payload) for payload in iptc.split_into_jpeg_segments(metadata.iptc)]
    return b"".join(struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload for marker, payload in segments)


class _JpegSegmentInserter:
    """Forwards libvips' JPEG to `file`, inserting `segments` after the EXIF, which some readers require first."""

    def __init__(self, file: BinaryIO, segments: bytes) -> None:
        self._file = file
        self._segments = segments
        self._buffer = b""

    def write(self, data: bytes) -> None:
        if self._segments:
            self._buffer = start = self._buffer + data
            offset = 4 + int.from_bytes(start[4:6]) if start[2:4] == b"\xff\xe1" else 2
            if len(start) <= offset:
                return
            data, self._segments = start[:offset] + self._segments + start[offset:], b""
        self._file.write(data)


def _save_with_vips(file: Any, image: pyvips.Image, suffix: str, **settings: Any) -> None:
    failures: list[OSError] = []

    def write_bytes(data: bytes) -> int:
        try:
            file.write(bytes(data))
        except OSError as error:  # It cannot propagate through libvips, and is more informative than its error.
            failures.append(error)
            return -1
        return len(data)

    target = pyvips.TargetCustom()
    target.on_write(write_bytes)
    if suffix == ".tif":
        target.on_read(file.read)
        target.on_seek(file.seek)
    try:
        image.write_to_target(target, suffix, **settings)
    except pyvips.Error as error:
        if not failures:
            raise SodaError(f"the image cannot be saved as {suffix}: {error.detail.strip()}") from None
    if failures:
        raise failures[0]
