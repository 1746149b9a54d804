"""Device selection, and the differences between devices."""

import ctypes
import os
import platform
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
import torch

from sodasr_plugin.errors import SodaError, format_error

Device = Literal["auto", "cpu", "cuda", "mps"]

_ALLOCATION_ERROR = re.compile(
    r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED|unable to find an engine|Invalid buffer size"
    r"|bad_alloc"
)


@dataclass(frozen=True)
class DeviceSelection:
    device: torch.device
    fallback_reason: str = ""
    """Why an installed GPU is not used."""

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"the GPU ({torch.cuda.get_device_name(self.device)})"
        threads = torch.get_num_threads()
        name = "Apple's GPU" if self.device.type == "mps" else f"the CPU ({threads} thread{'s' * (threads > 1)})"
        return f"{name}, as {self.fallback_reason}" if self.fallback_reason else name


def select_device(requested: Device) -> DeviceSelection:
    """Return the requested device. `auto` is the first of CUDA, MPS and the CPU that can run a convolution."""
    if requested == "cpu":
        return DeviceSelection(torch.device("cpu"))
    present: dict[str, Callable[[], bool]] = {
        "cuda": lambda: torch.cuda.device_count() > 0,
        "mps": torch.backends.mps.is_available,
    }
    error_message = ""
    for kind in present if requested == "auto" else [requested]:
        if present[kind]() and not (error_message := _probe_device(kind)):
            return DeviceSelection(torch.device(kind))
    if requested != "auto":
        raise SodaError(f"--device {requested}: {error_message or 'there is no such GPU that torch can use'}")
    return DeviceSelection(torch.device("cpu"), error_message)


def _probe_device(kind: str) -> str:
    """Return an error message if a convolution fails, as it does with an old driver or missing kernels."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if kind == "cuda" and "LOCAL_RANK" in os.environ:  # Otherwise every rank creates a context on GPU 0.
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            ones = torch.ones(1, 1, 3, 3, device=kind)
            torch.nn.functional.conv2d(ones, ones).item()
    except (RuntimeError, AssertionError) as error:
        return f"the GPU does not work with this torch ({format_error(error)})"
    return ""


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether the device multiplies bf16 natively. Emulation is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def get_device_memory(device: torch.device) -> int:
    """Return a GPU's total memory in bytes, which unlike its free memory is the same in every run."""
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else torch.mps.recommended_max_memory()


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure. Most backends report one only in the message."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_ALLOCATION_ERROR.search(str(error)))


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute fp32 in full precision on every backend. TF32's rounding exceeds the differences that probes measure."""
    cudnn, mkldnn = cast(Any, torch.backends.cudnn), cast(Any, torch.backends.mkldnn)
    backends: tuple[Any, ...] = (cudnn.conv, torch.backends.cuda.matmul, mkldnn.conv, mkldnn.matmul)
    previous_precisions = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, previous_precisions, strict=True):
            backend.fp32_precision = precision


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore the random generators and `cudnn.benchmark`, which BasicSR's training script sets."""
    python_state, numpy_state, benchmark = random.getstate(), np.random.get_state(), torch.backends.cudnn.benchmark
    try:
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.backends.cudnn.benchmark = benchmark


def disable_heap_trimming() -> None:
    """Stop glibc from returning each layer's freed activations to the OS, which the next layer would fault in again."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 2**30)
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(top_pad, 2**26)
