"""Joining encoded segments with the input's audio, subtitles, chapters and metadata."""

import heapq
import io
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from sodasr_plugin.media.formats import VIDEO_CONTAINERS
from sodasr_plugin.media.time_range import TimeRange
from sodasr_plugin.media.video_reader import VideoInfo, get_video_stream, open_video, to_fraction
from sodasr_plugin.media.video_writer import SegmentStore, tag_stream

_AUDIO_ENCODERS = {"webm": "libopus", "matroska": "flac"}
"""For audio that the container rejects. Other containers get AAC."""
_STALE_METADATA_KEYS = ("DURATION", "BPS", "NUMBER_OF_", "_STATISTICS", "ENCODER")


def _can_copy_stream(stream: Any, container_format: str) -> bool:
    if stream.type == "attachment":
        return container_format == "matroska"
    if stream.type not in ("audio", "subtitle"):
        return False
    try:
        with av.open(io.BytesIO(), "w", format=container_format) as trial:
            trial.add_stream_from_template(stream, opaque=True)
            trial.start_encoding()
    except ValueError, av.FFmpegError:
        return False
    return True


def list_stream_changes(path: Path, suffix: str) -> list[str]:
    """Describe each stream of the video at `path` that an output with `suffix` cannot copy."""
    changes = []
    with open_video(path) as source:
        for stream in source.streams:
            if stream.index != get_video_stream(source).index and not _can_copy_stream(
                stream, VIDEO_CONTAINERS[suffix]
            ):
                action = "transcoded" if stream.type == "audio" and stream.codec_context else "left out"
                codec = stream.codec_context.name if stream.codec_context else "unknown codec"
                changes.append(f"{stream.type} stream {stream.index} ({codec}) is {action}")
    return changes


def mux_video(
    output_path: Path,
    suffix: str,
    input_path: Path,
    info: VideoInfo,
    segments: SegmentStore,
    time_range: TimeRange,
    strip_metadata: bool,
) -> None:
    """Write the final file. With `time_range.start`, all timestamps are shifted so that the range starts at 0."""
    container_format = VIDEO_CONTAINERS[suffix]
    start = info.start_time + Fraction(str(time_range.start))
    shift = start if time_range.start else Fraction(0)
    stop = start + Fraction(str(time_range.duration)) if time_range.duration else float("inf")
    options = {"movflags": "+faststart"} if container_format in ("mp4", "mov") else {}
    with (
        open_video(input_path) as source,
        segments.open_segment(0) as first_segment,
        av.open(f"file:{output_path}", "w", format=container_format, container_options=options) as output,
    ):
        video = output.add_stream_from_template(first_segment.streams.video[0], opaque=True)
        video.time_base = info.time_base
        tag_stream(video.codec_context, info)
        if first_segment.streams.video[0].codec_context.name == "hevc" and options:
            video.codec_context.codec_tag = "hvc1"  # Apple's players reject hev1.
        _copy_stream_tags(get_video_stream(source), video, strip_metadata)
        streams, transcoded = _add_other_streams(source, output, container_format, strip_metadata)
        if not strip_metadata:
            output.metadata.update(source.metadata)
        output.set_chapters(_clip_chapters(source.chapters(), shift, stop))

        def iterate_video_packets() -> Iterator[Any]:
            for packet in segments.iterate_packets():
                packet.stream = video
                yield packet

        def iterate_other_packets() -> Iterator[Any]:
            for packet in source.demux(streams=list(streams)) if streams else ():
                index, is_in_range = packet.stream.index, packet.size and packet.pts is not None
                if is_in_range:
                    seconds = packet.pts * to_fraction(packet.time_base)
                    is_in_range = (seconds >= start or not time_range.start) and seconds < stop
                if index in transcoded and (is_in_range or not packet.size):
                    for frame in packet.decode() + ([] if packet.size else [None]):
                        yield from streams[index].encode(frame)
                elif is_in_range:
                    packet.stream = streams[index]
                    yield packet

        for packet in heapq.merge(iterate_video_packets(), iterate_other_packets(), key=_get_packet_seconds):
            offset = round(shift / to_fraction(packet.time_base))
            packet.pts, packet.dts = packet.pts - offset, (packet.pts if packet.dts is None else packet.dts) - offset
            output.mux(packet)


def _get_packet_seconds(packet: Any) -> Fraction:
    return packet.pts * to_fraction(packet.time_base)


def _add_other_streams(
    source: Any, output: Any, container_format: str, strip_metadata: bool
) -> tuple[dict[int, Any], set[int]]:
    """Return the output stream for each input stream index, and the indices that must be transcoded."""
    streams, transcoded = {}, set()
    for stream in source.streams:
        if _can_copy_stream(stream, container_format):
            streams[stream.index] = output.add_stream_from_template(stream, opaque=True)
        elif stream.type == "audio" and stream.codec_context:
            encoder = _AUDIO_ENCODERS.get(container_format, "aac")
            rate = 48000 if encoder == "libopus" else stream.codec_context.rate
            streams[stream.index] = output.add_stream(encoder, rate, layout=f"{stream.codec_context.channels}c")
            transcoded.add(stream.index)
        else:
            continue
        _copy_stream_tags(stream, streams[stream.index], strip_metadata)
    return streams, transcoded


def _copy_stream_tags(source: Any, target: Any, strip_metadata: bool) -> None:
    target.disposition = source.disposition
    for key, value in source.metadata.items():
        is_essential = key.lower() in ("language", "filename", "mimetype")
        if is_essential or not (strip_metadata or key.upper().startswith(_STALE_METADATA_KEYS)):
            target.metadata[key] = value


def _clip_chapters(chapters: list[Any], shift: Fraction, stop: Fraction | float) -> list[Any]:
    clipped = []
    for chapter in chapters:
        time_base = to_fraction(chapter["time_base"])
        start, end = max(chapter["start"] * time_base, shift), min(chapter["end"] * time_base, stop)
        if start < end:
            clipped.append(
                chapter | {"start": round((start - shift) / time_base), "end": round((end - shift) / time_base)}
            )
    return clipped
