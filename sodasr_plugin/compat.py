"""Workarounds for BasicSR's registries and SwinIR. Others are in `sodasr_hook` and `launch.script`."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# BasicSR's and spandrel's window attention call meshgrid in the old way; users can do nothing about it.
warnings.filterwarnings("ignore", message="torch.meshgrid: in an upcoming release")


def register_entries(registry: Any, *entries: Callable[..., Any]) -> None:
    """Add `entries` to a BasicSR registry, letting any entry of the same name take precedence.

    A registry rejects duplicate names, and many BasicSR projects define their own `calculate_lpips`.
    """
    registered_names = {entry.__name__ for entry in entries if entry.__name__ not in registry}
    for entry in entries:
        if entry.__name__ in registered_names:
            registry.register(entry)
    add = registry._do_register

    def add_over_ours(name: str, *args: Any, **kwargs: Any) -> None:
        if name in registered_names and not any(args[1:]) and not kwargs.get("suffix"):
            registered_names.remove(name)
            del registry._obj_map[name]
        add(name, *args, **kwargs)

    registry._do_register = add_over_ours


def cache_attention_masks(network: nn.Module) -> None:
    """Cache SwinIR's attention masks, which it otherwise rebuilds in every block for any new input size."""
    masks: dict[tuple, Tensor] = {}
    for module in network.modules():
        if type(module).__name__ == "SwinTransformerBlock" and hasattr(module, "calculate_mask"):
            module.calculate_mask = partial(_get_cached_mask, masks, module)  # type: ignore[assignment]


def _get_cached_mask(masks: dict[tuple, Tensor], block: Any, size: tuple[int, int]) -> Tensor:
    device = block.norm1.weight.device
    if torch.jit.is_tracing():  # An export must work out the mask for whatever size it is given.
        return type(block).calculate_mask(block, size)
    if not block.shift_size:  # Its mask is all zeros, and one window of them broadcasts.
        return torch.zeros(1, 1, 1, device=device)
    key = (size, block.window_size, block.shift_size, device)
    if (mask := masks.get(key)) is None:
        if len(masks) >= 9:  # Enough for the shapes of one photo's tiles.
            masks.clear()
        mask = masks[key] = type(block).calculate_mask(block, size).to(device)
    return mask
