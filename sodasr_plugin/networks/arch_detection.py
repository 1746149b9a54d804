"""Inferring `network_g` from the shapes of the weights.

Weights do not store every argument, so each detector returns candidates, the most common first.
"""

import math
from collections.abc import Callable
from typing import Any

from sodasr_plugin.networks.checkpoint import Weights
from sodasr_plugin.networks.layouts import count_sequence_entries

ArchConfig = dict[str, Any]

_UNSTORED_ARGUMENTS: dict[str, dict[str, list]] = {
    "RCAN": {"img_range": [255.0, 1.0], "res_scale": [1, 0.1]},
    "EDSR": {"img_range": [255.0, 1.0], "res_scale": [1, 0.1]},
    "SwinIR": {"img_range": [1.0, 255.0]},
    "ECBSR": {"with_idt": [False, True]},
}


def detect_arch_configs(weights: Weights) -> list[ArchConfig]:
    """Return the BasicSR arch configs that may match `weights`, or an empty list."""
    for signature, read in _DETECTORS:
        if all(name in weights for name in signature):
            try:
                return read(weights)
            except KeyError, IndexError, ZeroDivisionError:  # A related arch with some of the same keys.
                return []
    return []


def list_config_variants(config: ArchConfig) -> list[ArchConfig]:
    """Return `config`, then its variants with each common value of the arguments that weights do not store."""
    configs = [config]
    for key, values in _UNSTORED_ARGUMENTS.get(config["type"], {}).items():
        configs += [
            {**known, key: value} for known in configs for value in values if value != config.get(key, values[0])
        ]
    return configs


def _infer_shuffle_scale(weights: Weights, sequence: str) -> int:
    convolutions = [
        weights[f"{sequence}.{index}.weight"] for index in range(0, count_sequence_entries(weights, sequence), 2)
    ]
    return math.prod(math.isqrt(weight.shape[0] // weight.shape[1]) for weight in convolutions)


def _infer_channel_counts(weights: Weights, first: str = "conv_first", last: str = "conv_last") -> ArchConfig:
    features, channels = weights[f"{first}.weight"].shape[:2]
    return {"num_in_ch": channels, "num_out_ch": weights[f"{last}.weight"].shape[0], "num_feat": features}


def _detect_rcan(weights: Weights) -> list[ArchConfig]:
    squeezed, features = weights["body.0.residual_group.0.rcab.3.attention.1.weight"].shape[:2]
    size = {
        "num_group": count_sequence_entries(weights, "body"),
        "num_block": count_sequence_entries(weights, "body.0.residual_group"),
    }
    scale = _infer_shuffle_scale(weights, "upsample")
    return list_config_variants(
        {
            "type": "RCAN",
            **_infer_channel_counts(weights),
            **size,
            "squeeze_factor": features // squeezed,
            "upscale": scale,
        }
    )


def _detect_edsr(weights: Weights) -> list[ArchConfig]:
    scale = _infer_shuffle_scale(weights, "upsample")
    return list_config_variants(
        {
            "type": "EDSR",
            **_infer_channel_counts(weights),
            "num_block": count_sequence_entries(weights, "body"),
            "upscale": scale,
        }
    )


def _detect_original_layout(weights: Weights) -> list[ArchConfig]:
    config = {
        "type": "EDSR",
        **_infer_channel_counts(weights, "head.0", "tail.1"),
        "upscale": _infer_shuffle_scale(weights, "tail.0"),
    }
    gate = weights.get("body.0.body.0.body.3.conv_du.0.weight")
    if gate is None:
        config["num_block"] = count_sequence_entries(weights, "body") - 1
    else:
        config["type"], config["squeeze_factor"] = "RCAN", gate.shape[1] // gate.shape[0]
        config["num_group"], config["num_block"] = (
            count_sequence_entries(weights, "body") - 1,
            count_sequence_entries(weights, "body.0.body") - 1,
        )
    if "sub_mean.bias" not in weights:
        return list_config_variants(config) + list_config_variants({**config, "img_range": 1.0, "rgb_mean": [0, 0, 0]})
    shift, gain = -weights["sub_mean.bias"].float(), float(weights["sub_mean.weight"].flatten()[0])
    white = gain * (255 if shift.max() > 2 * gain else 1)
    config |= {"img_range": round(white, 4), "rgb_mean": [round(value / white, 6) for value in shift.tolist()]}
    return list_config_variants(config)


def _detect_msrresnet(weights: Weights) -> list[ArchConfig]:
    shuffled, features = weights["upconv1.weight"].shape[:2]
    scale = 4 if "upconv2.weight" in weights else math.isqrt(shuffled // features)
    return [
        {
            "type": "MSRResNet",
            **_infer_channel_counts(weights),
            "num_block": count_sequence_entries(weights, "body"),
            "upscale": scale,
        }
    ]


def _detect_rrdbnet(weights: Weights) -> list[ArchConfig]:
    ends = _infer_channel_counts(weights)
    scale = 4 // math.isqrt(ends["num_in_ch"] // ends["num_out_ch"])
    size = {
        "num_block": count_sequence_entries(weights, "body"),
        "num_grow_ch": weights["body.0.rdb1.conv1.weight"].shape[0],
    }
    return [{"type": "RRDBNet", **ends, "num_in_ch": ends["num_out_ch"], **size, "scale": scale}]


def _detect_srvgg(weights: Weights) -> list[ArchConfig]:
    layers = count_sequence_entries(weights, "body")
    ends = _infer_channel_counts(weights, "body.0", f"body.{layers - 1}")
    scale = math.isqrt(ends["num_out_ch"] // ends["num_in_ch"])
    config = {
        "type": "SRVGGNetCompact",
        **ends,
        "num_out_ch": ends["num_in_ch"],
        "num_conv": (layers - 3) // 2,
        "upscale": scale,
    }
    return [
        {**config, "act_type": kind} for kind in (["prelu"] if "body.1.weight" in weights else ["relu", "leakyrelu"])
    ]


def _detect_ecbsr(weights: Weights) -> list[ArchConfig]:
    layers = count_sequence_entries(weights, "backbone")
    features, channels = weights["backbone.0.conv3x3.weight"].shape[:2]
    scale = math.isqrt(weights[f"backbone.{layers - 1}.conv3x3.weight"].shape[0] // channels)
    config = {"type": "ECBSR", "num_in_ch": channels, "num_out_ch": channels, "num_block": layers - 2}
    config |= {"num_channel": features, "scale": scale, "with_idt": False}
    kinds = ["prelu"] if "backbone.0.act.weight" in weights else ["relu", "softplus", "linear"]
    return [variant for kind in kinds for variant in list_config_variants({**config, "act_type": kind})]


def _detect_swinir(weights: Weights) -> list[ArchConfig]:
    features, channels = weights["conv_first.weight"].shape[:2]
    stages = [f"layers.{index}.residual_group.blocks" for index in range(count_sequence_entries(weights, "layers"))]
    tables = [weights[f"{stage}.0.attn.relative_position_bias_table"] for stage in stages]
    window = (math.isqrt(tables[0].shape[0]) + 1) // 2
    mask = weights.get(f"{stages[0]}.1.attn_mask")
    if "conv_up1.weight" in weights:
        upsampler, scale = "nearest+conv", 4
    elif "conv_before_upsample.0.weight" in weights:
        upsampler, scale = "pixelshuffle", _infer_shuffle_scale(weights, "upsample")
    elif "upsample.0.weight" in weights:
        upsampler, scale = "pixelshuffledirect", math.isqrt(weights["upsample.0.weight"].shape[0] // channels)
    else:
        upsampler, scale = "", 1
    return list_config_variants({
        "type": "SwinIR",
        "in_chans": channels,
        "img_size": window * (8 if mask is None else max(2, math.isqrt(mask.shape[0]))),
        "embed_dim": features,
        "depths": [count_sequence_entries(weights, stage) for stage in stages],
        "num_heads": [table.shape[1] for table in tables],
        "window_size": window,
        "mlp_ratio": weights[f"{stages[0]}.0.mlp.fc1.weight"].shape[0] / features,
        "resi_connection": "1conv" if "conv_after_body.weight" in weights else "3conv",
        "upsampler": upsampler,
        "upscale": scale,
    })  # fmt: skip


_DETECTORS: tuple[tuple[tuple[str, ...], Callable[[Weights], list[ArchConfig]]], ...] = (
    (("body.0.residual_group.0.rcab.0.weight",), _detect_rcan),
    (("body.0.conv1.weight", "conv_after_body.weight"), _detect_edsr),
    (("head.0.weight", "tail.0.0.weight", "tail.1.weight"), _detect_original_layout),
    (("upconv1.weight", "conv_hr.weight", "conv_first.weight"), _detect_msrresnet),
    (("body.0.rdb1.conv1.weight",), _detect_rrdbnet),
    (("body.0.weight", "body.2.weight"), _detect_srvgg),
    (("backbone.0.conv1x1_3x3.k0",), _detect_ecbsr),
    (("layers.0.residual_group.blocks.0.attn.qkv.weight",), _detect_swinir),
)
