"""Encoding a video in independent segments, so that an interrupted run continues after the last complete one."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import av
from av.video.reformatter import VideoReformatter

from sodasr_plugin.files import open_atomic_file, write_atomically
from sodasr_plugin.media.video_reader import VideoFrame, VideoInfo

SEGMENT_FRAME_COUNT = 60


def select_encoder(suffix: str, bit_depth: int, quality: int) -> tuple[str, dict[str, str]]:
    """Return the encoder and its options. Without B-frames, packets are in display order, so segments concatenate."""
    crf = min(round(18 + 0.4 * (92 - quality)), 51)
    if suffix.lower() == ".webm":
        if bit_depth > 8:
            os.environ.setdefault("SVT_LOG", "1")  # Otherwise it prints its configuration for every segment.
            return "libsvtav1", {"crf": str(crf + 8), "preset": "8"}
        return "libvpx-vp9", {"crf": str(crf + 8), "b": "0", "cpu-used": "4", "row-mt": "1"}
    if bit_depth > 8:
        return "libx265", {"crf": str(crf), "preset": "faster", "x265-params": "bframes=0:open-gop=0:log-level=error"}
    return "libx264", {"crf": str(crf), "preset": "faster", "bf": "0"}


class SegmentStore:
    """A directory of segments. Each is a NUT file, and a JSON list of its timestamps that marks it as complete."""

    def __init__(self, directory: Path, info: VideoInfo, encoder: tuple[str, dict[str, str]]) -> None:
        self.directory = directory
        self._info = info
        self._encoder = encoder
        self._reformatter = VideoReformatter()
        self._open_segment = ExitStack()
        self._stream: Any = None
        self._timestamps: list[tuple[int, int]] = []
        self.segment_count = self.frame_count = 0
        """Of the complete segments."""
        while self._get_path(self.segment_count, ".json").exists():
            self.frame_count += len(self.read_timestamps(self.segment_count))
            self.segment_count += 1

    def __enter__(self) -> SegmentStore:
        return self

    def __exit__(self, *exception: Any) -> None:
        if exception[0] is None:
            self._finish_segment()
        self._open_segment.__exit__(*exception)

    def _get_path(self, index: int, suffix: str) -> Path:
        return self.directory / f"{index:06}{suffix}"

    def read_timestamps(self, index: int) -> list[tuple[int, int]]:
        """Return each frame's pts and duration, in the input's time base."""
        return json.loads(self._get_path(index, ".json").read_bytes())

    def append_frame(self, frame: VideoFrame) -> None:
        if not self._timestamps:
            self._begin_segment(*frame.pixels.shape[:2])
        rgb = av.VideoFrame.from_ndarray(frame.pixels, "rgb24" if frame.pixels.itemsize == 1 else "rgb48le")
        yuv = self._reformatter.reformat(
            rgb,
            format=self._stream.codec_context.pix_fmt,
            src_color_range="JPEG",
            dst_color_range="JPEG" if self._info.is_full_range else "MPEG",
            **self._info.get_conversion_settings(),
        )
        yuv.pts = len(self._timestamps)
        self._stream.container.mux(self._stream.encode(yuv))
        self._timestamps.append((frame.pts, frame.duration))
        if len(self._timestamps) == SEGMENT_FRAME_COUNT:
            self._finish_segment()

    def _begin_segment(self, height: int, width: int) -> None:
        file = self._open_segment.enter_context(open_atomic_file(self._get_path(self.segment_count, ".nut")))
        container: Any = self._open_segment.enter_context(av.open(file, "w", format="nut"))
        codec, options = self._encoder
        self._stream = container.add_stream(codec, self._info.frame_rate, options=dict(options))
        context = self._stream.codec_context
        context.height, context.width, context.thread_type = height, width, "AUTO"
        context.pix_fmt = "yuv420p" if self._info.bit_depth <= 8 else "yuv420p10le"
        tag_stream(context, self._info)

    def _finish_segment(self) -> None:
        if not self._timestamps:
            return
        self._stream.container.mux(self._stream.encode())
        self._open_segment.close()
        write_atomically(self._get_path(self.segment_count, ".json"), json.dumps(self._timestamps).encode())
        self.segment_count += 1
        self.frame_count += len(self._timestamps)
        self._timestamps = []

    def open_segment(self, index: int) -> Any:
        return av.open(f"file:{self._get_path(index, '.nut')}")

    def iterate_packets(self) -> Iterator[Any]:
        """Yield the packets of all segments, with the input's timestamps."""
        for index in range(self.segment_count):
            with self.open_segment(index) as container:
                packets = (packet for packet in container.demux() if packet.size)
                for packet, (pts, duration) in zip(packets, self.read_timestamps(index), strict=True):
                    packet.time_base, packet.pts, packet.dts, packet.duration = self._info.time_base, pts, pts, duration
                    yield packet


def tag_stream(context: Any, info: VideoInfo) -> None:
    """Copy the color tags and the pixel aspect ratio to a codec context."""
    context.colorspace, context.color_primaries, context.color_trc = info.matrix, info.primaries, info.transfer
    context.color_range, context.sample_aspect_ratio = 2 if info.is_full_range else 1, info.pixel_aspect
