"""The computational cost of a network, per LQ pixel."""

import torch
from torch import Tensor, nn

from sodasr_plugin.networks.loader import LoadedNetwork
from sodasr_plugin.networks.properties import NetworkProperties, get_reference_patch


def count_operations_per_pixel(source: LoadedNetwork) -> float:
    return count_network_operations(source.network, source.properties)


def count_network_operations(network: nn.Module, properties: NetworkProperties) -> float:
    """Return the FLOPs of a forward pass. Attention is memory-bound, so its operations count four times."""
    from torch.utils.flop_counter import FlopCounterMode  # It imports Triton.

    image = _get_probe_input(network, properties)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(image)
    counts = counter.get_flop_counts().get("Global", {})
    return max(1, sum(count * (1 if "conv" in str(op) else 4) for op, count in counts.items())) / image[0, 0].numel()


def measure_activation_bytes_per_pixel(source: LoadedNetwork) -> float:
    """Return the bytes that a forward pass saves for the backward pass."""
    image, held = _get_probe_input(source.network, source.properties), dict[int, int]()
    weights = {weight.untyped_storage().data_ptr() for weight in source.network.parameters()}

    def record_tensor(tensor: Tensor) -> Tensor:
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        source.network(image)
    return max(1, sum(size for address, size in held.items() if address not in weights)) / image[0, 0].numel()


def _get_probe_input(network: nn.Module, properties: NetworkProperties) -> Tensor:
    return get_reference_patch(properties, next(network.parameters()).device, 16)
