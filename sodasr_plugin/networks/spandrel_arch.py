"""Community architectures, through spandrel."""

import importlib.util
from functools import cache
from typing import Any

from torch import Tensor, nn

from sodasr_plugin.errors import SodaError, format_error
from sodasr_plugin.networks.checkpoint import Checkpoint, Weights
from sodasr_plugin.schema import UserPath


def SpandrelArch(checkpoint: UserPath) -> nn.Module:
    """`network_g` for any network that spandrel recognizes. `SODAModel` fills `checkpoint` in."""
    return build_spandrel_network(Checkpoint.from_file(checkpoint).weights, str(checkpoint))


def build_spandrel_network(weights: Weights, name: str) -> nn.Module:
    """Return spandrel's network with `weights` loaded. `name` is used in error messages."""
    spandrel = _import_spandrel()
    advice = "if it is a BasicSR arch, describe it with --network or network_g"
    try:
        descriptor = spandrel.MAIN_REGISTRY.load(dict(weights))
    except spandrel.UnsupportedModelError:
        raise SodaError(f"{name} is not a network that can be identified from its weights; {advice}") from None
    except Exception as error:  # Spandrel's readers assume a complete set of weights.
        raise SodaError(
            f"{name} only partly matches the network that it resembles ({format_error(error)}); {advice}"
        ) from None
    if descriptor.purpose != "SR":
        raise SodaError(
            f"{name} is a {descriptor.architecture.name} for {descriptor.purpose}, not for super-resolution"
        )
    network, call = descriptor.model, descriptor._call_fn

    def call_with_descriptor(self: nn.Module, images: Tensor) -> Tensor:
        return call(_DirectCallProxy(self), images)

    # A subclass, as a wrapper would change the names of the weights. It carries the rest of the descriptor's contract.
    contract = {"__call__": call_with_descriptor, "size_requirements": descriptor.size_requirements}
    network.__class__ = type(type(network).__name__, (type(network),), contract)
    return network


class _DirectCallProxy:
    """Calls the network without the descriptor's call function, which receives this proxy."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return nn.Module.__call__(self.network, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.network, name)


@cache
def _import_spandrel() -> Any:
    import spandrel  # Its forty architectures take a second to import.

    if importlib.util.find_spec("spandrel_extra_arches"):
        importlib.import_module("spandrel_extra_arches").install(ignore_duplicates=True)
    return spandrel
