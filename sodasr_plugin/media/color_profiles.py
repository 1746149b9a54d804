"""An ICC profile for a PNG that describes its colors only by `gAMA` and `cHRM`."""

import struct

import numpy as np

_SRGB_CHROMATICITIES = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_D50 = np.array([0.9642, 1, 0.8249])
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


def build_gamma_profile(chunks: dict[bytes, bytes], is_gray: bool) -> bytes | None:
    """Return an ICC v2 matrix profile, or None if `chunks` have no gamma or declare sRGB."""
    encoding_gamma = int.from_bytes(chunks.get(b"gAMA", b"")) / 1e5
    if b"sRGB" in chunks or not 0.05 < encoding_gamma < 20:
        return None
    curve = b"curv" + struct.pack(">IIH2x", 0, 1, round(256 / encoding_gamma))
    name = b"PNG gamma\0"
    tags = {b"desc": b"desc" + struct.pack(">II", 0, len(name)) + name + bytes(82), b"wtpt": _encode_xyz(_D50)}
    if is_gray:
        tags[b"kTRC"] = curve
    else:
        has_chromaticities = len(chunks.get(b"cHRM", b"")) == 32
        xy = np.frombuffer(chunks[b"cHRM"], ">u4") / 1e5 if has_chromaticities else np.array(_SRGB_CHROMATICITIES)
        for channel, primary in zip((b"r", b"g", b"b"), _compute_primaries(xy.reshape(4, 2)).T, strict=True):
            tags |= {channel + b"XYZ": _encode_xyz(primary), channel + b"TRC": curve}
    table, data = struct.pack(">I", len(tags)), b""
    data_offset = 132 + 12 * len(tags)
    for signature, content in tags.items():
        table += signature + struct.pack(">II", data_offset + len(data), len(content))
        data += content
    color_space = b"GRAY" if is_gray else b"RGB "
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", data_offset + len(data), 0x02100000, b"mntr", color_space, b"XYZ ", b"acsp"
    )
    return (header + _encode_xyz(_D50)[8:]).ljust(128, b"\0") + table + data


def _compute_primaries(xy: np.ndarray) -> np.ndarray:
    """Return the RGB-to-XYZ matrix, adapted to D50, for the chromaticities of white, red, green and blue."""
    xyz = np.column_stack([xy, 1 - xy.sum(1)])
    white, primaries = xyz[0] / xyz[0, 1], xyz[1:].T
    adaptation = np.linalg.inv(_BRADFORD) @ np.diag((_BRADFORD @ _D50) / (_BRADFORD @ white)) @ _BRADFORD
    return adaptation @ (primaries * np.linalg.solve(primaries, white))


def _encode_xyz(values: np.ndarray) -> bytes:
    return b"XYZ " + struct.pack(">4x3i", *(round(value * 65536) for value in values))
