"""Decoding a video to upright, progressive RGB frames with their timestamps."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import av.filter
import numpy as np
from av.video.reformatter import VideoReformatter

from sodasr_plugin.degradation.video_codec import count_slice_bytes, find_equivalent_qp, get_accurate_interpolation
from sodasr_plugin.errors import SodaError
from sodasr_plugin.media.time_range import TimeRange

BT709, UNSPECIFIED, BT601 = 1, 2, 6
"""H.273 code points."""
_SWSCALE_MATRICES = {1: "ITU709", 4: "FCC", 5: "ITU601", 6: "ITU601", 7: "SMPTE240M", 9: "BT2020"}
_FULL_RANGE = 2
_SEEK_MARGIN_SECONDS = 15
"""Some containers seek to a frame that is not a keyframe, so decoding starts this much earlier."""
_KEYFRAME_SAMPLE_COUNT = 3


@dataclass(frozen=True)
class VideoInfo:
    size: tuple[int, int]
    """The upright height and width."""
    quarter_turns: int
    """Counterclockwise, from the stored frame to the upright one."""
    is_mirrored: bool
    pixel_aspect: Fraction
    frame_rate: Fraction
    time_base: Fraction
    start_time: Fraction
    """The file's first timestamp, in seconds."""
    duration: float
    """As the header declares it; 0 if it does not."""
    bit_depth: int
    matrix: int
    """The tagged matrix or, without one, BT.601 up to 576 lines and BT.709 above."""
    is_full_range: bool
    primaries: int
    transfer: int
    has_alpha: bool

    def estimate_frame_count(self, time_range: TimeRange | None = None) -> int:
        start, duration = time_range or TimeRange()
        return max(1, round(min(self.duration - start, duration or self.duration) * self.frame_rate))

    def get_conversion_settings(self) -> dict[str, Any]:
        """Return the arguments of `reformat` that convert between this video's YUV and RGB, in either direction."""
        matrix = _SWSCALE_MATRICES[self.matrix]
        return {"src_colorspace": matrix, "dst_colorspace": matrix, "interpolation": get_accurate_interpolation()}


class VideoFrame(NamedTuple):
    pixels: np.ndarray
    """(H, W, 3) uint8, or uint16 if `bit_depth` exceeds 8."""
    pts: int
    duration: int
    """Both in `VideoInfo.time_base`."""


def to_fraction(rational: Any) -> Fraction:
    return Fraction(rational.numerator, rational.denominator) if rational else Fraction(0)


def open_video(path: Path) -> Any:
    """Open only container formats: a playlist saved under a video's suffix could name other files or URLs."""
    demuxers = "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv,ogg,dv,mxf,nut,h264,hevc,m4v"
    return av.open(f"file:{path}", options={"format_whitelist": demuxers})


def get_video_stream(container: Any) -> Any:
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic:
            return stream
    raise SodaError("it has no video stream")


def read_video_info(path: Path) -> VideoInfo:
    with open_video(path) as container:
        stream = get_video_stream(container)
        if (frame := next(container.decode(stream), None)) is None:
            raise SodaError("it has no decodable frame")
        quarter_turns, is_mirrored = _read_orientation(frame)
        pixel_aspect, time_base = to_fraction(stream.sample_aspect_ratio) or Fraction(1), to_fraction(stream.time_base)
        matrix = int(frame.colorspace)
        if matrix not in _SWSCALE_MATRICES:
            if matrix not in (0, UNSPECIFIED, 3):  # 0 is RGB, and 3 is reserved.
                raise SodaError(f"its color matrix (H.273 code {matrix}) is not supported")
            matrix = (
                BT709 if frame.format.is_rgb or frame.width > 1024 or min(frame.width, frame.height) > 576 else BT601
            )
        return VideoInfo(
            size=(frame.width, frame.height) if quarter_turns % 2 else (frame.height, frame.width),
            quarter_turns=quarter_turns,
            is_mirrored=is_mirrored,
            pixel_aspect=1 / pixel_aspect if quarter_turns % 2 else pixel_aspect,
            frame_rate=to_fraction(stream.guessed_rate or stream.average_rate) or Fraction(25),
            time_base=time_base,
            start_time=Fraction(container.start_time or 0, av.time_base),
            duration=float(stream.duration * time_base)
            if stream.duration
            else (container.duration or 0) / av.time_base,
            bit_depth=max(component.bits for component in frame.format.components),
            matrix=matrix,
            is_full_range=int(frame.color_range) == _FULL_RANGE and not frame.format.is_rgb,
            primaries=int(stream.codec_context.color_primaries),
            transfer=int(stream.codec_context.color_trc),
            has_alpha=any(component.is_alpha for component in frame.format.components),
        )


def _read_orientation(frame: Any) -> tuple[int, bool]:
    """Return the counterclockwise quarter turns, and whether a horizontal flip precedes them."""
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 0, False
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3).astype(float)
    return round(np.degrees(np.arctan2(c, d)) / 90) % 4, bool(a * d < b * c)


def _convert_to_pixels(frame: Any, info: VideoInfo, reformatter: VideoReformatter) -> np.ndarray:
    height, width = info.size[::-1] if info.quarter_turns % 2 else info.size  # A stream's size can change midway.
    rgb = reformatter.reformat(
        frame,
        width,
        height,
        "rgb24" if info.bit_depth <= 8 else "rgb48le",
        src_color_range="JPEG" if info.is_full_range or frame.format.is_rgb else "MPEG",
        dst_color_range="JPEG",
        **info.get_conversion_settings(),
    ).to_ndarray()
    return np.rot90(rgb[:, ::-1] if info.is_mirrored else rgb, info.quarter_turns).copy()


def _decode_progressive_frames(container: Any, stream: Any) -> Iterator[Any]:
    """Yield one frame per stored frame. From the first interlaced one on, they pass through bwdif."""
    graph, pending = None, list[Any]()

    def drain_graph() -> Iterator[Any]:
        while graph and pending:
            try:
                output = graph.pull()
            except av.BlockingIOError, av.EOFError:
                return
            output.pts, output.duration = pending.pop(0)
            yield output

    for frame in _decode_frames(container, stream):
        if frame.interlaced_frame and not graph:
            graph = av.filter.Graph()
            deinterlacer = graph.add("bwdif", "mode=send_frame:deint=interlaced")
            graph.link_nodes(graph.add_buffer(template=stream), deinterlacer, graph.add("buffersink")).configure()
        if graph:
            pending.append((frame.pts, frame.duration))
            graph.push(frame)
        yield from drain_graph() if graph else [frame]
    if graph:
        graph.push(None)
        yield from drain_graph()


def _decode_frames(container: Any, stream: Any) -> Iterator[Any]:
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:  # A damaged packet. The caller compares the decoded duration with the header's.
            continue


def iterate_frames(path: Path, info: VideoInfo, time_range: TimeRange, skip_count: int = 0) -> Iterator[VideoFrame]:
    """Yield the frames that start within `time_range`, except the first `skip_count`."""
    start = (info.start_time + Fraction(str(time_range.start))) / info.time_base
    stop = start + Fraction(str(time_range.duration)) / info.time_base if time_range.duration else float("inf")
    nominal_duration, reformatter = max(1, round(1 / info.frame_rate / info.time_base)), VideoReformatter()
    with open_video(path) as container:
        stream = get_video_stream(container)
        stream.codec_context.thread_type = "AUTO"
        if time_range.start > _SEEK_MARGIN_SECONDS:
            container.seek(int(start - _SEEK_MARGIN_SECONDS / info.time_base), stream=stream)
        previous_pts = None
        for frame in _decode_progressive_frames(container, stream):
            pts = frame.pts
            if pts is None or (previous_pts is not None and pts <= previous_pts):  # AVI has no reliable timestamps.
                pts = 0 if previous_pts is None else previous_pts + nominal_duration
            previous_pts = pts
            if pts >= stop:
                return
            if (pts >= start or not time_range.start) and (skip_count := skip_count - 1) < 0:
                yield VideoFrame(_convert_to_pixels(frame, info, reformatter), pts, frame.duration or nominal_duration)


def sample_frames(path: Path, info: VideoInfo, count: int) -> list[np.ndarray]:
    """Return up to `count` frames, evenly spaced in time. A long video is sampled by seeking."""
    frame_count, frames = info.estimate_frame_count(), list[np.ndarray]()
    reformatter = VideoReformatter()
    with open_video(path) as container:
        stream = get_video_stream(container)
        stream.codec_context.thread_type = "AUTO"
        if frame_count > 60 * count:
            for index in range(count):
                container.seek(int((info.start_time + info.duration * index / count) / info.time_base), stream=stream)
                following = islice(_decode_progressive_frames(container, stream), 3 * index, 3 * index + 1)
                frames += [_convert_to_pixels(frame, info, reformatter) for frame in following]
        else:
            stride = -(-frame_count // count)
            decoded = islice(_decode_progressive_frames(container, stream), 0, stride * count, stride)
            frames = [_convert_to_pixels(frame, info, reformatter) for frame in decoded]
    return frames


def measure_keyframe_qp(path: Path, info: VideoInfo) -> int:
    """Return the median H.264 QP that is equivalent to the compression of keyframes from across the video."""
    qps = []
    with open_video(path) as container:
        stream = get_video_stream(container)
        for index in range(_KEYFRAME_SAMPLE_COUNT):
            seconds = info.start_time + info.duration * index / _KEYFRAME_SAMPLE_COUNT
            container.seek(int(seconds / info.time_base), stream=stream)
            for packet in islice((packet for packet in container.demux(stream) if packet.is_keyframe), 1):
                for frame in (packet.decode() + stream.decode(None))[:1]:
                    pixels = frame.to_ndarray(format="rgb24", interpolation=get_accurate_interpolation())
                    qps.append(find_equivalent_qp(pixels, count_slice_bytes(bytes(packet))))
    return int(np.median(qps)) if qps else 0
