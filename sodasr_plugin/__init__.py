"""Adapt a super-resolution network to a camera, without ground truth.

Importing this package is instant. It registers with BasicSR as soon as both have been imported.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

import sodasr_hook
from sodasr_plugin.errors import SodaError

if TYPE_CHECKING:
    from sodasr_plugin.commands.adapt import adapt
    from sodasr_plugin.commands.enhance import enhance
    from sodasr_plugin.commands.export import export
    from sodasr_plugin.commands.upscale import upscale
    from sodasr_plugin.degradation.model import DEGRADATION_REGISTRY, Degradation
    from sodasr_plugin.inference.upscaler import Upscaler
    from sodasr_plugin.losses.terms import LossTerm

__version__ = "0.3.0"
__all__ = [
    "DEGRADATION_REGISTRY",
    "Degradation",
    "LossTerm",
    "SodaError",
    "Upscaler",
    "adapt",
    "enhance",
    "export",
    "upscale",
]
_MODULE_BY_NAME = {
    "DEGRADATION_REGISTRY": "degradation.model",
    "Degradation": "degradation.model",
    "LossTerm": "losses.terms",
    "Upscaler": "inference.upscaler",
}

# Apple's GPU lacks a few of the operations that training needs. Torch reads this as it is imported.
os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")

# By default an idle OpenMP thread spins for milliseconds, which starves its siblings when other processes use the CPU.
# A short spin still bridges the gap between two operations. The runtimes read these as torch is imported.
if not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"}:
    os.environ.update(GOMP_SPINCOUNT="5000", KMP_BLOCKTIME="1")


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module(f"sodasr_plugin.{_MODULE_BY_NAME.get(name, f'commands.{name}')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if "basicsr" in sys.modules:
    importlib.import_module("sodasr_plugin.plugin")
else:
    sodasr_hook.install()
