"""Replaying a network's passes as CUDA graphs. On small patches, kernel launches take longer than the kernels."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sodasr_plugin.image_ops import compute_psnr

_MIN_AGREEMENT_DB = 50
_LOG = logging.getLogger(__name__)


class GraphedNetwork:
    """Calls `network`, through a CUDA graph for the first input shape that it receives.

    The graph reads the weights in place, and includes the backward pass if gradients are enabled at the first call.
    `network` must draw no random numbers. If capture fails or changes the output, every call is eager.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._signature: tuple[torch.Size, bool] | None = None
        self._replay: Callable[[Tensor], Tensor] | None = None

    @property
    def is_captured(self) -> bool:
        return self._replay is not None

    def __call__(self, images: Tensor) -> Tensor:
        signature = (images.shape, torch.is_grad_enabled())
        if self._signature is None and images.is_cuda:
            self._signature, self._replay = signature, self._capture_graph(images)
        # A second replay would overwrite the gradient buffers of an earlier micro-batch.
        is_accumulating = torch.is_grad_enabled() and any(parameter.grad is not None for parameter in self._trainable)
        if self._replay and signature == self._signature and not is_accumulating:
            return self._replay(images).clone()
        return self._network(images)

    def _capture_graph(self, images: Tensor) -> Callable[[Tensor], Tensor] | None:
        replay: Any
        try:
            _check_for_synchronization(self._network, images)
            if torch.is_grad_enabled():
                # It replaces the `forward` of the module that it is given, so it gets a container.
                container, sample = nn.Sequential(self._network), (torch.zeros_like(images),)
                replay = torch.cuda.make_graphed_callables(container, sample, allow_unused_input=True)
            else:
                replay = _capture_forward_pass(self._network, torch.zeros_like(images))
            with torch.no_grad():
                return replay if compute_psnr(replay(images), self._network(images)) > _MIN_AGREEMENT_DB else None
        except RuntimeError as error:  # The network synchronizes or copies from the CPU, or memory ran out.
            _LOG.debug("CUDA graph capture failed: %r", error)
            return None


@torch.no_grad()
def _check_for_synchronization(network: nn.Module, images: Tensor) -> None:
    """Raise `RuntimeError` if `network` waits for the GPU. A failed capture would leave CUDA's generator unusable."""
    network(images)  # It may move constants to the GPU once, and cuDNN selects its algorithms.
    previous_mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        network(images)
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def _capture_forward_pass(network: nn.Module, static_input: Tensor) -> Callable[[Tensor], Tensor]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        static_output = network(static_input)

    def replay_graph(images: Tensor) -> Tensor:
        static_input.copy_(images)
        graph.replay()
        return static_output

    return replay_graph
