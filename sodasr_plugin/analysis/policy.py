"""From measurements to an `AdaptationPlan`. The functions are pure; docs/method.md justifies the constants."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from sodasr_plugin.analysis.response import BANDS, Gains, NetworkResponse, compute_gain_distance
from sodasr_plugin.degradation.estimation import DegradationHypothesis
from sodasr_plugin.degradation.estimator_arch import DegradationType
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.image_ops import normalize_to_unit_range

MIN_NO_HARM_PROBABILITY = 0.65
MIN_WEAK_BLUR_PROBABILITY = 0.85
MAX_WEAK_BLUR = 0.5
"""In LQ pixels."""
GAIN_TOLERANCE = 0.04
"""Relative. Within this and the next three limits, the source has no domain gap."""
COLOR_SHIFT_TOLERANCE = 0.6
"""In 8-bit units."""
NOISE_TOLERANCE = 1.0
"""In 8-bit units."""
CLEAN_JPEG_QUALITY = 90
STRONG_JPEG_QUALITY = 75
CLEAN_VIDEO_QP = 10
SUPERVISED_SOURCE_RETENTION = 0.6
"""The fraction kept of a source that was trained on a real camera's pairs, when the degradation is fully uncertain."""
PSEUDO_LABEL_WEIGHT = 0.85
"""The weight of such a source's corrected pseudo-labels."""
MAX_DISTILLATION_INTERPOLATION_WEIGHT = 0.6
"""The limit for a network trained on its own back-projected pseudo-labels. More degrades texture for little PSNR."""
CAMERA_GAMMA = 1.6
"""A compromise: 2 gained more on one benchmark camera, and lost on another."""
DIVERGENCE_RATIO = 4.0
"""An LR-consistency ratio that only diverged training reaches."""
_UNIT_GAINS = (1.0,) * len(BANDS)


@dataclass(frozen=True)
class Candidate:
    hypothesis: DegradationHypothesis
    required_gain: Gains
    """The gains that would invert the hypothesis's degradation."""


@dataclass(frozen=True)
class Measurement:
    """Everything measured of one camera group and of the source model on it."""

    candidates: tuple[Candidate, ...]
    """By descending probability."""
    source: NetworkResponse
    source_on_reference: NetworkResponse
    """The source's response on the bicubic reference image."""
    source_synthesizes_texture: bool
    detailed_pixel_count: float
    is_graphics: bool = False
    """True for text, charts and drawings, whose flat fills must not learn photographic texture."""


class AdaptationStatus(Enum):
    ADAPT = "adapt"
    NO_DOMAIN_GAP = "no domain gap"
    INSUFFICIENT_DETAIL = "insufficient detail"
    AMBIGUOUS = "ambiguous"
    CONFLICTING_GROUPS = "conflicting groups"


@dataclass(frozen=True)
class AdaptationPlan:
    status: AdaptationStatus
    degradation: Degradation
    probability: float
    """Of the degradation's type."""
    uncertainty: float
    """In [0, 1]: how far the true degradation may deviate from `degradation`."""
    interpolation_weight: float
    """In [0, 1]: from the source to the trained network."""
    pseudo_label_weight: float
    """In [0, 1]: the `auto` weight of Eq. 8. The pair loss gets the remainder."""
    is_lq_usable_as_hr: bool
    """Whether the images resemble a real camera's ground truth. Otherwise a perceptual loss would learn artifacts."""
    is_scale_invariant: bool
    """Whether the content has similar statistics after downsampling, so that its patches can serve as pseudo-HR."""
    required_gain: Gains
    source_gain: Gains


def get_degradation_uncertainty(hypothesis: DegradationHypothesis) -> float:
    """0.05 + 1.5 * the expected response error; but 1 for in-camera processing, which is nonlinear.

    Strong JPEG compression, which the pairs do model, removes the fine detail in which that nonlinearity shows.
    """
    uncertainty = min(0.05 + 1.5 * hypothesis.error, 1)
    if hypothesis.type != DegradationType.PROCESSED:
        return uncertainty
    quality = hypothesis.degradation.min_jpeg_quality
    visibility = normalize_to_unit_range(quality, STRONG_JPEG_QUALITY, CLEAN_JPEG_QUALITY)
    return 1 - (1 - visibility) * (1 - uncertainty)


def compute_sample_size_factor(detailed_pixel_count: float) -> float:
    """Rises from 0 at 4,000 pixels to 1 at 23,000. A small or flat image is consistent with almost any degradation."""
    return normalize_to_unit_range(math.log2(detailed_pixel_count + 1), 12, 14.5)


def compute_no_harm_probability(candidate: Candidate, measurement: Measurement) -> float:
    """The probability that `candidate`'s gains are no further from the true required gains than the source's are."""
    return sum(
        alternative.hypothesis.probability
        for alternative in measurement.candidates
        if compute_gain_distance(candidate.required_gain, alternative.required_gain)
        <= compute_gain_distance(measurement.source.gain, alternative.required_gain) + GAIN_TOLERANCE
    )


def _is_unproven_weak_blur(candidate: Candidate, measurement: Measurement) -> bool:
    """Soft content and video codecs mimic weak blur, so it needs strong evidence unless the source has other faults."""
    hypothesis, without_gain = candidate.hypothesis, replace(candidate, required_gain=measurement.source.gain)
    return (
        hypothesis.type in (DegradationType.BLURRED, DegradationType.PROCESSED)
        and hypothesis.degradation.get_blur_axes()[0] < MAX_WEAK_BLUR
        and hypothesis.probability < MIN_WEAK_BLUR_PROBABILITY
        and not measurement.source_synthesizes_texture
        and _measure_domain_gap(measurement.source, without_gain) < 2
    )


def plan_adaptation(measurement: Measurement) -> AdaptationPlan:
    """Select the most probable degradation that is safe to adapt to.

    interpolation_weight = sample_size_factor * domain_gap * confidence_factor.
    """
    is_scale_invariant = True
    if _estimate_real_camera_training(measurement.source_on_reference) == 0:
        # For a bicubic-trained source, any other gain or color shift is caused by unusual content.
        content_effect = compute_gain_distance(measurement.source.gain, measurement.source_on_reference.gain)
        is_scale_invariant = content_effect < GAIN_TOLERANCE / 4
        measurement = replace(measurement, source=replace(measurement.source, gain=_UNIT_GAINS, color_shift=0))
    source, candidates = measurement.source, measurement.candidates
    safe_candidates = [c for c in candidates if compute_no_harm_probability(c, measurement) >= MIN_NO_HARM_PROBABILITY]
    if _is_unproven_weak_blur(candidates[0], measurement):  # The other hypotheses would explain it as blur too.
        safe_candidates = []
    selected = (safe_candidates or candidates)[0]
    hypothesis = selected.hypothesis
    sample_size_factor = compute_sample_size_factor(measurement.detailed_pixel_count)
    uncertainty = get_degradation_uncertainty(hypothesis)
    domain_gap = normalize_to_unit_range(_measure_domain_gap(source, selected), 1, 2)
    if sample_size_factor == 0:
        status = AdaptationStatus.INSUFFICIENT_DETAIL
    elif not safe_candidates or (domain_gap == 0 and selected is not candidates[0]):
        status = AdaptationStatus.AMBIGUOUS
    else:
        status = AdaptationStatus.ADAPT if domain_gap else AdaptationStatus.NO_DOMAIN_GAP
    supervision = 0 if measurement.source_synthesizes_texture else _estimate_real_camera_training(source)
    is_processed = hypothesis.type == DegradationType.PROCESSED
    retention = SUPERVISED_SOURCE_RETENTION * supervision * (1 if is_processed else uncertainty)
    confidence_factor = min(compute_no_harm_probability(selected, measurement), 1 - retention)
    if not is_scale_invariant:  # The apparent noise may be content too.
        confidence_factor = min(confidence_factor, hypothesis.probability)
    weight = sample_size_factor * domain_gap * confidence_factor
    return AdaptationPlan(
        status=status,
        degradation=hypothesis.degradation,
        probability=hypothesis.probability,
        uncertainty=uncertainty,
        interpolation_weight=weight if status is AdaptationStatus.ADAPT else 0.0,
        pseudo_label_weight=PSEUDO_LABEL_WEIGHT * supervision if is_processed else 0.0,
        is_lq_usable_as_hr=is_processed
        and not hypothesis.degradation.video_qp
        and hypothesis.degradation.min_jpeg_quality >= CLEAN_JPEG_QUALITY,
        is_scale_invariant=is_scale_invariant,
        required_gain=selected.required_gain,
        source_gain=source.gain,
    )


def select_gamma(plan: AdaptationPlan, measurement: Measurement) -> float:
    """Return `Degradation.gamma`. The images do not reveal it, so it is above 1 only for a real camera's photographs.

    A GAN gains nothing from it.
    """
    is_photograph = plan.is_lq_usable_as_hr and plan.is_scale_invariant and not measurement.is_graphics
    return CAMERA_GAMMA if is_photograph and not measurement.source_synthesizes_texture else 1


def _measure_domain_gap(source: NetworkResponse, candidate: Candidate) -> float:
    """Return the largest of the gain, color, noise and JPEG deviations, each divided by its tolerance."""
    return max(
        compute_gain_distance(source.gain, candidate.required_gain) / GAIN_TOLERANCE,
        source.color_shift / COLOR_SHIFT_TOLERANCE,
        source.noise / NOISE_TOLERANCE,
        (100 - candidate.hypothesis.degradation.min_jpeg_quality) / (100 - CLEAN_JPEG_QUALITY),
        (candidate.hypothesis.degradation.video_qp or 0) / CLEAN_VIDEO_QP,
    )


def _estimate_real_camera_training(source: NetworkResponse) -> float:
    """In [0, 1]: whether the source was trained on real pairs. Bicubic pairs yield unit gains and no color shift."""
    gain_deviation = compute_gain_distance(source.gain, _UNIT_GAINS) / GAIN_TOLERANCE
    return normalize_to_unit_range(max(gain_deviation, source.color_shift / COLOR_SHIFT_TOLERANCE), 1, 2)


def merge_adaptation_plans(plans: Sequence[AdaptationPlan]) -> tuple[AdaptationStatus, float]:
    """Return the status and interpolation weight of one network for several groups. It must harm none of them."""
    measured = [plan for plan in plans if plan.status is not AdaptationStatus.INSUFFICIENT_DETAIL] or plans
    adapting = [plan for plan in measured if plan.status is AdaptationStatus.ADAPT]
    if not adapting:
        return measured[0].status, 0.0
    mean_gain = tuple(sum(band) / len(measured) for band in zip(*(p.required_gain for p in measured), strict=True))
    # A network cannot reliably distinguish the groups, so their mean gain must be clearly closer than the source's.
    improves_all = all(
        compute_gain_distance(mean_gain, plan.required_gain)
        <= compute_gain_distance(plan.source_gain, plan.required_gain) / 2 + GAIN_TOLERANCE
        for plan in measured
    )
    if len(adapting) < len(measured) or not improves_all:
        return AdaptationStatus.CONFLICTING_GROUPS, 0.0
    return AdaptationStatus.ADAPT, min(plan.interpolation_weight for plan in adapting)


def compute_consistency_ratio(before: NetworkResponse, after: NetworkResponse, noise_floor: float) -> float:
    """The LR-consistency error over its limit, 1.2 * hypot(source_error, noise_floor) + 0.3, in 8-bit units."""
    ratio = after.lr_consistency_error / (1.2 * math.hypot(before.lr_consistency_error, noise_floor) + 0.3)
    return ratio if math.isfinite(ratio) else math.inf
