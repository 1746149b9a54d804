"""Blind degradation estimation, in a time that does not depend on the number of images."""

from dataclasses import dataclass, replace
from functools import cache
from statistics import median_low
from typing import Any

import torch
from einops import rearrange
from safetensors.torch import load_file
from torch import Tensor

from sodasr_plugin.degradation.estimator_arch import (
    NOISE_SETTINGS,
    PATCH_SIZE,
    SET_SIZE,
    DegradationEstimator,
    DegradationType,
    EstimatorOutput,
    decode_parameters,
)
from sodasr_plugin.degradation.jpeg import JpegSettings
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.degradation.noise import FlatRegionNoiseEstimator
from sodasr_plugin.dihedral import ALL_TRANSFORMS, apply_transform
from sodasr_plugin.files import ASSETS
from sodasr_plugin.image_ops import compute_luma, sort_by_gradient_energy

SAMPLE_SIZE = 2 * PATCH_SIZE
SET_COUNT = 16
_CODEC_BLUR_STD = 0.42
_SUBSET_COUNT, _FALSE_POSITIVE_FRACTION, _LOG_ODDS_SLOPE = 24, 0.15, 8
_TEMPERATURE, _ERROR_FACTOR = 1.0, 1.0
"""They calibrate the estimator, which was trained on single sets, for whole groups. See benchmarks/calibration.py."""


@dataclass(frozen=True)
class DegradationHypothesis:
    """One candidate degradation and its reliability."""

    type: DegradationType
    degradation: Degradation
    probability: float
    """Of `type`."""
    error: float
    """The expected `compute_response_error`, given `type`."""


def estimate_degradation(
    crops: Tensor, jpeg: tuple[JpegSettings, ...] = (), set_count: int = SET_COUNT
) -> list[DegradationHypothesis]:
    """Return one hypothesis per `DegradationType` for `crops` (N, C, H, W), by descending probability.

    H and W are multiples of `PATCH_SIZE`, and the crops of one image are consecutive. A lower `set_count` is
    faster, for a single image.
    """
    patches = split_into_patches(crops)
    gray, noise = compute_luma(patches), FlatRegionNoiseEstimator(patches)
    estimates = run_ensemble(gray, set_count)
    logits = torch.stack([estimate.logits.mean(0) for estimate in estimates]) / _TEMPERATURE
    logits[:, DegradationType.PROCESSED] += _estimate_processing_log_odds(gray) if set_count == SET_COUNT else 0
    probabilities, estimate = logits.softmax(1).mean(0), EstimatorOutput.concatenate_outputs(estimates)
    settings = estimate.settings.median(0).values
    if jpeg:  # The general networks miss most noise under JPEG. Where they see more, it includes demosaicing errors.
        jpeg_estimates = run_ensemble(gray, set_count, median_low(each.quality for each in jpeg))
        jpeg_settings = EstimatorOutput.concatenate_outputs(jpeg_estimates).settings.median(0).values
        settings[:, NOISE_SETTINGS] = settings.maximum(jpeg_settings)[:, NOISE_SETTINGS]
    hypotheses = []
    for kind in DegradationType:
        parameters = decode_parameters(settings[kind], torch.tensor(kind))
        values: dict[str, Any] = {name: float(value) for name, value in vars(parameters).items()}
        degradation = Degradation(**values, jpeg=jpeg)
        error = _ERROR_FACTOR * float(estimate.log_error[:, kind].mean().exp())
        hypotheses.append(
            DegradationHypothesis(kind, noise.refine_noise(degradation), float(probabilities[kind]), error)
        )
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.probability)


def add_video_compression(hypotheses: list[DegradationHypothesis], qp: int) -> list[DegradationHypothesis]:
    """Attribute to the codec the blur that it causes. The estimator, which knows only JPEG, cannot separate them."""
    corrected = []
    for hypothesis in hypotheses:
        degradation = hypothesis.degradation
        variance = degradation.get_blur_axes()[0] ** 2
        factor = max(1 - _CODEC_BLUR_STD**2 / variance, 0) if variance else 0
        blur = {name: factor * getattr(degradation, name) for name in ("blur_xx", "blur_yy", "blur_xy")}
        corrected.append(replace(hypothesis, degradation=replace(degradation, video_qp=qp, **blur)))
    return corrected


def _estimate_processing_log_odds(gray: Tensor) -> float:
    """Return additional log-odds for `PROCESSED`, from small subsets of the images.

    A defocused image from a processing camera looks merely blurred, while the reverse is rare. So a moderate fraction
    of subsets that look processed is strong evidence.
    """
    logits = torch.cat(
        [
            _run_estimator(part, 1, _load_estimators(is_for_jpeg=False)[-1]).logits
            for part in gray.tensor_split(min(_SUBSET_COUNT, len(gray)))
        ]
    )
    fraction = float(logits.softmax(1)[:, DegradationType.PROCESSED].mean())
    return _LOG_ODDS_SLOPE * max(fraction - _FALSE_POSITIVE_FRACTION, 0)


def split_into_patches(crops: Tensor) -> Tensor:
    return rearrange(crops, "n c (i h) (j w) -> (n i j) c h w", h=PATCH_SIZE, w=PATCH_SIZE)


@cache
def _load_estimators(is_for_jpeg: bool) -> tuple[DegradationEstimator, ...]:
    """Load an ensemble, the most trained network last. They disagree on unfamiliar content."""
    members = []
    for path in sorted(ASSETS.glob(f"{'jpeg' if is_for_jpeg else 'degradation'}_estimator_*.safetensors")):
        with torch.device("meta"):  # Consumes no random numbers.
            members.append(DegradationEstimator(is_for_jpeg))
        members[-1].load_state_dict({name: value.float() for name, value in load_file(path).items()}, assign=True)
    return tuple(member.to(memory_format=torch.channels_last) for member in members)  # type: ignore[call-overload]


def run_ensemble(gray: Tensor, set_count: int, jpeg_quality: int | None = None) -> list[EstimatorOutput]:
    """Return each general network's estimates or, given a `jpeg_quality`, those of each network for JPEGs."""
    networks = _load_estimators(is_for_jpeg=jpeg_quality is not None)
    return [_run_estimator(gray, set_count, network, seed, jpeg_quality) for seed, network in enumerate(networks)]


@torch.no_grad()
def _run_estimator(
    gray: Tensor, count: int, network: DegradationEstimator, seed: int = 0, jpeg_quality: int | None = None
) -> EstimatorOutput:
    """Run `network` on `count` sets of patches, cycling through the dihedral transforms.

    Most patches are detailed, except with a `jpeg_quality`: only the noise is used then, and flat patches show it.
    """
    detailed_count = 0 if jpeg_quality else SET_SIZE * 3 // 4
    generator = torch.Generator().manual_seed(seed)
    order = sort_by_gradient_energy(gray)
    detailed = torch.randint(len(order) // 2 + 1, (count, detailed_count), generator=generator)
    anywhere = torch.randint(len(order), (count, SET_SIZE - detailed_count), generator=generator)
    estimates = []
    for transform, chosen in zip(
        ALL_TRANSFORMS, order[torch.cat([detailed, anywhere], 1)].chunk(len(ALL_TRANSFORMS)), strict=False
    ):
        estimate = network(apply_transform(gray[chosen], transform), torch.full((len(chosen),), jpeg_quality or 100))
        # A quarter turn negates both directional terms, and a mirror the diagonal one.
        estimate.settings[..., 1:3] *= -1 if transform % 2 else 1
        estimate.settings[..., 2] *= -1 if transform >= 4 else 1
        estimates.append(estimate)
    return EstimatorOutput.concatenate_outputs(estimates)
