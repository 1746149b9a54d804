"""Inserting a module before a layer of an external network, and finding that layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sodasr_plugin.errors import SodaError, suggest_name
from sodasr_plugin.networks.properties import NetworkProperties

_DEFAULT_INSERTION_POINTS = ("conv_after_body", "conv_body", "upconv1")


@dataclass(frozen=True)
class InsertionPoint:
    """A layer whose input is deep features."""

    name: str
    channels: int


class PreModuleWrapper(nn.Module):
    """`layer`, with `module` applied to its input while `active`."""

    def __init__(self, module: nn.Module, layer: nn.Module) -> None:
        super().__init__()
        self.module, self.layer, self.active = module, layer, True

    def forward(self, features: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.layer(self.module(features) if self.active else features, *args, **kwargs)


@torch.no_grad()
def find_insertion_point(
    network: nn.Module, properties: NetworkProperties, requested: str | None = None
) -> InsertionPoint:
    """Return the layer named `requested` or, by default, the last one that takes deep features at LQ resolution."""
    height = properties.round_up_to_window(16)
    width = 2 * height
    calls: list[tuple[str, Tensor]] = []
    hooks = [
        module.register_forward_pre_hook(lambda _, args, name=name: calls.append((name, args[0])) if args else None)
        for name, module in network.named_modules()
        if name and next(module.parameters(), None) is not None
    ]
    try:
        network(next(network.parameters()).new_zeros(1, properties.channels, height, width))
    finally:
        for hook in hooks:
            hook.remove()
    deep = {
        name: x
        for name, x in calls
        if isinstance(x, Tensor) and x.ndim == 4 and len(x) == 1 and x.shape[1] > properties.channels
        and x.shape[2] > 1 and x.shape[3] == 2 * x.shape[2]
    }  # fmt: skip
    if requested is not None and requested not in deep:
        raise SodaError(
            f"train.wat_site: '{requested}' is not a layer that takes feature maps{suggest_name(requested, deep)}"
        )
    if not deep:
        raise SodaError(
            f"no layer of {type(network).__name__} takes feature maps, so WAT is unexpected; remove network_wat"
        )
    name = requested or next((name for name in _DEFAULT_INSERTION_POINTS if name in deep), None)
    if name is None:
        last = [name for name, x in deep.items() if x.shape[2] < 2 * height] or list(deep)
        # Take the outermost block that receives these same features, so that all its branches see the change.
        name = next(name for name, x in deep.items() if x is deep[last[-1]] and f"{last[-1]}.".startswith(f"{name}."))
    return InsertionPoint(name, deep[name].shape[1])
