"""The paper's baselines: bicubic upsampling, ZSSR, and fine-tuning with labels."""

import copy
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tasks import Task, load_paired_dataset
from torch import Tensor, nn
from torch.nn import functional as F

from sodasr_plugin.dihedral import apply_transform
from sodasr_plugin.errors import SodaError
from sodasr_plugin.evaluation.scoring import UpscaleFunction
from sodasr_plugin.image_ops import downsample_bicubic, upsample_bicubic
from sodasr_plugin.inference.tiling import upscale_tensor
from sodasr_plugin.inference.wrapper import NetworkWrapper
from sodasr_plugin.networks.loader import LoadedNetwork
from sodasr_plugin.networks.modes import make_trainable
from sodasr_plugin.training.optimizers import estimate_learning_rate

ZSSR_STEPS, ZSSR_CROP = 1000, 128
TUNING_STEPS, TUNING_BATCH, TUNING_PATCH, FOLDS = 300, 4, 24, 3


def _train_network(network: nn.Module, rate: float, steps: int, compute_loss: Callable[[], Tensor]) -> None:
    optimizer = torch.optim.Adam(network.parameters(), rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1 - step / steps))
    for _ in range(steps):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        schedule.step()


def build_bicubic_baseline(task: Task, source: LoadedNetwork, dataset: Any) -> UpscaleFunction:
    return lambda lq: upsample_bicubic(lq[None], source.properties.scale)[0]


def build_zssr_baseline(
    task: Task, source: LoadedNetwork, dataset: Any, steps: int = ZSSR_STEPS, crop: int = ZSSR_CROP
) -> UpscaleFunction:
    """Shocher et al., 2018: for each image, train eight new layers to invert bicubic downsampling.

    It uses one stage; the original uses several.
    """
    scale, device = source.properties.scale, next(source.network.parameters()).device

    def upscale(lq: Tensor) -> Tensor:
        torch.manual_seed(0)
        rng, lq = random.Random(0), lq[None].to(device)
        layers = [m for a in (3, *[64] * 6) for m in (nn.Conv2d(a, 64, 3, padding=1, bias=False), nn.ReLU())]
        network = nn.Sequential(*layers, nn.Conv2d(64, 3, 3, padding=1, bias=False)).to(
            device, memory_format=torch.channels_last
        )  # type: ignore[call-overload]

        def compute_loss() -> Tensor:
            factor = rng.choice([1, 1, rng.uniform(0.5, 1)])
            father = F.interpolate(lq, scale_factor=factor, mode="bicubic", antialias=True)
            height, width = (min(crop, size) // scale * scale for size in father.shape[2:])
            top, left = rng.randint(0, father.shape[2] - height), rng.randint(0, father.shape[3] - width)
            father = apply_transform(father[..., top : top + height, left : left + width], rng.randrange(8))
            son = upsample_bicubic(downsample_bicubic(father, scale), scale)
            return F.l1_loss(son + network(son), father)

        _train_network(network, 1e-3, steps, compute_loss)
        with torch.no_grad():
            output = upsample_bicubic(lq, scale)
            output = output + network(output)
            return (output + upsample_bicubic(lq - downsample_bicubic(output, scale), scale))[
                0
            ]  # ZSSR's back-projection.

    return upscale


def build_supervised_baseline(task: Task, source: LoadedNetwork, dataset: Any) -> UpscaleFunction:
    """The source, fine-tuned on the task's training pairs or, without any, on the other folds of its test pairs."""
    if task.train_lr and task.train_hr:
        wrapper = _train_supervised(source, load_paired_dataset(task.train_lr, task.train_hr, source.properties.scale))
        return lambda lq: upscale_tensor(wrapper, lq)
    if len(dataset) < FOLDS:
        raise SodaError(f"{task.name}: training with labels needs train_hr, or at least {FOLDS} test pairs")
    items = [dataset[index] for index in range(len(dataset))]
    wrappers = [
        _train_supervised(source, [item for n, item in enumerate(items) if n % FOLDS != fold]) for fold in range(FOLDS)
    ]

    def upscale(lq: Tensor) -> Tensor:
        position = next((n for n, item in enumerate(items) if torch.equal(item["lq"], lq)), None)
        if position is None:
            raise SodaError(f"{task.name}: folds need --protocol whole; give the task a train_hr")
        return upscale_tensor(wrappers[position % FOLDS], lq)

    return upscale


def _train_supervised(source: LoadedNetwork, items: Any) -> NetworkWrapper:
    network, scale, rng = copy.deepcopy(source.network), source.properties.scale, random.Random(0)
    make_trainable(network, source.properties)
    wrapper, length = (
        NetworkWrapper(network, source.properties, "fp32"),
        source.properties.round_up_to_window(TUNING_PATCH),
    )

    def sample_pair() -> tuple[Tensor, Tensor]:
        item = items[rng.randrange(len(items))]
        y, x = (rng.randint(0, size - length) for size in item["lq"].shape[1:])
        return item["lq"][:, y : y + length, x : x + length], item["gt"][
            :, scale * y : scale * (y + length), scale * x : scale * (x + length)
        ]

    def compute_loss() -> Tensor:
        lq, gt_images = (
            torch.stack(part).to(wrapper.device)
            for part in zip(*(sample_pair() for _ in range(TUNING_BATCH)), strict=True)
        )
        return F.l1_loss(wrapper(lq), gt_images)

    _train_network(network, estimate_learning_rate(network, source.properties), TUNING_STEPS, compute_loss)
    return wrapper


BASELINES: dict[str, Callable[[Task, LoadedNetwork, Any], UpscaleFunction]] = {
    "bicubic": build_bicubic_baseline,
    "zssr": build_zssr_baseline,
    "zssr_short": partial(build_zssr_baseline, steps=100, crop=48),
    "labels": build_supervised_baseline,
}
