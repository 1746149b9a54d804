"""The report of `sodasr adapt`."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from sodasr_plugin.analysis.response import NetworkResponse, measure_network_response
from sodasr_plugin.analysis.target_domain import sample_evaluation_patches
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.image_ops import upsample_bicubic
from sodasr_plugin.inference.tiling import predict_with_input_channels
from sodasr_plugin.report import plots
from sodasr_plugin.report.crops import ReportImage, build_comparisons, crop_report_image, sample_evenly
from sodasr_plugin.report.page import encode_data_uri, strip_root, write_page
from sodasr_plugin.soda.model import SODAModel

_IMAGE_COUNT = 4


class ScoreRow(NamedTuple):
    name: str
    bicubic: str
    before: str
    after: str
    change: str
    status: str
    """Whether the change is `a gain` or `a loss`."""


class Summary(NamedTuple):
    """The sentences that describe a run."""

    done: str
    cameras: list[str]
    change: list[str]
    scores: list[ScoreRow]


def write_report(path: Path, summary: Summary, model: SODAModel) -> None:
    outcome, history, images = model.consistency, model.loss_history.get_rows(), model.resources.training_images
    assert outcome
    plans = [group.plan for group in model.analysis.groups] if model.analysis else []
    bicubic = _measure_bicubic_response(model, plans[0].degradation if plans else Degradation())
    write_page(
        path,
        "adapted.html.j2",
        summary=summary,
        source=model.baseline.checkpoint.path.name,
        comparisons=build_comparisons(
            model.get_baseline_model(),
            partial(predict_with_input_channels, model.build_adapted_model()) if outcome.interpolation_weight else None,
            _select_report_images(model),
        ),
        measured={"Bicubic": bicubic, "Source": outcome.before, "Result": outcome.after},
        camera_plots=[
            encode_data_uri(plots.plot_degradation(plan, None if index else outcome.after.gain), "svg+xml")
            for index, plan in enumerate(plans[:_IMAGE_COUNT])
        ],
        losses=encode_data_uri(plots.plot_losses(history), "svg+xml") if history else None,
        skipped=strip_root(images.cache.skipped, Path(model.opt["datasets"]["train"]["dataroot_lq"])),
    )


@torch.no_grad()
def _measure_bicubic_response(model: SODAModel, degradation: Degradation) -> NetworkResponse:
    crops, scale = (
        sample_evaluation_patches(model.get_baseline_model(), model.resources.training_images.get_group_sampler(0)),
        model.properties.scale,
    )
    return measure_network_response(
        lambda images: upsample_bicubic(images, scale), crops, upsample_bicubic(crops, scale), degradation
    )


def _select_report_images(model: SODAModel) -> list[ReportImage]:
    for dataset in model.resources.validation_sets if model.options.val else ():
        items = [dataset[index] for index in sample_evenly(range(len(dataset)), _IMAGE_COUNT)]
        return [ReportImage(Path(item["lq_path"]).name, item["lq"], item.get("gt")) for item in items]
    regions = {region.file.path: region for region in model.resources.training_images.cache.regions}
    return [
        crop_report_image(region.file, region.pixels) for region in sample_evenly(list(regions.values()), _IMAGE_COUNT)
    ]
