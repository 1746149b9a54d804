"""Data loaders that yield exactly the remaining iterations, identically whether or not the run was resumed."""

import os
from collections.abc import Iterator
from typing import Any

from basicsr.data import build_dataloader, build_dataset
from torch.utils.data import DataLoader, Sampler

from sodasr_plugin.data.datasets import SampleKey
from sodasr_plugin.training.resources import RunResources


class StepSampler(Sampler):
    """Gives every sample of a run an index, and yields this rank's samples for each of `steps`."""

    def __init__(self, steps: range, batch: int, rank: int, world_size: int, seed: int) -> None:
        self.steps, self.batch, self.rank, self.world_size, self.seed = steps, batch, rank, world_size, seed

    def __iter__(self) -> Iterator[SampleKey]:
        for step in self.steps:
            first = (step * self.world_size + self.rank) * self.batch
            yield from (SampleKey(self.seed, index) for index in range(first, first + self.batch))

    def __len__(self) -> int:
        return len(self.steps) * self.batch

    def set_epoch(self, epoch: int) -> None:
        """BasicSR's loop calls this. A run is a single epoch."""


def build_loaders(
    opt: dict[str, Any], resources: RunResources, completed_iterations: int
) -> tuple[DataLoader, StepSampler, list[DataLoader]]:
    """Return the training loader for the remaining iterations, its sampler, and the validation loaders."""
    config = opt["datasets"]["train"]
    dataset = build_dataset(config | {"loaded": resources.training_images})
    steps = range(completed_iterations, opt["train"]["total_iter"])
    sampler = StepSampler(steps, config["batch_size_per_gpu"], opt["rank"], opt["world_size"], opt["manual_seed"])
    # BasicSR's prefetch thread hangs if the dataset raises, and the images are already in memory.
    loader_config = config | {"prefetch_mode": None}
    loader = build_dataloader(dataset, loader_config, opt["num_gpu"], opt["dist"], sampler)
    loader.worker_init_fn = _leave_process_group
    return loader, sampler, [build_dataloader(dataset, dataset.opt) for dataset in resources.validation_sets]


def _leave_process_group(_: int) -> None:
    """Detach a worker, so that a signal to the process group cannot kill it before the state is saved."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
