"""The analysis before training: each camera group's degradation, the source's response to it, and the plan."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from sodasr_plugin.analysis import policy
from sodasr_plugin.analysis.content import detect_graphics
from sodasr_plugin.analysis.options import DegradationOptions
from sodasr_plugin.analysis.policy import AdaptationPlan, AdaptationStatus, Candidate, Measurement
from sodasr_plugin.analysis.response import (
    NetworkResponse,
    estimate_band_gains,
    measure_detailed_fraction,
    measure_network_response,
)
from sodasr_plugin.data.image_cache import RegionSampler
from sodasr_plugin.data.training_images import TrainingImages
from sodasr_plugin.degradation.back_projection import (
    apply_wiener_filter,
    back_project_pseudo_labels,
    extract_lost_chroma,
    remove_blooming,
)
from sodasr_plugin.degradation.estimation import (
    SAMPLE_SIZE,
    SET_COUNT,
    DegradationHypothesis,
    add_video_compression,
    estimate_degradation,
)
from sodasr_plugin.degradation.estimator_arch import DegradationType
from sodasr_plugin.degradation.jpeg import JpegSettings, detect_jpeg_settings
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.degradation.synthesis import synthesize_lq
from sodasr_plugin.devices import disable_tf32
from sodasr_plugin.image_ops import compute_luma, sort_by_gradient_energy
from sodasr_plugin.inference.wrapper import NetworkWrapper
from sodasr_plugin.media.image import crop_center, to_tensor
from sodasr_plugin.media.reader import wrap_decode_errors
from sodasr_plugin.networks.properties import get_reference_pair, is_texture_network

ESTIMATION_PATCH_COUNT = 400
_JPEG_SAMPLE_COUNT = 12
_JPEG_SAMPLE_SIZE = 200
_EVALUATION_PATCH_SIZE = 48
_MIN_EVALUATION_PATCHES = 6
_MAX_EVALUATION_PATCHES = 24
_EVALUATION_BUDGET = 1e8
"""Parameters times patches."""


@dataclass(frozen=True)
class GroupAnalysis:
    name: str
    image_count: int
    measurement: Measurement
    plan: AdaptationPlan


@dataclass(frozen=True)
class TargetDomainAnalysis:
    groups: tuple[GroupAnalysis, ...]
    status: AdaptationStatus
    interpolation_weight: float
    images_hash: str
    """`TrainingImages.content_hash` of the analyzed images."""
    options: DegradationOptions

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> TargetDomainAnalysis:
        return TypeAdapter(cls).validate_python(stored)

    def to_dict(self) -> dict[str, Any]:
        return TypeAdapter(TargetDomainAnalysis).dump_python(self, mode="json")

    @property
    def pseudo_label_weight(self) -> float:
        return max(group.plan.pseudo_label_weight for group in self.groups)

    @property
    def is_lq_usable_as_hr(self) -> bool:
        return all(group.plan.is_lq_usable_as_hr for group in self.groups)

    @property
    def has_graphics(self) -> bool:
        return any(group.measurement.is_graphics for group in self.groups)

    @property
    def is_scale_invariant(self) -> bool:
        return all(group.plan.is_scale_invariant for group in self.groups)

    @property
    def is_directional(self) -> bool:
        return any(group.plan.degradation.is_directional() for group in self.groups)

    def synthesize_lq(self, hr: Tensor, scale: int) -> Tensor:
        """Degrade each patch of `hr` with the degradation of a random group."""
        group_indices = torch.randint(len(self.groups), (len(hr),))
        return self._apply_by_group(partial(synthesize_lq, scale=scale), group_indices, hr)

    def apply_wiener_filter(self, lq: Tensor, group_indices: Tensor) -> Tensor:
        return self._apply_by_group(apply_wiener_filter, group_indices, lq)

    def extract_lost_chroma(self, downsampled_sr: Tensor, group_indices: Tensor) -> Tensor:
        return self._apply_by_group(
            lambda images, degradation, **_: extract_lost_chroma(images, degradation), group_indices, downsampled_sr
        )

    def remove_blooming(self, lq: Tensor, sr: Tensor, group_indices: Tensor) -> Tensor:
        return self._apply_by_group(
            lambda lq, sr, degradation, **_: remove_blooming(lq, sr, degradation), group_indices, lq, sr
        )

    def back_project_pseudo_labels(self, pseudo_labels: Tensor, lq: Tensor, group_indices: Tensor) -> Tensor:
        return self._apply_by_group(back_project_pseudo_labels, group_indices, pseudo_labels, lq)

    def _apply_by_group(self, function: Callable[..., Tensor], group_indices: Tensor, *batches: Tensor) -> Tensor:
        def apply_function(group_index: int, *images: Tensor) -> Tensor:
            plan = self.groups[group_index].plan
            return function(*images, degradation=plan.degradation, uncertainty=plan.uncertainty)

        if len(self.groups) == 1:
            return apply_function(0, *batches)
        samples = zip(group_indices.tolist(), *(batch.split(1) for batch in batches), strict=True)
        return torch.cat([apply_function(*sample) for sample in samples])


@torch.no_grad()
@disable_tf32()
def analyze_target_domain(
    source_model: NetworkWrapper, images: TrainingImages, options: DegradationOptions
) -> TargetDomainAnalysis:
    """Measure and plan each group of `images`, then merge the plans into one for a single network."""
    synthesizes_texture = is_texture_network(source_model, source_model.properties)
    reference_lq = get_reference_pair(source_model.properties)[0].to(source_model.device)
    on_reference = measure_network_response(source_model, reference_lq, source_model(reference_lq), Degradation())
    known = options.build_known_degradation()
    groups = []
    for index, group in enumerate(images.groups):
        sampler = images.get_group_sampler(index)
        measurement = _measure_group(source_model, on_reference, synthesizes_texture, sampler, known)
        plan = policy.plan_adaptation(measurement)
        if not known:
            plan = replace(plan, degradation=replace(plan.degradation, gamma=policy.select_gamma(plan, measurement)))
        if options.doubt != "auto":
            plan = replace(plan, uncertainty=options.doubt)
        groups.append(GroupAnalysis(group.name, len(group.files), measurement, plan))
    status, interpolation_weight = policy.merge_adaptation_plans([group.plan for group in groups])
    if options.strength != "auto":
        status, interpolation_weight = AdaptationStatus.ADAPT, options.strength
    return TargetDomainAnalysis(tuple(groups), status, interpolation_weight, images.content_hash, options)


def sample_evaluation_patches(model: NetworkWrapper, sampler: RegionSampler) -> Tensor:
    """Return fixed LQ patches, from the most detailed to nearly flat. A larger `model` gets fewer."""
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    count = min(max(round(_EVALUATION_BUDGET / parameter_count), _MIN_EVALUATION_PATCHES), _MAX_EVALUATION_PATCHES)
    _, patches = sampler.sample_patches(4 * _MAX_EVALUATION_PATCHES, _EVALUATION_PATCH_SIZE)
    patches = patches[sort_by_gradient_energy(patches)[torch.linspace(0, 3 * _MAX_EVALUATION_PATCHES, count).long()]]
    return (compute_luma(patches) if model.properties.channels == 1 else patches).to(model.device)


def _measure_group(
    source_model: NetworkWrapper,
    on_reference: NetworkResponse,
    synthesizes_texture: bool,
    sampler: RegionSampler,
    known: Degradation | None,
) -> Measurement:
    _, patches = sampler.sample_patches(ESTIMATION_PATCH_COUNT, SAMPLE_SIZE)
    patches = compute_luma(patches) if source_model.properties.channels == 1 else patches
    if known:
        known_type = DegradationType.PROCESSED if known.is_processed else DegradationType.BLURRED
        hypotheses = [DegradationHypothesis(known_type, known, probability=1, error=0)]
    else:
        hypotheses = estimate_sampled_degradation(sampler, patches)
    lq = sample_evaluation_patches(source_model, sampler)
    candidates = []
    for hypothesis in hypotheses:
        deconvolved = apply_wiener_filter(lq, hypothesis.degradation, policy.get_degradation_uncertainty(hypothesis))
        candidates.append(Candidate(hypothesis, estimate_band_gains(lq, deconvolved)))
    sr = source_model.predict_in_chunks(lq)
    response = measure_network_response(source_model, lq, sr, hypotheses[0].degradation)
    detailed_pixel_count = 2**30 if known else sampler.pixel_count * measure_detailed_fraction(patches)
    return Measurement(
        tuple(candidates), response, on_reference, synthesizes_texture, detailed_pixel_count, detect_graphics(sr)
    )


def estimate_sampled_degradation(
    sampler: RegionSampler, patches: Tensor, set_count: int = SET_COUNT
) -> list[DegradationHypothesis]:
    """Return the hypotheses for `patches` of `sampler`, with the compression of its JPEG files or its video."""
    file = sampler.regions[0].file
    if not file.video:
        return estimate_degradation(patches, detect_compression(sampler), set_count)
    from sodasr_plugin.media.video_reader import measure_keyframe_qp

    with wrap_decode_errors(file.path):
        qp = measure_keyframe_qp(file.path, file.video)
    return add_video_compression(estimate_degradation(patches, (), set_count), qp)


def detect_compression(sampler: RegionSampler) -> tuple[JpegSettings, ...]:
    """Return the JPEG settings of a sample of the images; none unless at least half are compressed."""
    regions = (sampler.get_region_at((index + 0.5) / _JPEG_SAMPLE_COUNT) for index in range(_JPEG_SAMPLE_COUNT))
    settings = [
        detect_jpeg_settings(to_tensor(crop_center(region.pixels, _JPEG_SAMPLE_SIZE)), region.file.read_jpeg_settings())
        for region in {region.file.path: region for region in regions}.values()
    ]
    detected = sorted(filter(None, settings))
    return tuple(detected) if 2 * len(detected) >= len(settings) else ()
