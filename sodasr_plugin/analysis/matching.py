"""Whether a network that was adapted to some photos suits others. It needs no ground truth."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sodasr_plugin.analysis.policy import (
    CLEAN_JPEG_QUALITY,
    GAIN_TOLERANCE,
    MAX_DISTILLATION_INTERPOLATION_WEIGHT,
    SUPERVISED_SOURCE_RETENTION,
    get_degradation_uncertainty,
)
from sodasr_plugin.analysis.response import BANDS, Gains, compute_gain_distance
from sodasr_plugin.analysis.target_domain import ESTIMATION_PATCH_COUNT, GroupAnalysis, estimate_sampled_degradation
from sodasr_plugin.data.image_cache import ImageCache, ImageRegion, RegionSampler
from sodasr_plugin.degradation.back_projection import compute_wiener_response, enforce_lr_consistency
from sodasr_plugin.degradation.detail_balance import (
    CAMERA_DETAIL_LIMIT,
    SHARP_PHOTO_DETAIL_LIMIT,
    DetailLimit,
    compute_excess_detail,
)
from sodasr_plugin.degradation.estimation import SAMPLE_SIZE, DegradationHypothesis
from sodasr_plugin.degradation.faint_areas import denoise_faint_areas
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.errors import NoUsableImagesError
from sodasr_plugin.media.index import ImageIndex
from sodasr_plugin.media.reader import ImageFile

_DIRECTIONS = (0, math.pi / 4, math.pi / 2, 3 * math.pi / 4)
_PHOTO_PATCH_COUNT, _PHOTO_SET_COUNT = 32, 2
_GROUP_MEGAPIXELS = 20
MAX_HARM_PROBABILITY = 0.9
_SIGNAL_BAND_COUNT = 4
"""Higher bands hold little of a photo's energy, and their estimates are unreliable."""
_MAX_MATCHING_GAIN_DISTANCE = 2.5 * GAIN_TOLERANCE
_NOISE_TOLERANCE = 2 / 255


@dataclass(frozen=True)
class AdaptationProfile:
    """What a network was adapted to."""

    degradation: Degradation
    uncertainty: float
    interpolation_weight: float = 1
    source_gain: Gains = (1.0,) * len(BANDS)
    consistency_strength: float = 1
    """The fraction of the LR-consistency stage's correction to apply."""
    balances_chroma: bool = False
    """Whether that stage also restores faint color detail, which it does for a GAN on a real camera's photos."""
    balances_luma: bool = False
    """Whether it also attenuates halos and hairlines there. A distilled student is too soft to need that."""
    is_graphics: bool = False
    """Whether a GAN was adapted to still images of text or drawings."""
    is_trained_on_sharp_photos: bool = False
    """After that training, the stage attenuates hairlines, and the source is better for text and drawings."""
    denoises_faint_areas: bool = False
    """Whether the stage ends with `denoise_faint_areas`, which it does on a real camera's photos for PSNR training."""

    @classmethod
    def from_analysis(
        cls, group: GroupAnalysis, interpolation_weight: float, is_distilled: bool = False, learns_texture: bool = False
    ) -> AdaptationProfile:
        """A GAN's gain is synthesized contrast, which does not invert any blur, so it counts as unit gain.

        The LR-consistency stage relies on the estimated degradation as much as the network does. A GAN's weight is
        also limited for its texture's sake, which does not apply to the stage.
        """
        degradation = group.plan.degradation
        profile = cls(degradation, group.plan.uncertainty, interpolation_weight)
        is_camera_photo = degradation.is_processed and not degradation.video_qp
        if not group.measurement.source_synthesizes_texture:
            return replace(
                profile,
                source_gain=group.plan.source_gain,
                consistency_strength=interpolation_weight,
                denoises_faint_areas=is_camera_photo and not learns_texture,
            )
        return replace(
            profile,
            consistency_strength=min(interpolation_weight / MAX_DISTILLATION_INTERPOLATION_WEIGHT, 1),
            balances_chroma=is_camera_photo and not degradation.jpeg,  # It would amplify JPEG's color noise.
            balances_luma=is_camera_photo and not is_distilled,
            is_graphics=group.measurement.is_graphics and not degradation.video_qp,
        )

    @classmethod
    def from_hypothesis(cls, hypothesis: DegradationHypothesis) -> AdaptationProfile:
        return cls(hypothesis.degradation, get_degradation_uncertainty(hypothesis))

    def select_detail_limit(self) -> DetailLimit | None:
        if self.balances_luma:
            return CAMERA_DETAIL_LIMIT
        is_clean = self.degradation.min_jpeg_quality >= CLEAN_JPEG_QUALITY
        return SHARP_PHOTO_DETAIL_LIMIT if self.is_trained_on_sharp_photos and is_clean else None

    def correct_sr(self, sr: Tensor, lq: Tensor, keep_noise: float = 0) -> Tensor:
        """Apply the LR-consistency stage to the network's SR of `lq`."""
        if limit := self.select_detail_limit():
            sr = sr.sub(compute_excess_detail(sr, sr.shape[-1] // lq.shape[-1], limit), alpha=self.consistency_strength)
        sr = enforce_lr_consistency(
            sr,
            lq,
            self.degradation,
            self.uncertainty,
            keep_noise,
            self.consistency_strength,
            self.balances_chroma,
            self.balances_luma,
            self.is_graphics,
        )
        if not self.denoises_faint_areas:
            return sr
        # It does not rely on the estimated degradation, so the limit on a supervised source's weight does not apply.
        strength = min(self.consistency_strength / (1 - SUPERVISED_SOURCE_RETENTION), 1)
        return denoise_faint_areas(sr, lq, strength * (1 - keep_noise))

    def compute_gains(self) -> list[Gains]:
        """Return the network's expected gains along each of `_DIRECTIONS`."""
        bands, source = torch.tensor(BANDS), torch.tensor(self.source_gain)
        responses = (
            compute_wiener_response(
                self.degradation, self.uncertainty, bands * math.sin(angle), bands * math.cos(angle)
            )
            for angle in _DIRECTIONS
        )
        return [tuple(source.lerp(response, self.interpolation_weight).tolist()) for response in responses]


def _compute_mean_distance(first: list[Gains], second: list[Gains]) -> float:
    return sum(map(compute_gain_distance, first, second, strict=True)) / len(_DIRECTIONS)


def estimate_group_hypotheses(files: list[ImageFile]) -> list[DegradationHypothesis]:
    """Return an empty list if none of `files` is usable."""
    try:
        sampler = ImageCache(ImageIndex(files[0].path.parent, files), _GROUP_MEGAPIXELS)
    except NoUsableImagesError:
        return []
    return estimate_sampled_degradation(sampler, sampler.sample_patches(ESTIMATION_PATCH_COUNT, SAMPLE_SIZE)[1])


def estimate_photo_hypotheses(region: ImageRegion) -> list[DegradationHypothesis]:
    sampler = RegionSampler([region])
    return estimate_sampled_degradation(
        sampler, sampler.sample_patches(_PHOTO_PATCH_COUNT, SAMPLE_SIZE)[1], _PHOTO_SET_COUNT
    )


def _compute_excess_distance(profile: AdaptationProfile, required_gains: list[Gains]) -> float:
    """Return how much further the adapted network's gains are from `required_gains` than the source's are."""
    adapted_gains = profile.compute_gains()
    if profile.uncertainty == 1 or profile.degradation.is_processed:  # A real camera's direction varies by photo.
        source_distance = _compute_mean_distance([profile.source_gain] * len(_DIRECTIONS), required_gains)
        return _compute_mean_distance(adapted_gains, required_gains) - source_distance
    count = _SIGNAL_BAND_COUNT
    return max(
        compute_gain_distance(adapted[:count] + required[count:], required)
        - compute_gain_distance(profile.source_gain[:count] + required[count:], required)
        for adapted, required in zip(adapted_gains, required_gains, strict=True)
    )


def compute_harm_probability(profile: AdaptationProfile, hypotheses: list[DegradationHypothesis]) -> float:
    """Return the probability that the adapted network is further than its source from what a photo requires."""
    amplifies = any(
        sum(gains[:_SIGNAL_BAND_COUNT]) > sum(profile.source_gain[:_SIGNAL_BAND_COUNT])
        for gains in profile.compute_gains()
    )
    trained_noise, probability = profile.degradation.noise_std, 0.0
    for hypothesis in hypotheses:
        required_gains, noise = (
            AdaptationProfile.from_hypothesis(hypothesis).compute_gains(),
            hypothesis.degradation.noise_std,
        )
        has_wrong_gain = _compute_excess_distance(profile, required_gains) > GAIN_TOLERANCE
        removes_detail = trained_noise > 2 * noise + _NOISE_TOLERANCE
        is_oversharpened = all(sum(gains[:_SIGNAL_BAND_COUNT]) < 0.9 * _SIGNAL_BAND_COUNT for gains in required_gains)
        amplifies_artifacts = amplifies and (is_oversharpened or noise > 2 * trained_noise + _NOISE_TOLERANCE)
        probability += hypothesis.probability * (has_wrong_gain or removes_detail or amplifies_artifacts)
    return probability


def is_matching_group(
    profile: AdaptationProfile, hypotheses: list[DegradationHypothesis], is_same_camera: bool
) -> bool:
    """Return whether a group may reuse the network of `profile`. With equal EXIF it may, unless its pixels disagree."""
    trained_gains = AdaptationProfile(profile.degradation, profile.uncertainty).compute_gains()
    tolerance_factor, match_probability = 1.3 if is_same_camera else 1, 0.0
    for hypothesis in hypotheses:
        distance = _compute_mean_distance(trained_gains, AdaptationProfile.from_hypothesis(hypothesis).compute_gains())
        low, high = sorted((profile.degradation.noise_std, hypothesis.degradation.noise_std))
        has_similar_noise = high - low < tolerance_factor * (0.25 * low + _NOISE_TOLERANCE / 2)
        is_close = distance < tolerance_factor * _MAX_MATCHING_GAIN_DISTANCE and has_similar_noise
        match_probability += hypothesis.probability * is_close
    if not hypotheses:
        return is_same_camera
    is_safe = compute_harm_probability(profile, hypotheses) < (0.7 if is_same_camera else 0.3)
    return is_safe and match_probability > (0.1 if is_same_camera else 0.6)
