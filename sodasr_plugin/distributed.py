"""Collective operations. Each function also works without a process group."""

import atexit
import os
import subprocess
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sodasr_plugin.errors import SodaError


def join_process_group(on_cuda: bool) -> None:
    """Join the process group that `torchrun` describes in the environment, unless already joined."""
    if dist.is_initialized():
        return
    if "RANK" not in os.environ:
        raise SodaError("--launcher pytorch needs to be started by torchrun")
    backend = "nccl" if on_cuda and dist.is_nccl_available() else "gloo"  # Windows has no NCCL.
    if on_cuda:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group(backend, timeout=timedelta(hours=2))  # The others wait while the first validates.
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def export_slurm_environment(port: int | None) -> None:
    """Set torchrun's variables from Slurm's. BasicSR's own launcher needs a GPU, and times out during validation."""
    if "SLURM_PROCID" not in os.environ:
        raise SodaError("--launcher slurm needs to be started by srun")
    hosts = subprocess.run(
        ["scontrol", "show", "hostname", os.environ["SLURM_NODELIST"]], capture_output=True, text=True
    )
    os.environ.update(
        RANK=os.environ["SLURM_PROCID"],
        WORLD_SIZE=os.environ["SLURM_NTASKS"],
        LOCAL_RANK=str(int(os.environ["SLURM_PROCID"]) % max(torch.cuda.device_count(), 1)),
        MASTER_ADDR=hosts.stdout.partition("\n")[0],
        MASTER_PORT=str(port or os.environ.get("MASTER_PORT", 29500)),
    )


def is_rank_zero() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def broadcast_from_rank_zero[T](compute: Callable[[], T]) -> T:
    """Call `compute` on rank 0 only. Every rank returns its result or raises its `SodaError`."""
    if not dist.is_initialized():
        return compute()
    message: list[Any] = [None, None]
    if is_rank_zero():
        try:
            message[0] = compute()
        except SodaError as error:
            message[1] = str(error)
    dist.broadcast_object_list(message)
    if message[1]:
        raise SodaError(message[1])
    return message[0]


def reduce_maximum(values: Tensor) -> Tensor:
    """The elementwise maximum over all ranks."""
    if dist.is_initialized():
        dist.all_reduce(values, dist.ReduceOp.MAX)
    return values
