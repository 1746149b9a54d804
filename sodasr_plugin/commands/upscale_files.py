"""Running the tasks of `upscale` and `enhance`. Decoding, inference and encoding overlap."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from sodasr_plugin import ranks
from sodasr_plugin.commands.output_plan import OutputPlan, UpscaleTask
from sodasr_plugin.commands.output_writer import describe_input, open_output
from sodasr_plugin.commands.upscale_clips import FrameUpscaler, upscale_animation, upscale_video
from sodasr_plugin.devices import get_device_memory
from sodasr_plugin.errors import SodaError, WriteError, format_error
from sodasr_plugin.inference.tiling import Postprocessor
from sodasr_plugin.inference.upscaler import Upscaler, download_pixels
from sodasr_plugin.media import xmp
from sodasr_plugin.media.formats import OutputName
from sodasr_plugin.media.image import DecodedImage, fill_transparent_pixels
from sodasr_plugin.media.manifest import ManifestEntry
from sodasr_plugin.media.signature import compute_signature
from sodasr_plugin.media.writer import Encoding, encode_image, list_encoding_omissions
from sodasr_plugin.progress import ProgressBar

_MAX_QUEUED_BYTES_ON_CPU = 5e8
_MAX_THREAD_COUNT = 12


class Pipeline(NamedTuple):
    upscaler: Upscaler
    postprocess: Postprocessor | None = None


PipelineSelector = Callable[[UpscaleTask, DecodedImage], Pipeline]
"""Selects the network for a task, given its image or first frame."""


def run_tasks_on_all_ranks(
    tasks: list[UpscaleTask],
    plan: OutputPlan,
    get_method_key: Callable[[UpscaleTask], str],
    select_pipeline: PipelineSelector,
    device: torch.device,
    progress: bool,
) -> list[UpscaleTask]:
    """Return the tasks that were written. The others are added to `plan.skipped`; a `WriteError` stops the run."""

    def run_own_tasks() -> tuple[list[UpscaleTask], list[str], dict[str, list[Path]]]:
        own_tasks = ranks.select_own_items(tasks, lambda task: task.file.pixel_count * plan.count_frames(task))
        return _run_tasks(own_tasks, plan, get_method_key, select_pipeline, device, progress), plan.skipped, plan.notes

    results = ranks.gather_results(run_own_tasks)
    plan.skipped = sorted({message for _, skipped, _ in results for message in skipped})
    plan.notes = {
        text: [path for *_, each in results for path in each.get(text, ())] for *_, notes in results for text in notes
    }
    return [task for written, *_ in results for task in written]


def _run_tasks(
    tasks: list[UpscaleTask],
    plan: OutputPlan,
    get_method_key: Callable[[UpscaleTask], str],
    select_pipeline: PipelineSelector,
    device: torch.device,
    progress: bool,
) -> list[UpscaleTask]:
    def decode_input(task: UpscaleTask) -> tuple[ManifestEntry, DecodedImage]:
        entry, image = describe_input(task, plan, get_method_key(task)), task.file.decode_image()
        return replace(entry, signature=compute_signature(image.pixels)), fill_transparent_pixels(image)

    on_gpu = device.type == "cuda"
    thread_count = min(torch.get_num_threads(), _MAX_THREAD_COUNT) if on_gpu else 1
    max_queued_bytes = get_device_memory(device) / 8 if on_gpu else _MAX_QUEUED_BYTES_ON_CPU
    megapixels = [task.file.pixel_count * plan.count_frames(task) / 1e6 for task in tasks]
    written, writes = [], deque[tuple[Future, int]]()
    with (
        ThreadPoolExecutor(2) as decoders,
        ThreadPoolExecutor(thread_count) as encoders,
        ProgressBar("Upscaling", sum(megapixels), "megapixels", progress) as bar,
    ):
        decodes = deque(decoders.submit(decode_input, task) for task in tasks[: 1 + on_gpu])
        for index, task in enumerate(tasks):
            if index + len(decodes) < len(tasks):
                decodes.append(decoders.submit(decode_input, tasks[index + len(decodes)]))
            report_progress = bar.begin_part(megapixels[index])
            try:
                entry, image = decodes.popleft().result()
                pipeline = select_pipeline(task, image)
                if task.file.video or task.is_animation:
                    upscale_clip = upscale_video if task.file.video else upscale_animation
                    upscale_clip(task, plan, entry, _bind_pipeline(pipeline, task), report_progress)
                else:
                    pixels = pipeline.upscaler.upscale_pixels(
                        torch.asarray(image.pixels, copy=not image.pixels.flags.writeable or None),
                        task.size,
                        pipeline.postprocess,
                        report_progress,
                    )
                    writes.append((encoders.submit(_write_image, task, plan, entry, image, pixels), pixels.nbytes))
                    del pixels
                written.append(task)
            except WriteError:
                raise
            except (SodaError, MemoryError) as error:
                message = f"out of memory ({format_error(error)})" if isinstance(error, MemoryError) else str(error)
                plan.skipped.append(message if str(task.file.path) in message else f"{task.file.path}: {message}")
            report_progress(1)
            while len(writes) > thread_count or sum(byte_count for _, byte_count in writes) > max_queued_bytes:
                writes.popleft()[0].result()
        for write, _ in writes:
            write.result()
    return written


def _bind_pipeline(pipeline: Pipeline, task: UpscaleTask) -> FrameUpscaler:
    bit_depth = task.file.video.bit_depth if task.file.video else None
    return lambda pixels: pipeline.upscaler.upscale_pixels(
        torch.from_numpy(pixels), task.size, pipeline.postprocess, bit_depth=bit_depth
    )


def _write_image(
    task: UpscaleTask, plan: OutputPlan, entry: ManifestEntry, image: DecodedImage, pixels: Tensor
) -> None:
    metadata = image.metadata.strip_private_fields() if plan.options.strip_metadata else image.metadata
    if metadata.resolution:  # Keep the print size.
        zoom_y, zoom_x = (new / old for new, old in zip(task.size, task.file.size, strict=True))
        metadata = replace(metadata, resolution=(metadata.resolution[0] * zoom_x, metadata.resolution[1] * zoom_y))
    if metadata.xmp:
        metadata = replace(metadata, xmp=xmp.update_dimensions(metadata.xmp, task.file.size, task.size))
    image = DecodedImage(download_pixels(pixels), image.alpha, metadata)
    encoding = Encoding(cast(OutputName, task.extension), plan.options.quality)
    for omission in (*metadata.omissions, *list_encoding_omissions(image, encoding)):
        plan.add_note(omission, task.file.path)
    with open_output(task, plan, entry) as file:
        encode_image(file, image, encoding)
