"""Resolving the class that a `network_g` config names."""

import builtins
import importlib.util
import runpy
import sys
from collections.abc import Mapping
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sodasr_plugin.degradation.model import DEGRADATION_REGISTRY
from sodasr_plugin.errors import SodaError, format_error

_STOCK_ARCH_FILES = {
    "RCAN": "rcan_arch",
    "EDSR": "edsr_arch",
    "MSRResNet": "srresnet_arch",
    "RRDBNet": "rrdbnet_arch",
    "SRVGGNetCompact": "srvgg_arch",
    "ECBSR": "ecbsr_arch",
    "SwinIR": "swinir_arch",
}


def get_arch_registry(config: Mapping[str, Any]) -> Any:
    """Return BasicSR's arch registry or, if BasicSR is not imported, a dict with just the required stock arch."""
    name = config.get("type")
    if "basicsr" not in sys.modules and isinstance(name, str) and name in _STOCK_ARCH_FILES:
        return {name: getattr(_load_standalone_module(_STOCK_ARCH_FILES[name]), name)}
    from basicsr.utils.registry import ARCH_REGISTRY

    return ARCH_REGISTRY


@cache
def load_extension_file(path: Path) -> tuple[str, ...]:
    """Run a user's Python file once, for the components that it registers. Returns the names of its archs."""
    from basicsr.utils import registry

    def list_registered_names() -> set[str]:
        registries = (registry.ARCH_REGISTRY, registry.LOSS_REGISTRY, registry.METRIC_REGISTRY, DEGRADATION_REGISTRY)
        return {name for entries in registries for name in list(entries.keys())}

    names_before = list_registered_names()
    sys.path.append(str(path.parent))  # For the modules beside it.
    try:
        runpy.run_path(str(path), run_name=f"sodasr_arch_{path.stem}")
    except Exception as error:  # The user's code may raise anything.
        raise SodaError(f"--arch: {path} failed with {type(error).__name__}: {format_error(error)}") from None
    if not (new_names := list_registered_names() - names_before):
        raise SodaError(f"--arch: {path} registers nothing; decorate a class, as with @ARCH_REGISTRY.register()")
    return tuple(name for name in sorted(new_names) if name in registry.ARCH_REGISTRY)


@cache
def _load_standalone_module(file: str) -> SimpleNamespace:
    """Execute one of BasicSR's arch files without `import basicsr`, which takes longer than upscaling a small image."""
    spec = importlib.util.find_spec("basicsr")
    assert spec and spec.origin
    code = SourceFileLoader(file, str(Path(spec.origin).parent / f"archs/{file}.py")).get_code(file)
    names = {
        "__name__": f"basicsr.archs.{file}",
        "__builtins__": vars(builtins) | {"__import__": _import_without_basicsr},
    }
    assert code
    exec(code, names)
    return SimpleNamespace(**names)


def _import_without_basicsr(
    name: str, scope: Any = None, local: Any = None, requested: Any = (), level: int = 0
) -> Any:
    if name.endswith("arch_util"):
        return _load_standalone_module("arch_util")
    if name == "basicsr.utils.registry":
        return SimpleNamespace(ARCH_REGISTRY=SimpleNamespace(register=lambda **_: lambda arch: arch))
    if name.partition(".")[0] in ("basicsr", "torchvision", "distutils"):  # Only the video archs use these.
        return SimpleNamespace(**dict.fromkeys(requested or (), object))
    return __import__(name, scope, local, requested, level)
