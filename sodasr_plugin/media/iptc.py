"""IPTC records, and the Photoshop resource that holds them in a JPEG."""

import struct

_PHOTOSHOP_HEADER = b"Photoshop 3.0\0"
_IPTC_RESOURCE_ID = b"\x04\x04"
_APPLICATION_RECORD = 2
_PREVIEW_DATASETS = (200, 201, 202)
_MAX_SEGMENT_BYTES = 65_000


def extract_iptc_records(data: bytes | None) -> bytes | None:
    """Return the envelope and application records in bare IPTC or Photoshop `data`, without any preview."""
    data = (data or b"").removeprefix(_PHOTOSHOP_HEADER)
    while data.startswith(b"8BIM") and len(data) > 11:
        size_offset = 6 + (data[6] + 2) // 2 * 2  # After the id and a padded Pascal string.
        size, start = int.from_bytes(data[size_offset : size_offset + 4]), size_offset + 4
        data = data[start : start + size] if data[4:6] == _IPTC_RESOURCE_ID else data[start + size + size % 2 :]
    records, position = [], 0
    while data[position : position + 1] == b"\x1c" and position + 5 <= len(data):
        record, dataset, size = struct.unpack_from(">BBH", data, position + 1)
        end = position + 5
        if size & 0x8000:  # The low bits give the length of an extended size field.
            end += size & 0x7FFF
            size = int.from_bytes(data[position + 5 : end])
        if record <= _APPLICATION_RECORD and dataset not in _PREVIEW_DATASETS:
            records.append(data[position : end + size])
        position = end + size
    return b"".join(records) or None


def split_into_jpeg_segments(records: bytes) -> list[bytes]:
    """Return APP13 payloads."""
    resource = b"8BIM" + _IPTC_RESOURCE_ID + struct.pack(">HI", 0, len(records)) + records + bytes(len(records) % 2)
    offsets = range(0, len(resource), _MAX_SEGMENT_BYTES)
    return [_PHOTOSHOP_HEADER + resource[offset : offset + _MAX_SEGMENT_BYTES] for offset in offsets]
