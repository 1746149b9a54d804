"""Sentences that describe the analysis and the measured effect of adaptation."""

import torch

from sodasr_plugin.analysis.consistency import ConsistencyResult
from sodasr_plugin.analysis.policy import COLOR_SHIFT_TOLERANCE, NOISE_TOLERANCE, AdaptationStatus
from sodasr_plugin.analysis.response import NetworkResponse
from sodasr_plugin.analysis.target_domain import TargetDomainAnalysis
from sodasr_plugin.degradation.model import Degradation

_UNCHANGED_REASONS = {
    AdaptationStatus.ADAPT: "The strength is 0, so the source network is unchanged.",
    AdaptationStatus.NO_DOMAIN_GAP: "The source network already matches this camera, so it is unchanged.",
    AdaptationStatus.INSUFFICIENT_DETAIL: "The photos contain too little detail to estimate the degradation, so the "
    "source network is unchanged; add more photos.",
    AdaptationStatus.AMBIGUOUS: "The degradation estimate is ambiguous, so the source network is unchanged. Photos "
    "with other content may resolve it.",
    AdaptationStatus.CONFLICTING_GROUPS: "The groups need conflicting changes, so the source network is unchanged. "
    "`sodasr enhance` adapts one network per group.",
}


def describe_analysis(analysis: TargetDomainAnalysis) -> list[str]:
    descriptions = [describe_degradation(group.plan.degradation, group.plan.probability) for group in analysis.groups]
    if len(descriptions) == 1:
        return descriptions
    return [f"The photos form {len(descriptions)} groups."] + [
        f"{group.name} ({group.image_count}): {description}"
        for group, description in zip(analysis.groups, descriptions, strict=True)
    ]


def describe_degradation(degradation: Degradation, probability: float = 1) -> str:
    if degradation.is_custom:
        return f"Degradation: {type(degradation).__name__}."
    qualifier = "" if probability >= 0.9 else " (probable)" if probability >= 0.6 else " (uncertain)"
    describers = (_describe_blur, _describe_sharpening, _describe_noise, _describe_compression)
    return f"Estimated degradation{qualifier}: {'; '.join(describe(degradation) for describe in describers)}."


def describe_adaptation(result: ConsistencyResult, analysis: TargetDomainAnalysis | None) -> list[str]:
    """Describe what was measured on the final network, or why it is the source."""
    if result.accepted_fraction == 0:
        return ["The trained network failed the final check, so the source network is unchanged."]
    if result.interpolation_weight == 0:
        return [_UNCHANGED_REASONS[analysis.status if analysis else AdaptationStatus.ADAPT]]
    if changes := _describe_changes(result.before, result.after):
        lines = [f"Compared with the source network, measured on the photos: {'; '.join(changes)}."]
    else:
        lines = ["The adapted network's output is nearly the same as the source's."]
    if result.accepted_fraction < 1:
        lines.append(f"Only {result.accepted_fraction:.0%} of the change passed the final check and was kept.")
    return lines


def _describe_changes(before: NetworkResponse, after: NetworkResponse) -> list[str]:
    changes = []
    for name, bands in (("coarse detail", slice(1, 3)), ("fine detail", slice(3, 5))):
        change = sum(after.gain[bands]) / max(sum(before.gain[bands]), 0.01) - 1
        if abs(change) >= 0.03:
            changes.append(f"{name} has {abs(change):.0%} {'more' if change > 0 else 'less'} contrast")
    for name, old, new, tolerance in (
        ("color shift", before.color_shift, after.color_shift, COLOR_SHIFT_TOLERANCE),
        ("noise", before.noise, after.noise, NOISE_TOLERANCE),
    ):
        if max(old, new) > tolerance and abs(new - old) > 0.2:
            changes.append(f"{name} went from {old:.1f}/255 to {new:.1f}/255")
    texture_ratio = after.texture / max(before.texture, 1e-3)
    if changes and abs(texture_ratio - 1) >= 0.1:
        changes.append(f"high-frequency texture is {texture_ratio:.0%} of the source's")
    return changes


def _describe_compression(degradation: Degradation) -> str:
    if degradation.video_qp:
        return f"video compression equivalent to H.264 at QP {degradation.video_qp}"
    qualities = sorted({settings.quality for settings in degradation.jpeg})
    if len(qualities) > 1:
        return f"JPEG at quality {qualities[0]} to {qualities[-1]}"
    return f"JPEG at quality {qualities[0]}" if qualities else "no JPEG artifacts"


def _describe_blur(degradation: Degradation) -> str:
    major, minor, angle = degradation.get_blur_axes()
    if major < 0.2:
        text = "negligible blur"
    elif degradation.is_directional():
        text = f"blur of {major:.1f} by {minor:.1f} pixels, at {angle % 180:.0f} degrees clockwise from horizontal"
    else:
        text = f"blur of {(major + minor) / 2:.1f} pixels"
    if major >= 0.4 and degradation.kernel_shape > 0.5:
        text += " (camera shake)" if degradation.is_directional() else " (defocus)"
    return f"{text}, with the finest detail smoothed" if degradation.smoothing > 1 else text


def _describe_sharpening(degradation: Degradation) -> str:
    amount = degradation.sharpen
    if amount < 0.15:
        return "no sharpening"
    return f"{'light' if amount < 0.4 else 'moderate' if amount < 0.9 else 'strong'} sharpening (amount {amount:.1f})"


def _describe_noise(degradation: Degradation) -> str:
    dark, bright = (255 * degradation.compute_noise_std(torch.tensor([0.1, 0.9]))).tolist()
    if max(dark, bright) < 0.7:
        return "little noise"
    if max(dark, bright) > 1.3 * min(dark, bright):
        return f"noise of {dark:.1f}/255 in shadows and {bright:.1f}/255 in highlights"
    return f"noise of {(dark + bright) / 2:.1f}/255"
