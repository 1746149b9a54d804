"""Correcting an XMP packet for an upscaled image, and splitting it into JPEG segments.

Packets are edited as text, so that the properties which are not corrected keep their bytes.
"""

import hashlib
import re
import struct
from collections.abc import Iterable, Mapping
from html import escape

from sodasr_plugin.media.formats import contains_image

_STANDARD_HEADER = b"http://ns.adobe.com/xap/1.0/\0"
_EXTENSION_HEADER = b"http://ns.adobe.com/xmp/extension/\0"
_MAX_SEGMENT_BYTES = 65_000
_PACKET = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b"</rdf:RDF></x:xmpmeta>"
)
_NAMESPACE_SUFFIXES = {
    b"xmp": rb"/xap/1\.0/",
    b"tiff": rb"/tiff/1\.0/",
    b"exif": rb"/exif/1\.0/",
    b"xmpNote": rb"/xmp/note/",
    b"hdrgm": rb"/hdr-gain-map/1\.0/",
    b"GPano": rb"/panorama/",
    b"GCamera": rb"/1\.0/camera/",
    b"GImage": rb"/1\.0/image/",
    b"GDepth": rb"/depthmap/",
    b"GAudio": rb"/1\.0/audio/",
    b"Container": rb"/container/",
}
"""The end of each namespace URI, by its customary prefix."""
_STALE_PROPERTIES = {
    b"xmp": rb"Thumbnails",
    b"tiff": rb"Orientation",
    b"xmpNote": rb"HasExtendedXMP",
    b"GCamera": rb"(?:MicroVideo|MotionPhoto)\w*",
    **dict.fromkeys((b"hdrgm", b"GImage", b"GDepth", b"GAudio", b"Container"), rb"\w+"),
}
"""They describe data that the output does not have."""
_PROPERTY = rb"\s(?:%(name)s)\s*=\s*(?:\"[^\"]*\"|'[^']*')|<(%(name)s)(?:\s[^>]*)?(?:/>|(?<!/)>.*?</\1\s*>)"
_DIMENSIONS = {
    b"tiff": (rb"ImageWidth", rb"ImageLength"),
    b"exif": (rb"PixelXDimension", rb"PixelYDimension"),
}
_PANORAMA_DIMENSIONS = (rb"\w+(?:Width|Left)Pixels", rb"\w+(?:Height|Top)Pixels")
_PNG_TEXT_PROPERTIES = {"Title": "title", "Description": "description", "Copyright": "rights", "Author": "creator"}


def _match_name(xmp: bytes, prefix: bytes, name: bytes) -> bytes:
    """Return a pattern for `name` under its customary `prefix` or any other that `xmp` binds to its namespace."""
    prefixes = re.findall(rb"xmlns:([\w.-]+)\s*=\s*[\"'][^\"']*%s[\"']" % _NAMESPACE_SUFFIXES[prefix], xmp)
    return rb"(?:%s):%s" % (b"|".join(map(re.escape, {prefix, *prefixes})), name)


def remove_stale_properties(xmp: bytes) -> bytes:
    """Remove embedded images, and properties that describe the input's orientation or its attachments."""
    for prefix, name in _STALE_PROPERTIES.items():
        xmp = re.sub(_PROPERTY % {b"name": _match_name(xmp, prefix, name)}, b"", xmp, flags=re.DOTALL)
    values = rb"\s[\w.:-]+\s*=\s*(?:\"[^\"]{200,}\"|'[^']{200,}')|(?<=>)[^<>]{200,}(?=<)"
    return re.sub(values, lambda match: b"" if contains_image(match[0]) else match[0], xmp)


def update_dimensions(xmp: bytes, input_size: tuple[int, int], output_size: tuple[int, int]) -> bytes:
    """Set the image dimensions to `output_size` (height, width), and scale a panorama's."""

    def replace_number(text: bytes, prefix: bytes, name: bytes, factor: float, offset: int) -> bytes:
        pattern = rb"(%s(?:\s*=\s*[\"']|>)\s*)(\d+)" % _match_name(text, prefix, name)
        return re.sub(pattern, lambda match: b"%s%d" % (match[1], round(int(match[2]) * factor) + offset), text)

    for name_index, axis in enumerate((1, 0)):
        for prefix, names in _DIMENSIONS.items():
            xmp = replace_number(xmp, prefix, names[name_index], 0, output_size[axis])
        xmp = replace_number(xmp, b"GPano", _PANORAMA_DIMENSIONS[name_index], output_size[axis] / input_size[axis], 0)
    return xmp


def add_descriptions(xmp: bytes | None, descriptions: bytes) -> bytes:
    head, closing_tag, tail = (xmp or _PACKET).rpartition(b"</rdf:RDF>")
    return head + descriptions + closing_tag + tail if closing_tag else tail


def add_png_text(xmp: bytes | None, texts: Mapping[str, str]) -> bytes | None:
    """Add PNG text entries as Dublin Core properties or, if there is none for a keyword, under a `png` prefix."""
    properties = []
    for keyword, text in texts.items():
        value = escape(re.sub(r"[\x00-\x08\x0b-\x1f]", "", text))
        if (name := _PNG_TEXT_PROPERTIES.get(keyword)) and f"dc:{name}".encode() not in (xmp or b""):
            container, language = ("Seq", "") if name == "creator" else ("Alt", ' xml:lang="x-default"')
            properties.append(
                f"<dc:{name}><rdf:{container}><rdf:li{language}>{value}</rdf:li></rdf:{container}></dc:{name}>"
            )
        else:
            name = re.sub(r"\W|^(?=\d)", "_", keyword, flags=re.ASCII)
            properties.append(f"<png:{name}>{value}</png:{name}>")
    if not properties:
        return xmp
    namespaces = 'xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:png="http://www.libpng.org/pub/png/text/"'
    return add_descriptions(
        xmp, f'<rdf:Description rdf:about="" {namespaces}>{"".join(properties)}</rdf:Description>'.encode()
    )


def merge_jpeg_segments(segments: Iterable[bytes]) -> bytes | None:
    """Return one packet from the standard and the extended XMP among a JPEG's APP1 `segments`."""
    standard, chunks = None, {}
    for segment in segments:
        if segment.startswith(_STANDARD_HEADER):
            standard = standard or segment.removeprefix(_STANDARD_HEADER)
        elif segment.startswith(_EXTENSION_HEADER):
            body = segment.removeprefix(_EXTENSION_HEADER)
            chunks[body[36:40]] = body[40:]  # After a 32-byte GUID, the total length and the offset.
    extension = re.search(
        rb"<rdf:RDF([^>]*)>(.*)</rdf:RDF>", b"".join(map(chunks.__getitem__, sorted(chunks))), re.DOTALL
    )
    if not extension:
        return standard
    merged = add_descriptions(standard, extension[2])
    root = merged.partition(b"<rdf:RDF")[2].partition(b">")[0]
    declarations = re.findall(rb"(\sxmlns:[\w.-]+)(\s*=\s*[\"'][^\"']*[\"'])", extension[1])
    missing = b"".join(name + value for name, value in declarations if name + b"=" not in root)
    return merged.replace(b"<rdf:RDF", b"<rdf:RDF" + missing, 1)


def split_into_jpeg_segments(xmp: bytes) -> list[bytes]:
    """Return APP1 payloads. Descriptions that do not fit in one segment go into extended XMP."""
    if len(xmp) <= _MAX_SEGMENT_BYTES:
        return [_STANDARD_HEADER + xmp]
    head, descriptions = _split_descriptions(xmp)
    standard, extended = b"", b""
    for description in descriptions:
        if len(head + standard + description) < _MAX_SEGMENT_BYTES - 1000:
            standard += description
        else:
            extended += description
    tail = b"</rdf:RDF></x:xmpmeta>"
    extension = head + extended + tail
    guid = hashlib.md5(extension, usedforsecurity=False).hexdigest().upper().encode()
    pointer = (
        b'<rdf:Description rdf:about="" xmlns:xmpNote="http://ns.adobe.com/xmp/note/" xmpNote:HasExtendedXMP="%s"/>'
    )
    segments = [_STANDARD_HEADER + head + standard + pointer % guid + tail]
    for offset in range(0, len(extension), _MAX_SEGMENT_BYTES):
        position = struct.pack(">II", len(extension), offset)
        segments.append(_EXTENSION_HEADER + guid + position + extension[offset : offset + _MAX_SEGMENT_BYTES])
    return segments


def _split_descriptions(xmp: bytes) -> tuple[bytes, list[bytes]]:
    """Return the packet's opening tags, with their namespaces, and its top-level `rdf:Description` elements."""
    declarations = dict(re.findall(rb"\sxmlns:([\w.-]+)\s*=\s*([\"'][^\"']*[\"'])", _PACKET + xmp))
    namespaces = b"".join(b" xmlns:%s=%s" % item for item in declarations.items())
    descriptions, depth, start = [], 0, 0
    for tag in re.finditer(rb"</?rdf:Description(?:\"[^\"]*\"|'[^']*'|[^>\"'])*>", xmp):
        start = start if depth else tag.start()
        depth += -1 if tag[0].startswith(b"</") else not tag[0].endswith(b"/>")
        if not depth:
            descriptions.append(xmp[start : tag.end()])
    return b"<x:xmpmeta%s><rdf:RDF>" % namespaces, descriptions
