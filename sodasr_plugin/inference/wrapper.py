"""Running any network on inputs of any size, in the precision and memory layout that suit the device."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch
from torch import Tensor, nn

from sodasr_plugin.devices import disable_tf32, has_fast_bf16
from sodasr_plugin.image_ops import compute_psnr, pad_symmetric
from sodasr_plugin.inference.backends.reparameterization import fold_upsampler
from sodasr_plugin.inference.backends.winograd_layers import replace_convolutions, replace_dense_blocks
from sodasr_plugin.networks.modules import clone_with_replaced_modules
from sodasr_plugin.networks.properties import NetworkProperties, get_reference_patch

Precision = Literal["auto", "fp32", "bf16"]

_MIN_AGREEMENT_DB = 50
"""bf16 is used only if its output is this close to fp32's, which changes a 30 dB score by under 0.05 dB."""
_MIN_FOLDED_AGREEMENT_DB = 60


@torch.no_grad()
@disable_tf32()
def move_to_device(network: nn.Module, properties: NetworkProperties, device: torch.device) -> nn.Module:
    """Move `network` to `device`, with its convolutions in channels-last layout if it supports that."""
    convolutions = nn.ModuleList(module for module in network.to(device).modules() if isinstance(module, nn.Conv2d))
    lq = get_reference_patch(properties, device, 16)
    expected = network(lq.clone())
    convolutions.to(memory_format=torch.channels_last)
    if not _matches_output(network, lq.clone(memory_format=torch.channels_last), expected):
        convolutions.to(memory_format=torch.contiguous_format)
    return network


def _matches_output(network: nn.Module, lq: Tensor, expected: Tensor, min_psnr: float = _MIN_AGREEMENT_DB) -> bool:
    try:
        return compute_psnr(network(lq), expected) > min_psnr
    except RuntimeError, AttributeError:  # It needs a contiguous tensor, a bf16 kernel, or a replaced layer's weights.
        return False


@torch.no_grad()
def _reparameterize_for_cpu(network: nn.Module, properties: NetworkProperties) -> nn.Module:
    """Return the same function with fewer multiplications. On a GPU, the extra kernel launches would cost more."""
    blocks = replace_dense_blocks(network)
    network = clone_with_replaced_modules(network, blocks) if blocks else network
    lq = get_reference_patch(properties, torch.device("cpu"), 16)
    for transform in (fold_upsampler, replace_convolutions):
        with torch.random.fork_rng(devices=[]):  # WAT's dropout must not consume the run's random numbers.
            candidate = transform(network)
            if candidate is not network and _matches_output(
                candidate, lq.clone(), network(lq.clone()), _MIN_FOLDED_AGREEMENT_DB
            ):
                network = candidate
    return network


class NetworkWrapper(nn.Module):
    """Pads, casts and calls a network without modifying it. Inputs, outputs and weights are fp32."""

    def __init__(
        self,
        network: nn.Module,
        properties: NetworkProperties,
        precision: Precision = "auto",
        reparameterize: bool = True,
    ) -> None:
        super().__init__()
        self.network = network
        self.properties = properties
        self.device = next(network.parameters()).device
        should_reparameterize = reparameterize and self.device.type == "cpu"
        self.optimized_network = _reparameterize_for_cpu(network, properties) if should_reparameterize else network
        """The module that is called: `network`, or an equivalent implementation."""
        is_channels_last = any(weight.ndim == 4 and not weight.is_contiguous() for weight in network.parameters())
        self.layout = torch.channels_last if is_channels_last else torch.contiguous_format
        self.autocast_dtype: torch.dtype | None = torch.bfloat16 if precision == "bf16" else None
        if precision == "auto" and has_fast_bf16(self.device):
            with torch.no_grad(), disable_tf32():
                lq = get_reference_patch(properties, self.device)
                expected = self(lq)
                self.autocast_dtype = torch.bfloat16
                if not _matches_output(self, lq, expected):
                    self.autocast_dtype = None

    @property
    def pixels_per_pass(self) -> int:
        """A CPU is fastest while the activations of a pass fit in its cache."""
        return 20_000 if self.device.type == "cpu" else 100_000

    def predict_in_chunks(self, images: Tensor) -> Tensor:
        """Return the output for a batch of any length, in bounded memory."""
        chunk_size = max(1, self.pixels_per_pass // images[0, 0].numel())
        return torch.cat([self(chunk) for chunk in images.split(chunk_size)])

    def replace_layers(self, layers: Mapping[str, nn.Module]) -> NetworkWrapper:
        """Return a copy that calls `layers` instead of the modules at their paths. The path "" is the whole network."""
        wrapper = copy.copy(self)
        optimized_network = clone_with_replaced_modules(self.optimized_network, layers)
        wrapper._modules = self._modules | {"optimized_network": optimized_network}
        return wrapper

    def create_autocast_context(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, self.autocast_dtype) if self.autocast_dtype else nullcontext()

    def forward(self, images: Tensor) -> Tensor:
        properties, (height, width) = self.properties, images.shape[-2:]
        padded_height = properties.round_up_size(max(height, width) if properties.square else height)
        padded_width = padded_height if properties.square else properties.round_up_size(width)
        padded = pad_symmetric(images, 0, padded_height - height, 0, padded_width - width)
        # A copy, because some networks scale their input in place. It stays fp32: RCAN casts its `mean` to this dtype.
        padded = padded.clone(memory_format=self.layout)
        with self.create_autocast_context():
            outputs = [self.optimized_network(chunk) for chunk in ([padded] if properties.batches else padded.split(1))]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output[..., : height * properties.scale, : width * properties.scale].float()
