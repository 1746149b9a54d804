"""`sodasr upscale`."""

from contextlib import ExitStack

from sodasr_plugin import ranks
from sodasr_plugin.commands.arguments import select_requested_device
from sodasr_plugin.commands.estimates import (
    count_input_pixels,
    describe_cost,
    estimate_upscaling_seconds,
    measure_seconds_per_pixel,
)
from sodasr_plugin.commands.output_options import build_output_options, check_output_path
from sodasr_plugin.commands.output_plan import plan_outputs
from sodasr_plugin.commands.output_writer import begin_writing
from sodasr_plugin.commands.upscale_files import Pipeline, run_tasks_on_all_ranks
from sodasr_plugin.commands.upscale_result import UpscaleResult
from sodasr_plugin.devices import Device
from sodasr_plugin.files import PathLike, resolve_path
from sodasr_plugin.inference.sizing import OutputSize
from sodasr_plugin.inference.upscaler import Upscaler
from sodasr_plugin.inference.wrapper import Precision
from sodasr_plugin.media.formats import OutputName
from sodasr_plugin.media.index import index_images
from sodasr_plugin.media.time_range import TimeRange
from sodasr_plugin.networks.checkpoint import hash_weights
from sodasr_plugin.networks.loader import NetworkConfig, open_network
from sodasr_plugin.progress import print_progress


def upscale(
    checkpoint: PathLike,
    photos: PathLike,
    out: PathLike,
    *,
    format: OutputName | None = None,
    quality: int | None = None,
    scale: float | None = None,
    width: int | None = None,
    height: int | None = None,
    start: float | str | None = None,
    duration: float | str | None = None,
    strip_metadata: bool = False,
    recursive: bool = False,
    tile: int | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    network: NetworkConfig = None,
    arch: PathLike | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> UpscaleResult:
    """Upscale a file or a directory to `out`, keeping depth, alpha, colors and metadata.

    Still images become PNG by default; videos and animations keep their format. For one input, `out` may name the
    file. A repeated call writes only what is missing or out of date. Raises `SodaError` on bad input.
    """
    out, selection, progress = resolve_path(out), select_requested_device(device), progress and ranks.get_rank() == 0
    output_size, time_range = OutputSize(scale, width, height), TimeRange.from_flags(start, duration)
    check_output_path(out)
    index = ranks.compute_on_rank_zero(lambda: index_images(resolve_path(photos), recursive, out, progress=progress))
    source = open_network(checkpoint, network, arch, progress)
    upscaler = Upscaler(source, device=device, precision=precision, tile=tile)
    variant = (precision, tile, source.config if network or arch else None)
    options = build_output_options(format, quality, output_size, strip_metadata, time_range, variant, "png")
    method_key = hash_weights(source.checkpoint.weights)
    with ExitStack() as stack:
        plan = begin_writing(
            lambda: plan_outputs(index, out, options, upscaler.scale, lambda _: [method_key], overwrite, progress),
            None if dry_run else stack,
        )
        if dry_run:
            seconds = estimate_upscaling_seconds(plan.pending, plan, measure_seconds_per_pixel(upscaler))
            description = [f"Network: {source.checkpoint.path.name}", describe_cost(plan, seconds, str(selection))]
            return UpscaleResult.from_unexecuted_plan(plan, description)
        upscaler.expected_pixel_count = sum(count_input_pixels(task, plan) for task in plan.pending)
        print_progress(progress, f"Using {selection}.", *plan.format_video_notes())
        written = run_tasks_on_all_ranks(
            plan.pending, plan, lambda _: method_key, lambda *_: Pipeline(upscaler), upscaler.device, progress
        )
    return UpscaleResult.from_plan(plan, written)
