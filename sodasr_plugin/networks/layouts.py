"""Mapping between BasicSR's state-dict keys for RCAN and EDSR and the original authors'."""

import re
from collections.abc import Iterable

import torch

from sodasr_plugin.networks.checkpoint import Weights

MEAN_SHIFTS = ("sub_mean.", "add_mean.")
"""The original networks hold their normalization as two fixed convolutions; BasicSR's take it as arguments."""

_RENAMES = (
    (r"conv_first", "head.0"),
    (r"conv_last", "tail.1"),
    (r"upsample", "tail.0"),
    (r"conv_after_body", "body.{groups}"),
    (r"(body\.\d+)\.conv1", r"\1.body.0"),
    (r"(body\.\d+)\.conv2", r"\1.body.2"),
    (r"(body\.\d+)\.conv", r"\1.body.{blocks}"),
    (r"(body\.\d+)\.residual_group\.(\d+)\.rcab\.3\.attention\.1", r"\1.body.\2.body.3.conv_du.0"),
    (r"(body\.\d+)\.residual_group\.(\d+)\.rcab\.3\.attention\.3", r"\1.body.\2.body.3.conv_du.2"),
    (r"(body\.\d+)\.residual_group\.(\d+)\.rcab", r"\1.body.\2.body"),
)


def count_sequence_entries(names: Iterable[str], sequence: str) -> int:
    """Return the length of the `nn.Sequential` named `sequence`, up to its last layer with weights."""
    found = (re.match(rf"{re.escape(sequence)}\.(\d+)\.", name) for name in names)
    return max((int(match[1]) + 1 for match in found if match), default=0)


def is_original_layout(weights: Weights) -> bool:
    return {"head.0.weight", "tail.0.0.weight", "tail.1.weight"} <= weights.keys()


def map_to_original_keys(names: list[str]) -> dict[str, str]:
    """Map each of BasicSR's RCAN or EDSR keys to the original authors' key."""
    counts = {
        "groups": count_sequence_entries(names, "body"),
        "blocks": count_sequence_entries(names, "body.0.residual_group"),
    }

    def rename_key(name: str) -> str:
        for pattern, replacement in _RENAMES:
            if match := re.match(pattern + r"(?=\.)", name):
                return match.expand(replacement.format(**counts)) + name[match.end() :]
        return name

    return {name: rename_key(name) for name in names}


def convert_to_original_rcan(weights: Weights, img_range: float, res_scale: float, mean: torch.Tensor) -> Weights:
    """Convert a BasicSR RCAN to the original layout, which has a fixed range of 255 and no residual scale."""
    names = map_to_original_keys(list(weights))
    converted = {}
    for name, value in weights.items():
        if ".rcab.2." in name:
            value = value * res_scale
        elif name.endswith(".attention.1.weight"):
            value = value / res_scale
        converted[names[name]] = value
    identity = torch.eye(3).view(3, 3, 1, 1)
    return converted | {
        "sub_mean.weight": identity * img_range / 255,
        "sub_mean.bias": -img_range * mean.flatten(),
        "add_mean.weight": identity * 255 / img_range,
        "add_mean.bias": 255 * mean.flatten(),
    }
