"""Encoding a PNG's pixels on all cores. libvips uses one, and takes longer than a compact network on a GPU."""

import os
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import numpy as np
import pyvips
from isal import isal_zlib

from sodasr_plugin.media.png_chunks import serialize_chunks

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_ZLIB_HEADER = b"\x78\x01"
_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
"""By band count."""
_UP_FILTER = 2
_STRIP_BYTES = 2**21


def encode_png(file: BinaryIO, image: pyvips.Image, chunks: Sequence[tuple[bytes, bytes]]) -> None:
    """Write a uchar or ushort `image`, with the (name, data) `chunks` before its pixels.

    Strips of rows are deflated independently. A full flush ends each on a byte boundary, so they form one stream.
    """
    sample_bytes = 1 if image.format == "uchar" else 2
    (height, width), color_type = (image.height, image.width), _COLOR_TYPES[image.bands]
    strip_height = max(1, _STRIP_BYTES // (width * image.bands * sample_bytes))

    def compress_strip(top: int) -> tuple[np.ndarray, bytes]:
        first, stop = max(top - 1, 0), min(top + strip_height, height)
        pixels = np.frombuffer(pyvips.Region.new(image).fetch(0, first, width, stop - first), f"u{sample_bytes}")
        rows = pixels.astype(f">u{sample_bytes}", copy=False).view(np.uint8).reshape(stop - first, -1)
        filtered = np.full((stop - top, 1 + rows.shape[1]), _UP_FILTER, np.uint8)
        filtered[0, 1:] = rows[0]  # The row above the image counts as zeros.
        np.subtract(rows[1:], rows[:-1], out=filtered[first + 1 - top :, 1:])
        compressor = isal_zlib.compressobj(wbits=-isal_zlib.MAX_WBITS)
        flush_mode = isal_zlib.Z_FINISH if stop == height else isal_zlib.Z_FULL_FLUSH
        return filtered, compressor.compress(filtered.data) + compressor.flush(flush_mode)

    header = struct.pack(">2I5B", width, height, 8 * sample_bytes, color_type, 0, 0, 0)
    file.write(_SIGNATURE + serialize_chunks([(b"IHDR", header), *chunks, (b"IDAT", _ZLIB_HEADER)]))
    checksum = isal_zlib.adler32(b"")
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        for filtered, compressed in pool.map(compress_strip, range(0, height, strip_height), buffersize=16):
            checksum = isal_zlib.adler32(filtered.data, checksum)
            file.write(serialize_chunks([(b"IDAT", compressed)]))
    file.write(serialize_chunks([(b"IDAT", checksum.to_bytes(4)), (b"IEND", b"")]))
