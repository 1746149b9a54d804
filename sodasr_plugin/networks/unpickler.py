"""An allowlist unpickler for the checkpoint format of torch 1.5 and earlier, which `weights_only=True` rejects.

This module is passed to `torch.load` as `pickle_module`, which requires the names `Unpickler` and `load`.
"""

import pickle
import re
from collections import OrderedDict
from typing import Any, BinaryIO

import torch
from torch import Tensor

_LEGACY_HEADER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


class PlaceholderObject:
    """Replaces an object that a training script saved beside the weights. It discards its arguments and state."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass

    def __setitem__(self, *_: Any) -> None:
        pass

    def extend(self, _: Any) -> None:
        pass


def _create_mapping(_: type, items: Any = None, *__: Any) -> OrderedDict:
    """Python 2 pickles an OrderedDict's items as a constructor argument; Python 3 sets them afterwards."""
    return OrderedDict(items if isinstance(items, list) else ())


def create_placeholder_type(qualified_name: str) -> type:
    """Return a new, harmless class to unpickle in place of `qualified_name`. Dict subclasses keep their items."""
    if re.search("dict|munch", qualified_name, re.IGNORECASE):
        return type("Mapping", (), {"__new__": _create_mapping})
    return type("PlaceholderObject", (PlaceholderObject,), {})


def is_legacy_format(file: BinaryIO) -> bool:
    """Return whether `file` starts with the legacy format's magic number. Rewinds `file`."""
    header = file.read(len(_LEGACY_HEADER))
    file.seek(0)
    return header == _LEGACY_HEADER


def _rebuild_tensor(storage: Any, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> Tensor:
    """Return a bounds-checked view of `storage`, ignoring the stored backward hooks."""
    return torch.empty(0, dtype=storage.dtype).set_(storage._untyped_storage).as_strided(size, stride, offset)


def _rebuild_parameter(tensor: Tensor, *_: Any) -> Tensor:
    return tensor


_ALLOWLIST = {
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": _rebuild_parameter,
    "torch.nn.parameter.Parameter": _rebuild_parameter,
}


class Unpickler(pickle.Unpickler):
    """Resolves each global to an `_ALLOWLIST` function or to a placeholder. It never imports a module."""

    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWLIST.get(f"{module}.{name}") or create_placeholder_type(f"{module}.{name}")

    def load(self) -> Any:
        load_storage = self.persistent_load
        # For a "module" id, torch would compare the class with stored source code and might write a patch file.
        self.persistent_load = lambda key: load_storage(key) if key[0] in ("storage", b"storage") else key[1]  # type: ignore[method-assign]
        return super().load()


def load(file: BinaryIO, **arguments: Any) -> Any:
    return Unpickler(file, **arguments).load()
