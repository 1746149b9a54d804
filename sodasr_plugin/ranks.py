"""Dividing independent work between the processes that `torchrun` starts. Each function also works without it."""

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch.distributed as dist

from sodasr_plugin.errors import SodaError

_TIMEOUT = timedelta(days=20)
"""One rank may be upscaling a long video while the others wait."""
_message_ids = count()
_is_training_independently = False


def get_rank() -> int:
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def should_train_collectively() -> bool:
    return get_world_size() > 1 and not _is_training_independently


@contextmanager
def train_independently() -> Iterator[None]:
    """Within this block, a training run uses only its own process."""
    global _is_training_independently
    _is_training_independently = True
    try:
        yield
    finally:
        _is_training_independently = False


def select_own_items[Item](items: Sequence[Item], get_cost: Callable[[Item], float]) -> list[Item]:
    """Return this rank's items, in order. Each item, from the costliest, goes to the least loaded rank."""
    loads, own_indices, rank = [0.0] * get_world_size(), [], get_rank()
    for index in sorted(range(len(items)), key=lambda index: -get_cost(items[index])):
        owner = loads.index(min(loads))
        loads[owner] += get_cost(items[index])
        own_indices += [index] if owner == rank else []
    return [items[index] for index in sorted(own_indices)]


@cache
def _connect_store() -> Any:
    """A key-value store, not a process group, which would make BasicSR train collectively."""
    return dist.PrefixStore("sodasr", next(dist.rendezvous("env://", timeout=_TIMEOUT))[0])


def gather_results[Result](compute: Callable[[], Result]) -> list[Result]:
    """Call `compute` on every rank, and return all results by rank. Every rank raises any rank's `SodaError`."""
    if get_world_size() == 1:
        return [compute()]
    store, message_id = _connect_store(), next(_message_ids)
    try:
        result: Any = compute()
    except SodaError as error:
        result = error
    store.set(f"{message_id}/{get_rank()}", pickle.dumps(result))
    keys = [f"{message_id}/{rank}" for rank in range(get_world_size())]
    store.wait(keys, _TIMEOUT)
    results = [pickle.loads(store.get(key)) for key in keys]
    for result in results:
        if isinstance(result, SodaError):
            raise result
    return results


def compute_on_rank_zero[Result](compute: Callable[[], Result]) -> Result:
    return gather_results(lambda: compute() if get_rank() == 0 else None)[0]  # type: ignore[return-value]
