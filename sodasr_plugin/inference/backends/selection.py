"""Selecting the implementation of a network for inference. Each must match the eager fp32 output, or is not used."""

import logging
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from sodasr_plugin.devices import disable_tf32
from sodasr_plugin.image_ops import compute_psnr
from sodasr_plugin.inference.backends.cpu import build_fused_wrapper, optimize_for_cpu, suits_winograd
from sodasr_plugin.inference.backends.fused_networks import FUSED_NETWORKS
from sodasr_plugin.inference.wrapper import NetworkWrapper, Precision
from sodasr_plugin.networks.cost import count_network_operations
from sodasr_plugin.networks.properties import NetworkProperties, get_reference_patch

_MIN_AGREEMENT_DB = 50
_MIN_TRITON_OPERATIONS = 5e13
"""Below this many FLOPs in a job, importing Triton and compiling its kernels takes longer than they save."""
_MIN_COMPILE_OPERATIONS = 2e16
"""The same for `torch.compile`, which takes up to minutes."""
_TIMED_SIZE = 384
_LOG = logging.getLogger(__name__)


@torch.no_grad()
def select_backend(
    network: nn.Module, properties: NetworkProperties, precision: Precision, pixel_count: float
) -> NetworkWrapper:
    """Return a wrapper of `network`, which is on its device, for upscaling about `pixel_count` LQ pixels."""
    device = next(network.parameters()).device
    if device.type == "cpu":
        # Winograd convolution needs a fifth of the products, while bf16 without AMX only doubles their rate.
        if precision == "auto" and suits_winograd(network) and not torch.cpu._is_amx_tile_supported():
            precision = "fp32"
        fused = build_fused_wrapper(network, properties) if precision == "fp32" else None
        return fused or optimize_for_cpu(NetworkWrapper(network, properties, precision))
    reference = NetworkWrapper(network, properties, "fp32")
    if precision != "auto" or device.type != "cuda":
        return NetworkWrapper(network, properties, precision)
    lq = get_reference_patch(properties, device, 40)
    with disable_tf32():
        expected = reference(lq)
    eager = NetworkWrapper(network, properties, "fp32")
    eager.autocast_dtype = torch.float16
    if not _is_usable(lambda: compute_psnr(eager(lq), expected) > _MIN_AGREEMENT_DB):
        return NetworkWrapper(network, properties, "auto")
    operation_count = pixel_count * count_network_operations(network, properties)
    for build, min_operation_count in (
        (_build_fused, _MIN_TRITON_OPERATIONS),
        (_build_compiled, _MIN_COMPILE_OPERATIONS),
    ):
        if operation_count >= min_operation_count and (wrapper := _try_backend(build, eager, lq, expected)):
            return wrapper
    return eager


def _build_fused(eager: NetworkWrapper) -> NetworkWrapper:
    from sodasr_plugin.inference.backends.triton_conv import TritonConv

    wrapper = eager.replace_layers({"": FUSED_NETWORKS[type(eager.network).__name__](eager.network, TritonConv)})
    wrapper.autocast_dtype = None
    return wrapper


def _build_compiled(eager: NetworkWrapper) -> NetworkWrapper:
    """torch caches the compiled kernels on disk. Tiling replaces global pooling layers, which would recompile."""
    if eager.properties.global_pool_names:
        raise ValueError("the network has global pooling")
    return eager.replace_layers({"": torch.compile(eager.network, dynamic=True)})  # type: ignore[dict-item]


def _try_backend(
    build: Callable[[NetworkWrapper], NetworkWrapper], eager: NetworkWrapper, lq: Tensor, expected: Tensor
) -> NetworkWrapper | None:
    """Return the built backend if it matches `expected` and is faster than `eager` on this GPU."""
    try:
        wrapper = build(eager)
        agrees = compute_psnr(wrapper(lq), expected) > _MIN_AGREEMENT_DB
        return wrapper if agrees and _measure_seconds(wrapper) < _measure_seconds(eager) else None
    except Exception as error:  # Triton may be missing, or unable to compile for this GPU or network.
        _LOG.debug("%s is not used: %r", build.__name__, error)
        return None


def _is_usable(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except RuntimeError:  # An operation has no fp16 kernel.
        return False


def _measure_seconds(wrapper: NetworkWrapper) -> float:
    size = wrapper.properties.round_up_to_window(_TIMED_SIZE)
    lq = torch.zeros(1, wrapper.properties.channels, size, size, device=wrapper.device)
    durations = []
    for _ in range(3):
        start = time.perf_counter()
        wrapper(lq).sum().item()
        durations.append(time.perf_counter() - start)
    return min(durations)
