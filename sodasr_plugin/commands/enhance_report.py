"""The report of `sodasr enhance`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torch import Tensor

from sodasr_plugin.commands.assignment import Assignment
from sodasr_plugin.commands.enhance_pipelines import PipelineFactory
from sodasr_plugin.commands.upscale_files import Pipeline
from sodasr_plugin.commands.upscale_result import UpscaleResult
from sodasr_plugin.errors import SodaError
from sodasr_plugin.inference.tiling import predict_with_input_channels
from sodasr_plugin.media.formats import format_file_count
from sodasr_plugin.progress import format_count
from sodasr_plugin.report.crops import build_comparisons, crop_report_image, sample_evenly
from sodasr_plugin.report.page import strip_root, write_page

_IMAGES_PER_GROUP = 2


def write_enhance_report(
    path: Path, root: Path, result: UpscaleResult, assignments: list[Assignment], pipelines: PipelineFactory
) -> None:
    sources = {pipelines.selector.get_method(each.method_key).networks[-1].checkpoint.path.name for each in assignments}
    counts = f"{format_file_count(result.outputs | result.planned)} in {format_count(len(assignments), 'group')}."
    write_page(
        path,
        "enhanced.html.j2",
        directory_name=root.name,
        source=" and ".join(sorted(sources)),
        status=f"A preview of {counts} Run the command again without --preview to write them."
        if result.planned
        else counts,
        groups=[_build_section(path, result, assignment, pipelines) for assignment in assignments],
        notes=strip_root(strip_root(result.notes, root), result.out),
        skipped=strip_root(strip_root(result.skipped, root), result.out),
    )


def _build_section(
    report: Path, result: UpscaleResult, assignment: Assignment, pipelines: PipelineFactory
) -> dict[str, Any]:
    def make_link(path: Path) -> str:
        return "./" + quote(os.fsencode(Path(os.path.relpath(path, report.parent)).as_posix()))

    def predict_result(lq: Tensor) -> Tensor:
        upscaler, postprocess = adapted or Pipeline(source.upscaler)
        sr = predict_with_input_channels(upscaler.get_wrapper(), lq)
        return postprocess(sr, lq) if postprocess else sr

    source, adapted, images = pipelines.get_source_pipeline(assignment), pipelines.get_adapted_pipeline(assignment), []
    for file in sample_evenly(sorted(assignment.files, key=lambda file: file.partial_hash), _IMAGES_PER_GROUP):
        with suppress(SodaError):  # It is listed among the skipped files.
            frames = file.decode_sample_frames(3)
            if not pipelines.is_mismatched(assignment, file, frames[0]):
                images.append(crop_report_image(file, frames[len(frames) // 2].pixels))
    weights = assignment.cache.weights_path
    links = {
        file.relative.as_posix(): make_link(result.outputs[file.path])
        for file in sorted(assignment.files, key=lambda file: file.path)
        if file.path in result.outputs
    }
    return {
        "title": f"{assignment.name}: {format_file_count(file.path for file in assignment.files)}",
        "summary": assignment.cache.record.summary,
        "comparisons": build_comparisons(source.upscaler.get_wrapper(), predict_result if adapted else None, images),
        "output_links": links,
        "weights_link": make_link(weights) if weights and weights.is_relative_to(report.parent) else None,
    }
