"""Video compression: its simulation with libx264, and the quantization parameter (QP) that matches a stream."""

from bisect import bisect_left
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sodasr_plugin.errors import import_optional_module
from sodasr_plugin.image_ops import compute_luma, pad_symmetric

_MACROBLOCK = 16
_QP_RANGE = range(8, 46)
_MAX_INTER_FRAME_QP_OFFSET = 5
"""Encoders quantize predicted frames more coarsely than keyframes, by up to about this."""


def get_accurate_interpolation() -> Any:
    """Return the swscale flags for conversions between RGB and 4:2:0. The default darkens by 1.2/255."""
    flags = import_optional_module("av.video.reformatter", "video").Interpolation
    return flags.BICUBIC | flags.ACCURATE_RND | flags.FULL_CHR_H_INT


def _encode_keyframe(pixels: np.ndarray, qp: int) -> list[Any]:
    """Return the packets of (H, W, 3) uint8 `pixels`, whose sides are even."""
    av = import_optional_module("av", "video")
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width = pixels.shape[:2]
    encoder.pix_fmt, encoder.time_base, encoder.thread_count = "yuv420p", Fraction(1, 25), 1
    encoder.options = {"qp": str(qp), "x264-params": "ipratio=1:keyint=1"}
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
    return (
        encoder.encode(frame.reformat(format="yuv420p", interpolation=get_accurate_interpolation())) + encoder.encode()
    )


def compress_as_video(images: Tensor, keyframe_qp: int) -> Tensor:
    """Encode and decode `images` (B, C, H, W) at a random block offset, and a random QP from `keyframe_qp` up."""
    (top, left), (count, channels, height, width) = torch.randint(_MACROBLOCK, (2,)).tolist(), images.shape
    padded = pad_symmetric(images, top, -(top + height) % _MACROBLOCK, left, -(left + width) % _MACROBLOCK)
    pixels = (padded.expand(-1, 3, -1, -1).clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).flatten(0, 1)
    qp = keyframe_qp + int(torch.randint(_MAX_INTER_FRAME_QP_OFFSET + 1, ()))
    decoder = import_optional_module("av", "video").CodecContext.create("h264", "r")
    [frame] = [
        frame for packet in (*_encode_keyframe(pixels.cpu().numpy(), qp), None) for frame in decoder.decode(packet)
    ]
    decoded = torch.from_numpy(frame.to_ndarray(format="rgb24", interpolation=get_accurate_interpolation()))
    output = decoded.unflatten(0, (count, -1)).permute(0, 3, 1, 2)[..., top : top + height, left : left + width]
    return (compute_luma(output / 255) if channels == 1 else output / 255).to(images)


def find_equivalent_qp(keyframe: np.ndarray, byte_count: int) -> int:
    """Return the QP at which libx264 needs `byte_count` bytes for the decoded `keyframe`, whatever its codec was."""
    pixels = keyframe[: keyframe.shape[0] // 2 * 2, : keyframe.shape[1] // 2 * 2]

    def fits_byte_count(qp: int) -> bool:
        return count_slice_bytes(b"".join(map(bytes, _encode_keyframe(pixels, qp)))) <= byte_count

    return _QP_RANGE[min(bisect_left(_QP_RANGE, True, key=fits_byte_count), len(_QP_RANGE) - 1)]


def count_slice_bytes(packet: bytes) -> int:
    """Return the size of `packet` without the text in which x264 and x265 record their settings."""
    start = max(packet.find(b"x264 - core"), packet.find(b"x265 (build"))
    return len(packet) - (max(packet.find(b"\0", start) - start, 0) if start >= 0 else 0)


def estimate_error_std(qp: int) -> float:
    """Return the approximate luma error at `qp`, in [0, 1]. It is 2.5/255 at QP 25, and doubles every 9 steps."""
    return 2.5 / 255 * 2 ** ((qp - 25) / 9)
