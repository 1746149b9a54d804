"""Upscaling videos and animations, frame by frame."""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from sodasr_plugin.commands.output_options import hash_text
from sodasr_plugin.commands.output_plan import OutputPlan, UpscaleTask
from sodasr_plugin.commands.output_writer import open_output
from sodasr_plugin.errors import SodaError, WriteError, format_error
from sodasr_plugin.inference.upscaler import download_pixels
from sodasr_plugin.media import animation
from sodasr_plugin.media.image import fill_transparent_pixels
from sodasr_plugin.media.manifest import STATE_DIRECTORY, ManifestEntry
from sodasr_plugin.media.reader import wrap_decode_errors

FrameUpscaler = Callable[[np.ndarray], Tensor]
ProgressCallback = Callable[[float], Any]

MAX_ANIMATION_MEGAPIXELS = 2000
"""Of all output frames together, because Pillow's encoders hold them in memory."""


def upscale_animation(
    task: UpscaleTask,
    plan: OutputPlan,
    entry: ManifestEntry,
    upscale_frame: FrameUpscaler,
    report_progress: ProgressCallback,
) -> None:
    if task.size[0] * task.size[1] * task.file.frame_count > MAX_ANIMATION_MEGAPIXELS * 1e6:
        raise SodaError(f"its frames would exceed {MAX_ANIMATION_MEGAPIXELS} megapixels in total; use a lower --scale")

    def iterate_upscaled_frames() -> Iterator[animation.AnimationFrame]:
        with task.file.open() as source:
            for index, frame in enumerate(_wrap_frame_errors(animation.iterate_frames(source), task.file.path)):
                image = fill_transparent_pixels(frame.image)
                yield frame._replace(image=replace(image, pixels=download_pixels(upscale_frame(image.pixels.copy()))))
                report_progress((index + 1) / task.file.frame_count)

    with open_output(task, plan, entry) as file:
        animation.encode_animation(file, iterate_upscaled_frames(), task.extension.upper(), plan.options.quality)


def upscale_video(
    task: UpscaleTask,
    plan: OutputPlan,
    entry: ManifestEntry,
    upscale_frame: FrameUpscaler,
    report_progress: ProgressCallback,
) -> None:
    """Decoding and encoding each run on a thread, one frame apart from inference. Earlier segments are reused."""
    from sodasr_plugin.media.video_muxer import mux_video
    from sodasr_plugin.media.video_reader import iterate_frames
    from sodasr_plugin.media.video_writer import SegmentStore, select_encoder

    info, options, suffix = task.file.video, plan.options, f".{task.extension}"
    assert info
    home = plan.out / STATE_DIRECTORY / "segments" if plan.manifest else task.path.parent
    directory = (
        home / f".{hash_text(str(task.path.relative_to(plan.out) if plan.manifest else task.path.name))}.segments"
    )
    version = directory / hash_text(f"{entry.input_hash} {entry.settings} {entry.variant}")
    if not version.exists():
        shutil.rmtree(directory, ignore_errors=True)  # Segments from another input or other settings.
    segments = SegmentStore(version, info, select_encoder(suffix, info.bit_depth, options.quality))
    frame_index, expected_count = segments.frame_count, plan.count_frames(task)
    source_frames = iterate_frames(task.file.path, info, options.time_range, skip_count=frame_index)
    frames = _wrap_frame_errors(source_frames, task.file.path)

    def encode_frame(frame: Any, pixels: Tensor) -> None:
        segments.append_frame(frame._replace(pixels=download_pixels(pixels)))

    with _wrap_write_errors(task.path), closing(frames), segments, ThreadPoolExecutor(2) as threads:
        decoding, encoding = threads.submit(next, frames, None), threads.submit(lambda: None)
        while frame := decoding.result():
            decoding = threads.submit(next, frames, None)
            pixels = upscale_frame(frame.pixels)
            encoding.result()
            encoding = threads.submit(encode_frame, frame, pixels)
            frame_index += 1
            report_progress(frame_index / max(expected_count, frame_index))
        encoding.result()
    if not segments.frame_count:
        raise SodaError("no frame is within --start and --duration")
    last_pts, last_duration = segments.read_timestamps(segments.segment_count - 1)[-1]
    decoded_seconds = float((last_pts + last_duration) * info.time_base - info.start_time)
    start, duration = options.time_range
    if decoded_seconds < min(info.duration, start + (duration or info.duration)) - max(0.2, 2 / float(info.frame_rate)):
        plan.add_note(
            f"its video ends at {decoded_seconds:.2f} s of the declared {info.duration:.2f} s, so it may be truncated",
            task.file.path,
        )
    with _wrap_write_errors(task.path), open_output(task, plan, entry) as file:
        mux_video(Path(file.name), suffix, task.file.path, info, segments, options.time_range, options.strip_metadata)
    shutil.rmtree(directory)


def _wrap_frame_errors[Frame](frames: Iterator[Frame], path: Path) -> Any:
    with wrap_decode_errors(path):
        yield from frames


@contextmanager
def _wrap_write_errors(path: Path) -> Iterator[None]:
    import av

    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {path}: {format_error(error)}") from None
    except av.FFmpegError as error:
        raise SodaError(f"cannot encode {path}: {format_error(error)}") from None
