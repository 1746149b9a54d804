"""`sodasr enhance`: upscale a directory tree, with one adapted network per camera or video."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sodasr_plugin import ranks
from sodasr_plugin.commands import estimates
from sodasr_plugin.commands.arguments import select_requested_device, validate_flag
from sodasr_plugin.commands.assignment import Assignment, assign_networks
from sodasr_plugin.commands.enhance_pipelines import PipelineFactory
from sodasr_plugin.commands.enhance_report import write_enhance_report
from sodasr_plugin.commands.methods import MethodRequest, MethodSelector
from sodasr_plugin.commands.network_cache import CachedNetwork
from sodasr_plugin.commands.output_options import build_output_options, check_output_path, hash_text, is_file_output
from sodasr_plugin.commands.output_plan import OutputPlan, UpscaleTask, plan_outputs
from sodasr_plugin.commands.output_writer import begin_writing
from sodasr_plugin.commands.presets import Look
from sodasr_plugin.commands.training_run import prepare_vgg_weights
from sodasr_plugin.commands.upscale_files import Pipeline, run_tasks_on_all_ranks
from sodasr_plugin.commands.upscale_result import UpscaleResult
from sodasr_plugin.devices import Device, preserve_global_state
from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import PathLike, resolve_path, write_atomically
from sodasr_plugin.inference.sizing import OutputSize
from sodasr_plugin.inference.wrapper import Precision
from sodasr_plugin.media.formats import OutputName, format_file_count
from sodasr_plugin.media.image import DecodedImage
from sodasr_plugin.media.index import index_images
from sodasr_plugin.media.manifest import STATE_DIRECTORY
from sodasr_plugin.media.time_range import TimeRange
from sodasr_plugin.networks.cost import count_operations_per_pixel
from sodasr_plugin.networks.loader import NetworkConfig
from sodasr_plugin.progress import format_count, print_progress
from sodasr_plugin.report.page import is_generated_report
from sodasr_plugin.schema import Fraction

_UNFINISHED_MARKER = "unfinished"
"""A file in the state directory, present until the report covers every output."""


class GroupResult(NamedTuple):
    name: str
    photos: list[Path]
    weights: Path | None
    """The adapted network. None if the group uses the source, or if the output is one file."""
    summary: str


@dataclass(frozen=True)
class EnhanceResult(UpscaleResult):
    groups: list[GroupResult]
    """Empty if there was nothing to do."""
    report: Path

    def _list_summary_lines(self) -> list[str]:
        if self.plan_description:
            return super()._list_summary_lines()
        groups = [f"{group.name} ({format_file_count(group.photos)}): {group.summary}" for group in self.groups]
        return [*groups, *super()._list_summary_lines(), f"Report: {self.report}"]


@preserve_global_state()
def enhance(
    photos: PathLike,
    out: PathLike,
    *,
    model: PathLike | None = None,
    look: Look = "auto",
    strength: float | None = None,
    keep_noise: float = 0,
    fast: bool | None = None,
    student: PathLike | None = None,
    iters: int | None = None,
    seed: int = 0,
    vgg: PathLike | None = None,
    format: OutputName | None = None,
    quality: int | None = None,
    scale: float | None = None,
    width: int | None = None,
    height: int | None = None,
    start: float | str | None = None,
    duration: float | str | None = None,
    strip_metadata: bool = False,
    tile: int | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    network: NetworkConfig = None,
    arch: PathLike | None = None,
    dry_run: bool = False,
    preview: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> EnhanceResult:
    """Group the tree at `photos` by camera, adapt `model` to each group, and upscale it into the same tree at `out`.

    A repeated call does only what is new, changed or unfinished. The arguments are those of `adapt` and `upscale`,
    except that each file keeps its format. Raises `SodaError` on bad input.

    Args:
        keep_noise: The fraction of a photo's own noise that is added back to its output.
        fast: By default, groups that are large enough are distilled on a CPU, unless `model` is given.
        dry_run: Describe the work, and write nothing.
        preview: Adapt and write the report only. A later full run reuses the networks.
    """
    root, out, selection = resolve_path(photos), resolve_path(out), select_requested_device(device)
    look, precision = validate_flag(Look, look, "--look"), validate_flag(Precision, precision, "--precision")
    keep_noise, progress = validate_flag(Fraction, keep_noise, "--keep-noise"), progress and ranks.get_rank() == 0
    output_size, time_range = OutputSize(scale, width, height), TimeRange.from_flags(start, duration)
    check_output_path(out)
    index = ranks.compute_on_rank_zero(lambda: index_images(root, recursive=True, out=out, progress=progress))
    is_single_file = is_file_output(out)
    state_directory = (
        out.with_name(f".{hash_text(out.name)}{STATE_DIRECTORY}") if is_single_file else out / STATE_DIRECTORY
    )
    report = out.with_suffix(".report.html") if is_single_file else out / "report.html"
    if report.exists() and not is_generated_report(report):
        raise SodaError(f"{report} exists already and is not a sodasr report; rename it, or choose another path for -o")
    request = MethodRequest(root, look, strength, student, iters, seed, precision, network, arch, selection.device)
    selector = MethodSelector(request, model, fast, index.files, state_directory, progress)
    pipelines = PipelineFactory(selector, device, precision, tile, keep_noise)
    source = selector.list_all_methods()[0]
    network_scale, variant = pipelines.get_upscaler(source.networks[-1]).scale, (precision, tile, source.variant)
    options = build_output_options(format, quality, output_size, strip_metadata, time_range, variant)

    def get_output_key(method_key: str) -> str:
        return f"{method_key} {keep_noise}" if keep_noise else method_key

    def make_plan() -> OutputPlan:
        return plan_outputs(
            index,
            out,
            options,
            network_scale,
            lambda file: [get_output_key(method.key) for method in selector.list_methods(file)],
            overwrite,
            progress,
        )

    if not dry_run and ranks.compute_on_rank_zero(lambda: not state_directory.exists()):
        _prepare_vgg(selector, vgg, progress)  # Fail before the output directory is created.
    with ExitStack() as stack:
        plan = begin_writing(make_plan, None if dry_run else stack)
        unfinished = state_directory / _UNFINISHED_MARKER
        if not dry_run and ranks.compute_on_rank_zero(lambda: not (plan.pending or preview or unfinished.exists())):
            return EnhanceResult(**vars(UpscaleResult.from_plan(plan, [])), groups=[], report=report)
        pipelines.expected_pixel_count = sum(estimates.count_input_pixels(task, plan) for task in plan.pending)
        assignments = ranks.compute_on_rank_zero(lambda: assign_networks(plan, selector, state_directory, progress))
        description = _describe_plan(assignments, plan, pipelines, str(selection)) if progress or dry_run else []
        if dry_run:
            result = UpscaleResult.from_unexecuted_plan(plan, description)
            return EnhanceResult(**vars(result), groups=_list_groups(assignments, is_single_file), report=report)
        print_progress(progress, *description, *plan.format_video_notes())
        if any(assignment.needs_adaptation for assignment in assignments):
            _prepare_vgg(selector, vgg, progress)
        _adapt_groups(assignments, selector, root, state_directory, progress)
        if preview:
            result = UpscaleResult.from_unexecuted_plan(plan, [])
        else:
            result = UpscaleResult.from_plan(
                plan, _upscale_groups(assignments, plan, pipelines, get_output_key, progress)
            )
        if ranks.get_rank() == 0:
            write_enhance_report(report, root, result, assignments, pipelines)
            unfinished.unlink()
            if is_single_file and not preview:
                shutil.rmtree(state_directory)
    return EnhanceResult(**vars(result), groups=_list_groups(assignments, is_single_file), report=report)


def _prepare_vgg(selector: MethodSelector, vgg: PathLike | None, progress: bool) -> None:
    for method in selector.list_all_methods():
        prepare_vgg_weights(method.options, vgg, progress)


def _list_groups(assignments: list[Assignment], is_single_file: bool) -> list[GroupResult]:
    return [
        GroupResult(
            each.name,
            sorted(file.path for file in each.files),
            None if is_single_file else each.cache.weights_path,
            each.cache.record.summary or "",
        )
        for each in assignments
    ]


def _adapt_groups(
    assignments: list[Assignment], selector: MethodSelector, root: Path, state_directory: Path, progress: bool
) -> None:
    def save_records() -> None:
        write_atomically(state_directory / _UNFINISHED_MARKER, b"")
        selector.save_state(state_directory)
        for assignment in assignments:
            assignment.save_record()

    def adapt_own_groups() -> None:
        for assignment in ranks.select_own_items([each for each in assignments if each.needs_adaptation], lambda _: 1):
            method = selector.get_method(assignment.method_key)
            print_progress(progress, f"{assignment.name}:")
            with ranks.train_independently():
                assignment.cache.adapt_network(root, assignment.files, method.options, method.networks, progress)

    ranks.compute_on_rank_zero(save_records)
    ranks.gather_results(adapt_own_groups)
    for assignment in assignments:
        assignment.cache = CachedNetwork.read_directory(assignment.cache.directory)


def _upscale_groups(
    assignments: list[Assignment],
    plan: OutputPlan,
    pipelines: PipelineFactory,
    get_output_key: Callable[[str], str],
    progress: bool,
) -> list[UpscaleTask]:
    index_by_path = {file.path: index for index, each in enumerate(assignments) for file in each.files}

    def select_pipeline(task: UpscaleTask, image: DecodedImage) -> Pipeline:
        assignment = assignments[index_by_path[task.file.path]]
        if pipelines.is_mismatched(assignment, task.file, image):
            plan.add_note(
                "upscaled with the source network, because its degradation or content differs from its group's",
                task.file.path,
            )
            return pipelines.get_source_pipeline(assignment)
        return pipelines.get_adapted_pipeline(assignment) or pipelines.get_source_pipeline(assignment)

    return run_tasks_on_all_ranks(
        sorted(plan.pending, key=lambda task: index_by_path[task.file.path]),
        plan,
        lambda task: get_output_key(assignments[index_by_path[task.file.path]].method_key),
        select_pipeline,
        pipelines.selector.device,
        progress,
    )


def _describe_plan(
    assignments: list[Assignment], plan: OutputPlan, pipelines: PipelineFactory, device_name: str
) -> list[str]:
    measure_speed = cache(estimates.measure_seconds_per_pixel)
    paths, done_count = [task.file.path for task in (*plan.pending, *plan.done)], len(plan.done)
    done = f", of which {done_count:,} are done" if done_count else ""
    lines = [f"Found {format_file_count(paths)} in {format_count(len(assignments), 'group')}{done}:"]
    pending_by_path, seconds, distilled_count = {task.file.path: task for task in plan.pending}, 0.0, 0
    for assignment in assignments:
        method = pipelines.selector.get_method(assignment.method_key)
        student_speed, source_speed = (
            measure_speed(pipelines.get_upscaler(method.networks[index])) for index in (0, -1)
        )
        tasks = [pending_by_path[file.path] for file in assignment.files if file.path in pending_by_path]
        seconds += estimates.estimate_upscaling_seconds(tasks, plan, student_speed)
        if assignment.needs_adaptation:
            seconds += 5 + method.count_training_operations() * source_speed / count_operations_per_pixel(
                method.networks[-1]
            )
        distilled_count += method.is_distillation
        names = " distilled into ".join(each.checkpoint.path.name for each in reversed(method.networks))
        lines.append(f"  {assignment.name}: {format_file_count(file.path for file in assignment.files)}, with {names}")
    if pipelines.selector.is_automatic and distilled_count:
        notice = (
            f"Using --fast for {format_count(distilled_count, 'group')}: a distilled compact network does the upscaling"
        )
        lines.insert(0, f"{notice}. Pass --no-fast to use the large network.")
    return [*lines, estimates.describe_cost(plan, seconds / ranks.get_world_size(), device_name)]
