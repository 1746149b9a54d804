"""Clustering images without EXIF by their degradation.

One image is weak evidence, because its content may be blurry or noisy. A degradation class becomes a cluster only if
enough images match it confidently; the others join the cluster that they match best.
"""

from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sodasr_plugin.degradation.estimation import run_ensemble
from sodasr_plugin.degradation.estimator_arch import DegradationType, EstimatorOutput, decode_parameters
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.degradation.noise import FlatRegionNoiseEstimator
from sodasr_plugin.image_ops import compute_luma

_MIN_CLUSTER_SIZE, _MIN_CLUSTER_FRACTION, _CONFIDENT_PROBABILITY = 3, 0.12, 0.9
_NOISE_LIMITS = (3.5, 11)
_CONFIDENT_NOISE_RANGES = ((0, 2.5), (5.5, 9), (14, 255))
"""For each bin of `_NOISE_LIMITS`, the estimates that are clearly inside it, in 8-bit units."""
_LOW_NOISE_CLASSES = {
    DegradationType.BICUBIC: "clean",
    DegradationType.BLURRED: "soft",
    DegradationType.SHARPENED: "sharpened",
    DegradationType.PROCESSED: "processed",
}
_NOISE_BIN = dict.fromkeys(_LOW_NOISE_CLASSES.values(), 0) | {"noisy": 1, "very noisy": 2}


class ImageDegradationEstimate(NamedTuple):
    """The estimate from a single image."""

    probabilities: tuple[float, ...]
    """Of each `Kind`."""
    noise: float
    """In 8-bit units."""

    def score_match(self, degradation_class: str) -> float:
        """Return a score of at most 1. The noise bin dominates, because noise masks the other degradations."""
        probability = next(
            (self.probabilities[kind] for kind, name in _LOW_NOISE_CLASSES.items() if name == degradation_class), 1
        )
        return probability - 2 * abs(bisect(_NOISE_LIMITS, self.noise) - _NOISE_BIN[degradation_class])

    def is_confident_match(self, degradation_class: str) -> bool:
        low, high = _CONFIDENT_NOISE_RANGES[_NOISE_BIN[degradation_class]]
        return low <= self.noise <= high and self.score_match(degradation_class) >= _CONFIDENT_PROBABILITY


def estimate_image_degradation(patches: Tensor) -> ImageDegradationEstimate:
    gray = compute_luma(patches)
    estimate = EstimatorOutput.concatenate_outputs(run_ensemble(gray, 1))
    probabilities = estimate.logits.softmax(1).mean(0)
    noise = decode_parameters(estimate.settings.mean(0), torch.arange(len(DegradationType))).compute_noise_std(
        gray.mean()
    )
    return ImageDegradationEstimate(
        tuple(probabilities.tolist()),
        255 * min(float(probabilities @ noise), 2 * FlatRegionNoiseEstimator(patches).estimate_std(Degradation())),
    )


def cluster_estimates(estimates: Sequence[ImageDegradationEstimate | None]) -> dict[str, list[int]]:
    """Return the image indices by degradation class. An image without an estimate joins the largest cluster."""
    seen = [each for each in estimates if each]
    clear = Counter(
        degradation_class
        for each in seen
        for degradation_class in _NOISE_BIN
        if each.is_confident_match(degradation_class)
    )
    degradation_classes = [
        degradation_class
        for degradation_class in _NOISE_BIN
        if clear[degradation_class] >= max(_MIN_CLUSTER_SIZE, _MIN_CLUSTER_FRACTION * len(seen))
    ]
    leaning = Counter(max(_NOISE_BIN, key=each.score_match) for each in seen)
    if (
        "soft" in degradation_classes and 3 * leaning["processed"] >= leaning["soft"]
    ):  # Defocused images from a processing camera.
        degradation_classes = list(
            dict.fromkeys(
                "processed" if degradation_class == "soft" else degradation_class
                for degradation_class in degradation_classes
            )
        )
    if len(degradation_classes) < 2:
        return {"": list(range(len(estimates)))}
    clusters: dict[str, list[int]] = {}
    for index, each in enumerate(estimates):
        clusters.setdefault(max(degradation_classes, key=each.score_match if each else clear.__getitem__), []).append(
            index
        )
    return clusters
