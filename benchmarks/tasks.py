"""Tasks files, and scoring any upscaler on a task. docs/research.md describes the format."""

from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from basicsr.utils.registry import METRIC_REGISTRY
from dino import calculate_dino
from torch import Tensor

from sodasr_plugin.compat import register_entries
from sodasr_plugin.data.datasets import PairedPhotoDataset
from sodasr_plugin.devices import select_device
from sodasr_plugin.errors import SodaError
from sodasr_plugin.evaluation.scoring import Metric, Scores, UpscaleFunction, get_standard_metrics, score_dataset
from sodasr_plugin.image_ops import crop_border, measure_texture
from sodasr_plugin.inference.backends.cpu import optimize_for_cpu
from sodasr_plugin.inference.tiling import upscale_tensor
from sodasr_plugin.inference.wrapper import NetworkWrapper, move_to_device
from sodasr_plugin.networks.loader import LoadedNetwork, load_network
from sodasr_plugin.options_file import read_options
from sodasr_plugin.schema import Options, parse_value

Protocol = Literal["whole", "centres"]
"""`centres` is for costly networks: the middle 64 pixels of 12 evenly spaced photos, run with 8 pixels of context."""

_CENTER_CROP_COUNT, _CROP_SIZE, _CONTEXT = 12, 64, 8


class Task(Options):
    source: Path
    lr: Path
    """The images to upscale and score."""
    hr: Path
    train_lr: Path | None = None
    """Photos to adapt on, if not `lr`."""
    train_hr: Path | None = None
    """Their ground truth. Only the baseline that trains with labels opens it."""
    source_psnr: float | None = None
    """If given, the source's measured score must agree with it."""
    arch: Path | None = None
    network: dict[str, Any] | None = None
    set: dict[str, Any] | None = None
    """Options to override, by dotted key."""

    @property
    def name(self) -> str:
        return f"{self.source.stem} to {'/'.join(self.lr.parts[-2:]).removesuffix('/lr')}"

    def resolve_paths(self, root: Path) -> Task:
        return self.model_copy(update={key: root / value for key, value in self if isinstance(value, Path)})

    def load_checkpoint(self, weights: Path | None = None) -> LoadedNetwork:
        """The source, or other `weights` for the same network, on the best device."""
        source = load_network(weights or self.source, self.network, arch=self.arch)
        move_to_device(source.network, source.properties, select_device("auto").device)
        return source


class TasksFile(Options):
    groups: dict[str, list[Task]]
    arch: Path | None = None
    """The default for tasks without one."""
    networks: dict[str, Any] | None = None
    """Accepted and not needed: each source is identified from its weights."""


def select_tasks(path: Path, only: list[str], arch: Path | None = None) -> list[tuple[str, Task]]:
    """Each task, with its group, whose group or name contains one of the texts in `only`."""
    file = parse_value(TasksFile, read_options(path))
    tasks = [
        (group, task.model_copy(update={"arch": task.arch or arch or file.arch}).resolve_paths(path.parent.absolute()))
        for group, members in file.groups.items()
        for task in members
        if any(text in f"{group} {task.name}" for text in only)
    ]
    if not tasks:
        raise SodaError(f"--only: no task in {path} matches")
    return tasks


def build_upscale_function(source: LoadedNetwork) -> UpscaleFunction:
    wrapper = optimize_for_cpu(NetworkWrapper(source.network, source.properties, "fp32"))
    return lambda lq: upscale_tensor(wrapper, lq)


@cache
def load_paired_dataset(lr: Path, hr: Path, scale: int) -> PairedPhotoDataset:
    return PairedPhotoDataset({"dataroot_lq": lr, "dataroot_gt": hr, "scale": scale})


def score_function(
    upscale: UpscaleFunction, dataset: Any, scale: int, names: list[str], protocol: Protocol
) -> dict[Path, Scores]:
    """Return each image's scores. `true_texture` is the ground truth's `texture`."""
    blocks, upscale_for_scoring = get_standard_metrics(scale, [name for name in names if name != "dino"]), upscale
    if "dino" in names:
        register_entries(METRIC_REGISTRY, calculate_dino)
        blocks["dino"] = {"type": "calculate_dino"}
    if protocol == "centres":
        indices = np.linspace(0, len(dataset) - 1, min(_CENTER_CROP_COUNT, len(dataset))).round().astype(int)
        dataset = [_crop_center(dataset[index], scale) for index in indices]
        blocks = {name: block | {"crop_border": 0} for name, block in blocks.items()}

        def upscale_for_scoring(lq: Tensor) -> Tensor:
            return crop_border(upscale(lq), _CONTEXT * scale)

    scores = score_dataset(upscale_for_scoring, dataset, {name: Metric(name, block) for name, block in blocks.items()})
    for index, each in enumerate(scores.values() if "texture" in names else ()):
        each["true_texture"] = 255 * measure_texture(dataset[index]["gt"][None])
    return scores


def _crop_center(item: dict[str, Any], scale: int) -> dict[str, Any]:
    top, left = ((size - _CROP_SIZE) // 2 for size in item["lq"].shape[1:])
    if min(top, left) < _CONTEXT:
        raise SodaError(
            f"--protocol centres: {item['lq_path']} is under {_CROP_SIZE + 2 * _CONTEXT} pixels wide or high"
        )
    return item | {
        "lq": item["lq"][
            :, top - _CONTEXT : top + _CROP_SIZE + _CONTEXT, left - _CONTEXT : left + _CROP_SIZE + _CONTEXT
        ],
        "gt": item["gt"][:, scale * top : scale * (top + _CROP_SIZE), scale * left : scale * (left + _CROP_SIZE)],
    }
