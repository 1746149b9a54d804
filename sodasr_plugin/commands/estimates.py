"""Estimates of a job's duration and disk use, before it starts."""

import time

import torch

from sodasr_plugin.commands.output_plan import OutputPlan, UpscaleTask
from sodasr_plugin.inference.upscaler import Upscaler
from sodasr_plugin.progress import format_count

_OVERHEAD_FACTOR = 1.2
"""For tile overlap, decoding and encoding."""
_BYTES_PER_PIXEL = {"png": 1.2, "tif": 1.4, "jpg": 0.15, "webp": 0.08, "gif": 0.5}
_VIDEO_BYTES_PER_PIXEL = 0.012


@torch.no_grad()
def measure_seconds_per_pixel(upscaler: Upscaler) -> float:
    wrapper = upscaler.get_wrapper()
    size = upscaler.properties.round_up_to_window(56 if upscaler.device.type == "cpu" else 256)
    image, durations = torch.full((1, upscaler.properties.channels, size, size), 0.5, device=upscaler.device), []
    for _ in range(2):  # The first pass includes kernel initialization.
        start = time.perf_counter()
        float(wrapper(image).sum())
        durations.append(time.perf_counter() - start)
    return min(durations) / size**2


def count_input_pixels(task: UpscaleTask, plan: OutputPlan) -> float:
    """Return the pixels that the network processes, over all frames and passes."""
    total, pixel_count = float(task.file.pixel_count), task.size[0] * task.size[1] / max(plan.network_scale, 2) ** 2
    while pixel_count > 1.06 * task.file.pixel_count:
        total, pixel_count = total + pixel_count, pixel_count / max(plan.network_scale, 2) ** 2
    return total * plan.count_frames(task)


def estimate_upscaling_seconds(tasks: list[UpscaleTask], plan: OutputPlan, seconds_per_pixel: float) -> float:
    return _OVERHEAD_FACTOR * seconds_per_pixel * sum(count_input_pixels(task, plan) for task in tasks)


def describe_cost(plan: OutputPlan, seconds: float, device_name: str) -> str:
    byte_count = sum(
        task.size[0]
        * task.size[1]
        * plan.count_frames(task)
        * _BYTES_PER_PIXEL.get(task.extension, _VIDEO_BYTES_PER_PIXEL)
        for task in plan.pending
    )
    disk_use = f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{max(1, round(byte_count / 1e6))} MB"
    return f"Using {device_name}. This will take about {format_duration(seconds)} and {disk_use} of disk space."


def format_duration(seconds: float) -> str:
    if seconds < 5400:
        return format_count(max(1, round(seconds / 60)), "minute")
    return format_count(round(seconds / 3600), "hour") if seconds < 2e5 else format_count(round(seconds / 86400), "day")
