"""The options that `adapt` and `enhance` choose for a network and a device.

They depend on operation counts and never on a timing, so the same command gives the same run.
"""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from sodasr_plugin.devices import get_device_memory
from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import ASSETS
from sodasr_plugin.image_ops import normalize_to_unit_range
from sodasr_plugin.networks.cost import count_operations_per_pixel, measure_activation_bytes_per_pixel
from sodasr_plugin.networks.loader import LoadedNetwork
from sodasr_plugin.networks.properties import measure_texture_ratio
from sodasr_plugin.options_file import read_options, set_option

Recipe = Literal["default", "paper"]
Look = Literal["auto", "faithful", "crisp"]


class TrainingBudget(NamedTuple):
    """The batch shape and iteration range of a preset on one kind of device."""

    batch: int
    patch: int
    min_iterations: int
    max_iterations: int
    work: float
    """The floating-point operations that determine the iteration count within that range."""


_BUDGETS = {
    "default": (TrainingBudget(4, 24, 100, 300, 1e13), TrainingBudget(16, 48, 300, 1000, 3e15)),
    "paper": (TrainingBudget(4, 24, 70, 70, 1), TrainingBudget(8, 48, 70, 70, 1)),
    "crisp": (TrainingBudget(4, 24, 60, 150, 3e12), TrainingBudget(8, 48, 200, 400, 2e15)),
    "keeping texture": (TrainingBudget(4, 32, 70, 150, 3.5e12), TrainingBudget(8, 48, 200, 400, 2e15)),
    "fast": (TrainingBudget(4, 32, 280, 280, 1), TrainingBudget(16, 48, 1500, 1500, 1)),
}
"""For a CPU and for a GPU. A GAN synthesizes different texture on small patches than on whole images."""
_TEXTURE_SYNTHESIS_OVERRIDES = {
    **dict.fromkeys(("train.texture_opt", "train.low_freq_opt", "train.reconciled_opt")),
    "train.camera.strength": 1,
    "train.teacher.scenes": False,
    "train.pair_perceptual_opt.loss_weight": 0.5,
}
"""For a PSNR-trained network, which has no texture to preserve and must learn some even without a domain gap."""
_VIDEO_OVERRIDES = {
    "train.teacher.scenes": True,
    "train.reconciled_opt": None,
    "train.cross_scale_opt.loss_weight": 6,
    "train.pair_perceptual_opt.loss_weight": 0.25,
    "train.texture_opt.loss_weight": 4,
}
"""For a GAN-trained network on a video: train on pairs that pass through the codec, not on back-projected SR."""
_CHECKERBOARD_LAYERS = (torch.nn.PixelShuffle, torch.nn.ConvTranspose2d)
"""Upsamplers with separate weights for each subpixel position. They imitate sharp photos' texture with a grid."""
_MEMORY_FRACTION = 0.5


def select_preset(source: LoadedNetwork, recipe: Recipe, look: Look, fast: bool) -> str:
    """Return the name of the preset file that the flags select."""
    if recipe == "paper" and (fast or look != "auto"):
        raise SodaError(f"--recipe paper has no {'--fast' if fast else '--look'}; leave one of them out")
    if recipe == "paper" or fast:
        return "fast" if fast else "paper"
    crisp = source.synthesizes_texture if look == "auto" else look == "crisp"
    return "crisp" if crisp else "default"


def build_preset_options(
    source: LoadedNetwork,
    teacher: LoadedNetwork | None,
    images: Path,
    recipe: str,
    device: torch.device,
    is_video: bool = False,
) -> dict[str, Any]:
    """Return the options that train `source`. With a `teacher`, that is distilled into `source`."""
    keeps_texture = recipe == "crisp" and source.synthesizes_texture
    budget = _BUDGETS["keeping texture" if keeps_texture else recipe][device.type != "cpu"]
    patch, batch = source.properties.round_up_to_window(budget.patch), budget.batch
    if device.type != "cpu":
        fits = _MEMORY_FRACTION * get_device_memory(device) / (measure_activation_bytes_per_pixel(source) * patch**2)
        batch = max(2, min(batch, int(fits) // 2 * 2))
    cost = 3.5 * count_operations_per_pixel(source) * patch**2 * batch
    options: dict[str, Any] = {
        "name": "adapted",
        "model_type": "SODAModel",
        "scale": source.properties.scale,
        "num_gpu": "auto",
        "device": device.type,
        "manual_seed": 0,
        "precision": "auto",
        "datasets": {
            "train": {
                "name": "photos",
                "type": "UnlabeledImageDataset",
                "dataroot_lq": str(images),
                "lq_size": patch,
                "batch_size_per_gpu": batch,
                "num_worker_per_gpu": 0,
            }
        },
        "network_g": source.config,
        "path": {"pretrain_network_g": str(source.checkpoint.path)},
        **read_options(ASSETS / f"preset_{recipe}.yml"),
        "logger": {"print_freq": 50, "save_checkpoint_freq": 200, "use_tb_logger": True},
    }
    changes: dict[str, Any] = {
        "train.total_iter": int(min(max(round(budget.work / cost, -1), budget.min_iterations), budget.max_iterations))
    }
    if teacher:
        changes |= {"network_teacher": teacher.config, "path.pretrain_network_teacher": str(teacher.checkpoint.path)}
    elif recipe == "crisp":
        changes |= _get_texture_preservation_overrides(source) if keeps_texture else _TEXTURE_SYNTHESIS_OVERRIDES
        changes |= _VIDEO_OVERRIDES if keeps_texture and is_video else {}
    grid_loss = {"type": "GridLoss", "period": source.properties.scale}
    if teacher or (recipe == "crisp" and not keeps_texture):
        changes["train.grid_opt"] = grid_loss | {"loss_weight": 5}
    elif keeps_texture and any(isinstance(layer, _CHECKERBOARD_LAYERS) for layer in source.network.modules()):
        changes |= {"train.grid_opt": grid_loss | {"loss_weight": 0}, "train.sharp_photo_weights.grid_opt": 30}
    for key, value in changes.items():
        set_option(options, key, value)
    return options


def _get_texture_preservation_overrides(source: LoadedNetwork) -> dict[str, Any]:
    texture_surplus = normalize_to_unit_range(measure_texture_ratio(source.network, source.properties), 0.15, 0.4)
    return {
        "train.learning_share": "auto",
        "train.cross_scale_opt.loss_weight": 3,
        "train.pair_perceptual_opt.loss_weight": round(1.5 - texture_surplus, 2),  # A smooth GAN must learn more.
        "train.sharp_photo_weights": {"cross_scale_opt": 5, "pair_perceptual_opt": 2.5, "texture_opt": 3},
        "train.optim_g.auto_factor": 2,  # The run is short.
        "train.texture_opt.least": round(1 - 0.42 * texture_surplus, 2),
    }
