"""The LR-consistency check of an adapted model. It needs no ground truth."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sodasr_plugin.analysis.overfitting import can_upscale_reference, has_learned_content
from sodasr_plugin.analysis.policy import DIVERGENCE_RATIO, compute_consistency_ratio
from sodasr_plugin.analysis.response import NetworkResponse, measure_network_response, measure_noise_floor
from sodasr_plugin.analysis.target_domain import TargetDomainAnalysis, sample_evaluation_patches
from sodasr_plugin.data.training_images import TrainingImages
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.devices import disable_tf32
from sodasr_plugin.errors import DivergenceError
from sodasr_plugin.inference.wrapper import NetworkWrapper

BACKOFF_FACTORS = (1, 0.5, 0.25)


@dataclass(frozen=True)
class ConsistencyResult:
    accepted_fraction: float
    """The fraction of the planned interpolation weight that passed the check."""
    interpolation_weight: float
    before: NetworkResponse
    """The baseline model's response on the largest group."""
    after: NetworkResponse
    """The adapted model's."""


class _GroupBaseline(NamedTuple):
    lq: Tensor
    degradation: Degradation
    response: NetworkResponse
    noise_floor: float


def _is_trained_for_psnr(analysis: TargetDomainAnalysis) -> bool:
    """Return whether the policy chose to adapt a bicubic-trained source to the estimated degradation."""
    is_gan = analysis.groups[0].measurement.source_synthesizes_texture
    is_automatic = analysis.options.strength == "auto" and analysis.options.known is None
    return is_automatic and not (is_gan or analysis.pseudo_label_weight)


@torch.no_grad()
@disable_tf32()
def check_lr_consistency(
    baseline_model: NetworkWrapper,
    build_model: Callable[[float], NetworkWrapper],
    interpolation_weight: float,
    images: TrainingImages,
    analysis: TargetDomainAnalysis | None,
) -> ConsistencyResult:
    """Find the largest backoff of `interpolation_weight` whose model is LR-consistent with every group.

    The model must also still upscale the reference image.

    Raises:
        DivergenceError: If the error is `DIVERGENCE_RATIO` times its limit.
    """

    def measure_model(model: NetworkWrapper, lq: Tensor, degradation: Degradation) -> NetworkResponse:
        return measure_network_response(model, lq, model.predict_in_chunks(lq), degradation)

    baselines = []
    for index in range(len(images.groups)):
        lq = sample_evaluation_patches(baseline_model, images.get_group_sampler(index))
        group = analysis.groups[index] if analysis else None
        degradation = group.plan.degradation if group else Degradation()
        if group and group.measurement.candidates[0].hypothesis.degradation == degradation:
            response = group.measurement.source
        else:
            response = measure_model(baseline_model, lq, degradation)
        baselines.append(_GroupBaseline(lq, degradation, response, measure_noise_floor(lq, degradation)))
    before = baselines[0].response
    if not interpolation_weight:
        return ConsistencyResult(1, 0, before, before)
    for factor in BACKOFF_FACTORS:
        model = build_model(factor * interpolation_weight)
        responses = [measure_model(model, baseline.lq, baseline.degradation) for baseline in baselines]
        ratio = max(
            compute_consistency_ratio(baseline.response, response, baseline.noise_floor)
            for baseline, response in zip(baselines, responses, strict=True)
        )
        if ratio > DIVERGENCE_RATIO:
            raise DivergenceError(
                f"training diverged: the LR-consistency error is {responses[0].lr_consistency_error:.0f}, and the "
                f"source's is {before.lr_consistency_error:.1f}. No result was written or replaced; "
                "restart with a lower train.optim_g.lr"
            )
        is_checked_for_content = factor == 1 and analysis is not None and _is_trained_for_psnr(analysis)
        if is_checked_for_content and has_learned_content(baseline_model, model, baselines[0].degradation):
            break
        if ratio <= 1 and can_upscale_reference(baseline_model, model):
            return ConsistencyResult(factor, factor * interpolation_weight, before, responses[0])
    return ConsistencyResult(0, 0, before, before)
