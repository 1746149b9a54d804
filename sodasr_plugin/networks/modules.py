"""Replacing a network's modules without modifying it, and interpolating weights."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn


@torch.no_grad()
def interpolate_weights(network: nn.Module, other: nn.Module, fraction: float) -> None:
    """network <- (1 - fraction) * network + fraction * other, matching parameters by name.

    Buffers are not updated: adaptation freezes batch statistics, so they are equal in both.
    """
    other_parameters = dict(other.named_parameters())
    names, targets = zip(*network.named_parameters(), strict=True)
    torch._foreach_lerp_(list(targets), [other_parameters[name] for name in names], fraction)


def is_convolutional(network: nn.Module) -> bool:
    return not any(isinstance(layer, nn.Linear | nn.LayerNorm) for layer in network.modules())


def clone_with_replaced_modules(network: nn.Module, replacements: Mapping[str, nn.Module]) -> nn.Module:
    """Return a network that shares all parameters with `network` but has `replacements` at their paths.

    Only the ancestors of the replaced modules are copied, shallowly. A forward hook would be simpler, but a deep copy
    would carry it into the teacher.
    """
    if "" in replacements:
        return replacements[""]
    branches: dict[str, dict[str, nn.Module]] = {}
    for path, layer in replacements.items():
        name, _, rest = path.partition(".")
        branches.setdefault(name, {})[rest] = layer
    clone = copy.copy(network)
    clone._modules = dict(network._modules)
    clone._modules |= {
        name: clone_with_replaced_modules(network.get_submodule(name), below) for name, below in branches.items()
    }
    return clone


class LayerReplacement(nn.Module):
    """Replaces a layer whose class is named `name` and which has the `required_attributes`."""

    name: str
    required_attributes: tuple[str, ...]

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    @classmethod
    def matches_layer(cls, layer: nn.Module) -> bool:
        return type(layer).__name__ == cls.name and all(hasattr(layer, part) for part in cls.required_attributes)


def find_layer_replacements(
    module: nn.Module, kinds: tuple[type[LayerReplacement], ...], opaque_types: tuple[type, ...] = (), path: str = ""
) -> Iterator[tuple[str, LayerReplacement]]:
    """Yield a replacement for each matching layer, by path. Replacements and `opaque_types` are not searched."""
    for name, layer in module.named_children():
        if kind := next((kind for kind in kinds if kind.matches_layer(layer)), None):
            yield path + name, kind(layer)
        elif not isinstance(layer, (LayerReplacement, *opaque_types)):
            yield from find_layer_replacements(layer, kinds, opaque_types, f"{path}{name}.")
