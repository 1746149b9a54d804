"""Invariants of the adaptation policy, on synthetic measurements."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sodasr_plugin.analysis.matching import AdaptationProfile
from sodasr_plugin.analysis.policy import (
    GAIN_TOLERANCE,
    MIN_NO_HARM_PROBABILITY,
    AdaptationStatus,
    Candidate,
    Measurement,
    compute_consistency_ratio,
    get_degradation_uncertainty,
    merge_adaptation_plans,
    plan_adaptation,
    select_gamma,
)
from sodasr_plugin.analysis.response import NetworkResponse, compute_gain_distance
from sodasr_plugin.analysis.target_domain import GroupAnalysis
from sodasr_plugin.degradation.estimation import DegradationHypothesis
from sodasr_plugin.degradation.estimator_arch import DegradationType
from sodasr_plugin.degradation.jpeg import JpegSettings
from sodasr_plugin.degradation.model import Degradation

FLAT = (1.0,) * 6
NEEDS = {
    DegradationType.BICUBIC: FLAT,
    DegradationType.BLURRED: (1.0, 1.05, 1.2, 1.5, 1.9, 2.4),
    DegradationType.SHARPENED: (0.97, 0.85, 0.7, 0.6, 0.5, 0.5),
    DegradationType.PROCESSED: (0.97, 0.9, 0.88, 1.0, 1.2, 1.3),
}
CLEAN = NetworkResponse(FLAT, color_shift=0.1, lr_consistency_error=0.2, noise=0.1, texture=1)


def make_measurement(probabilities, source=CLEAN, pixels=1e6, textured=False, on_probe=None):
    total = sum(probabilities.values())
    candidates = [
        Candidate(DegradationHypothesis(k, Degradation(blur_xx=k), c / total, 0.03), NEEDS[k])
        for k, c in probabilities.items()
    ]
    return Measurement(
        tuple(sorted(candidates, key=lambda c: -c.hypothesis.probability)), source, on_probe or source, textured, pixels
    )


chances = st.fixed_dictionaries({kind: st.floats(1e-3, 1).map(lambda x: x**3) for kind in DegradationType})
sources = st.builds(NetworkResponse, st.sampled_from(list(NEEDS.values())), *[st.floats(0, 3)] * 4)


@settings(max_examples=300)
@given(chances, sources, st.floats(0, 1e6))
def test_interpolation_weight_is_bounded_by_no_harm_probability(probabilities, source, pixels):
    measured = make_measurement(probabilities, source, pixels)
    plan = plan_adaptation(measured)
    harm = sum(
        alternative.hypothesis.probability
        for alternative in measured.candidates
        if compute_gain_distance(plan.required_gain, alternative.required_gain)
        > compute_gain_distance(source.gain, alternative.required_gain) + GAIN_TOLERANCE
    )
    assert 0 <= plan.interpolation_weight <= 1 - harm + 1e-9
    assert (plan.interpolation_weight > 0) == (plan.status is AdaptationStatus.ADAPT)
    assert plan.interpolation_weight == 0 or harm <= 1 - MIN_NO_HARM_PROBABILITY + 1e-9


@given(chances, sources, st.floats(0, 1e5), st.floats(0, 1e5))
def test_interpolation_weight_is_monotonic_in_sample_size(probabilities, source, a, b):
    less, more = (
        plan_adaptation(make_measurement(probabilities, source, pixels)).interpolation_weight
        for pixels in sorted((a, b))
    )
    assert less <= more


@pytest.mark.parametrize("kind", DegradationType)
def test_any_single_domain_gap_triggers_adaptation(kind):
    fitting = replace(CLEAN, gain=NEEDS[kind])
    assert plan_adaptation(make_measurement({kind: 1}, fitting)).status is AdaptationStatus.NO_DOMAIN_GAP
    for error_message in ({"gain": NEEDS[DegradationType((kind + 1) % 4)]}, {"color_shift": 2}, {"noise": 3}):
        assert (
            plan_adaptation(make_measurement({kind: 1}, replace(fitting, **error_message))).interpolation_weight >= 0.39
        )


def test_ambiguous_estimate_keeps_gain_but_removes_noise():
    unsure = {DegradationType.SHARPENED: 0.55, DegradationType.BICUBIC: 0.45}
    assert plan_adaptation(make_measurement(unsure)).status is AdaptationStatus.AMBIGUOUS
    plan = plan_adaptation(make_measurement(unsure, replace(CLEAN, noise=5)))
    assert (plan.required_gain, plan.interpolation_weight) == (FLAT, pytest.approx(1))


def test_supervised_source_is_partly_retained():
    learned = replace(CLEAN, gain=(1, 0.85, 0.85, 0.9, 0.9, 0.9), color_shift=2)
    fresh, trained, gan = (
        plan_adaptation(
            make_measurement({DegradationType.PROCESSED: 1}, source, textured=textured)
        ).interpolation_weight
        for source, textured in ((CLEAN, False), (learned, False), (learned, True))
    )
    assert fresh == gan == 1 and 0.3 < trained < 0.6


def test_content_effect_on_bicubic_source_is_not_a_domain_gap():
    on_print = replace(CLEAN, gain=(1.03, 1, 0.95, 0.9, 0.85, 0.8), color_shift=2)
    assert (
        plan_adaptation(make_measurement({DegradationType.BICUBIC: 1}, on_print, on_probe=CLEAN)).status
        is AdaptationStatus.NO_DOMAIN_GAP
    )
    noisy = plan_adaptation(make_measurement({DegradationType.BICUBIC: 1}, replace(on_print, noise=5), on_probe=CLEAN))
    assert (
        noisy.interpolation_weight == 1
        and not noisy.is_scale_invariant
        and plan_adaptation(make_measurement({DegradationType.BLURRED: 1})).is_scale_invariant
    )


def test_merged_plan_harms_no_group():
    soft, sharp, fits = (
        plan_adaptation(make_measurement({kind: 1}))
        for kind in (DegradationType.BLURRED, DegradationType.SHARPENED, DegradationType.BICUBIC)
    )
    noisy, tiny = (
        plan_adaptation(make_measurement({DegradationType.BICUBIC: 1}, replace(CLEAN, noise=5))),
        plan_adaptation(make_measurement({DegradationType.BLURRED: 1}, pixels=9)),
    )
    assert (
        merge_adaptation_plans([soft, sharp])
        == merge_adaptation_plans([soft, fits])
        == (AdaptationStatus.CONFLICTING_GROUPS, 0)
    )
    assert (
        merge_adaptation_plans([soft, soft])
        == merge_adaptation_plans([noisy, noisy, tiny])
        == (AdaptationStatus.ADAPT, 1)
    )


def test_consistency_ratio_allows_source_error_and_noise():
    def compute_ratio(after, scatter):
        return compute_consistency_ratio(CLEAN, replace(CLEAN, lr_consistency_error=after), scatter)

    assert compute_ratio(0.2, 0) < 1 < compute_ratio(2, 0) and compute_ratio(2, 2) < 1
    assert compute_ratio(float("nan"), 2) == float("inf")


@pytest.mark.parametrize(
    ("blur", "probability", "is_adapted"), [(0.4, 0.75, False), (0.4, 0.95, True), (0.8, 0.75, True)]
)
def test_weak_blur_needs_stronger_evidence(blur, probability, is_adapted):
    measured = make_measurement({DegradationType.BLURRED: probability, DegradationType.PROCESSED: 1 - probability})
    degradation = Degradation.create_gaussian(blur=blur)
    candidates = tuple(
        replace(c, hypothesis=replace(c.hypothesis, degradation=degradation)) for c in measured.candidates
    )
    assert bool(plan_adaptation(replace(measured, candidates=candidates)).interpolation_weight) == is_adapted


def test_a_jpegs_faint_color_is_not_amplified():
    measurement = make_measurement({DegradationType.PROCESSED: 1}, textured=True)
    degradation = Degradation(smoothing=2, jpeg=(JpegSettings.from_quality(92),))
    group = GroupAnalysis("photos", 1, measurement, replace(plan_adaptation(measurement), degradation=degradation))
    profile = AdaptationProfile.from_analysis(group, 1)
    assert profile.balances_luma and not profile.balances_chroma


def test_strong_jpeg_lowers_the_uncertainty_of_in_camera_processing():
    def get_uncertainty(quality):
        degradation = Degradation(smoothing=2, jpeg=(JpegSettings.from_quality(quality),))
        return get_degradation_uncertainty(DegradationHypothesis(DegradationType.PROCESSED, degradation, 1, 0.1))

    assert get_uncertainty(60) == pytest.approx(0.2) and get_uncertainty(60) < get_uncertainty(85) < 1
    assert get_uncertainty(95) == 1


@pytest.mark.parametrize(("is_gan", "weight", "expected"), [(False, 0.4, 0.4), (True, 0.6, 1), (True, 0.3, 0.5)])
def test_consistency_stage_follows_the_interpolation_weight(is_gan, weight, expected):
    measurement = make_measurement({DegradationType.BLURRED: 1}, textured=is_gan)
    group = GroupAnalysis("photos", 1, measurement, plan_adaptation(measurement))
    assert AdaptationProfile.from_analysis(group, weight).consistency_strength == pytest.approx(expected)


@pytest.mark.parametrize(
    ("is_gan", "smoothing", "is_distilled", "expected"),
    [
        (True, 2, False, (True, True)),
        (True, 2, True, (True, False)),
        (True, 0, False, (False, False)),
        (False, 2, False, (False, False)),
    ],
)
def test_spectrum_is_corrected_only_for_a_gan_on_a_real_camera(is_gan, smoothing, is_distilled, expected):
    measurement = make_measurement({DegradationType.PROCESSED: 1}, textured=is_gan)
    plan = replace(plan_adaptation(measurement), degradation=Degradation(smoothing=smoothing))
    profile = AdaptationProfile.from_analysis(GroupAnalysis("photos", 1, measurement, plan), 1, is_distilled)
    assert (profile.balances_chroma, profile.balances_luma) == expected


@pytest.mark.parametrize(
    ("is_gan", "learns_texture", "degradation", "expected"),
    [
        (False, False, Degradation(smoothing=2), True),
        (False, True, Degradation(smoothing=2), False),
        (True, True, Degradation(smoothing=2), False),
        (False, False, Degradation(smoothing=2, video_qp=25), False),
        (False, False, Degradation(), False),
    ],
)
def test_faint_areas_are_denoised_only_after_psnr_training_on_a_real_camera(
    is_gan, learns_texture, degradation, expected
):
    measurement = make_measurement({DegradationType.PROCESSED: 1}, textured=is_gan)
    group = GroupAnalysis("photos", 1, measurement, replace(plan_adaptation(measurement), degradation=degradation))
    assert AdaptationProfile.from_analysis(group, 1, learns_texture=learns_texture).denoises_faint_areas == expected


def test_gamma_exceeds_one_only_for_a_psnr_trained_source_on_a_real_cameras_photographs():
    def get_gamma(kind=DegradationType.PROCESSED, textured=False, is_graphics=False, **plan_changes):
        measurement = replace(make_measurement({kind: 1}, textured=textured), is_graphics=is_graphics)
        return select_gamma(replace(plan_adaptation(measurement), **plan_changes), measurement)

    assert get_gamma() > 1
    assert get_gamma(DegradationType.BLURRED) == get_gamma(textured=True) == 1
    assert get_gamma(is_graphics=True) == get_gamma(is_scale_invariant=False) == 1
