"""PNG's ancillary chunks: reading those that libvips does not (color, animation and text), and writing them."""

import io
import struct
import zlib
from contextlib import suppress
from typing import BinaryIO

COLOR_CHUNK_NAMES = (b"cICP", b"gAMA", b"cHRM", b"sRGB", b"mDCV", b"cLLI")
XMP_KEYWORD = "XML:com.adobe.xmp"
RAW_PROFILE_PREFIX = "Raw profile type "
"""ImageMagick and ExifTool store EXIF, IPTC and XMP as hex under this keyword."""
_MAX_TEXT_BYTES = 2**26


def read_chunks(file: BinaryIO, names: tuple[bytes, ...], header_only: bool) -> list[tuple[bytes, bytes]]:
    """Return the (name, data) of each chunk in `names`. With `header_only`, stop at the pixel data."""
    file.seek(8)
    chunks = []
    while len(header := file.read(8)) == 8 and header[4:] != (b"IDAT" if header_only else b"IEND"):
        size, name = struct.unpack(">I4s", header)
        if name in names and size < _MAX_TEXT_BYTES:
            chunks.append((name, file.read(size)))
            size = 0
        file.seek(size + 4, io.SEEK_CUR)
    return chunks


def read_texts(file: BinaryIO) -> dict[str, str]:
    texts = {}
    for name, data in read_chunks(file, (b"tEXt", b"zTXt", b"iTXt"), header_only=False):
        keyword, _, body = data.partition(b"\0")
        with suppress(zlib.error, IndexError):
            is_compressed = name == b"zTXt" or (name == b"iTXt" and body[0])
            body = body[2:].split(b"\0", 2)[2] if name == b"iTXt" else body[1:] if name == b"zTXt" else body
            body = zlib.decompressobj().decompress(body, _MAX_TEXT_BYTES) if is_compressed else body
            texts[keyword.decode("latin-1")] = body.decode("utf-8" if name == b"iTXt" else "latin-1", "replace")
    return texts


def decode_raw_profile(text: str | None) -> bytes | None:
    """Decode `name, length, hex digits`, separated by whitespace."""
    try:
        return bytes.fromhex("".join((text or "").split()[2:])) or None
    except ValueError:
        return None


def encode_raw_profile(name: str, data: bytes) -> tuple[bytes, bytes]:
    return b"tEXt", f"{RAW_PROFILE_PREFIX}{name}\0\n{name}\n{len(data):8}\n{data.hex()}\n".encode()


def encode_text(keyword: str, text: bytes) -> tuple[bytes, bytes]:
    return b"iTXt", keyword.encode("latin-1") + bytes(5) + text


def encode_profile(profile: bytes) -> tuple[bytes, bytes]:
    return b"iCCP", b"icc\0\0" + zlib.compress(profile)


def encode_resolution(pixels_per_millimeter: tuple[float, float]) -> tuple[bytes, bytes]:
    return b"pHYs", struct.pack(">2IB", *(min(round(1000 * value), 2**31 - 1) for value in pixels_per_millimeter), 1)


def serialize_chunks(chunks: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data)) for name, data in chunks
    )
