"""Faster CPU implementations of common layers, substituted in a copy of a network if its output stays the same."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sodasr_plugin.image_ops import compute_psnr
from sodasr_plugin.inference.backends.attention import LinearAttention, RectangleAttention, SwinAttention
from sodasr_plugin.inference.backends.fused_networks import FUSED_NETWORKS
from sodasr_plugin.inference.backends.winograd import WinogradConv
from sodasr_plugin.inference.backends.winograd_layers import WinogradConvLayer
from sodasr_plugin.inference.wrapper import NetworkWrapper
from sodasr_plugin.networks.modules import LayerReplacement, find_layer_replacements
from sodasr_plugin.networks.properties import NetworkProperties, get_reference_patch

_MIN_AGREEMENT_DB = 70
_CACHED_PIXELS = 4096


class ChannelNorm(LayerReplacement):
    """One fused kernel for the layer norm that Restormer and CRAFT compute in five."""

    name, required_attributes = "WithBias_LayerNorm", ("weight", "bias")

    def forward(self, features: Tensor) -> Tensor:
        return F.layer_norm(features, self.layer.weight.shape, self.layer.weight, self.layer.bias)


class ChunkedMlp(LayerReplacement):
    """Processes a few thousand pixels at a time, so that the wide hidden layer stays in the cache."""

    name, required_attributes = "Mlp", ("fc1", "fc2")

    @classmethod
    def matches_layer(cls, layer: nn.Module) -> bool:
        return super().matches_layer(layer) and not any(isinstance(part, nn.Conv2d) for part in layer.modules())

    def forward(self, tokens: Tensor) -> Tensor:
        chunks = tokens.reshape(1, -1, tokens.shape[-1]).split(_CACHED_PIXELS, 1)
        return torch.cat([self.layer(chunk) for chunk in chunks], 1).view(*tokens.shape[:-1], -1)


class ChunkedGatedFeedForward(LayerReplacement):
    """`ChunkedMlp` for Restormer's gated feed-forward layer, with its channel count padded to a multiple of 8."""

    name, required_attributes = "FeedForward", ("project_in", "dwconv", "project_out")

    def forward(self, features: Tensor) -> Tensor:
        layer, height = self.layer, features.shape[2]
        remainder = -layer.project_out.in_channels % 8
        widen = F.pad(layer.project_in.weight.flatten(1).unflatten(0, (2, -1)), (0, 0, 0, remainder))
        local = F.pad(layer.dwconv.weight.unflatten(0, (2, -1)), (0, 0) * 3 + (0, remainder))
        narrow = F.pad(layer.project_out.weight.flatten(1), (0, remainder))
        rows, strips = max(16, _CACHED_PIXELS // features.shape[3]), []
        for top in range(0, height, rows):
            above = min(top, 1)
            strip = features[:, :, top - above : top + rows + 1].permute(0, 2, 3, 1)
            gate, value = (
                F.conv2d(F.linear(strip, first).permute(0, 3, 1, 2), second, padding=1, groups=len(second))
                for first, second in zip(widen, local, strict=True)
            )
            strips.append(F.linear((F.gelu(gate) * value)[:, :, above : above + rows].permute(0, 2, 3, 1), narrow))
        return torch.cat(strips, 1).permute(0, 3, 1, 2)


@torch.no_grad()
def optimize_for_cpu(wrapper: NetworkWrapper) -> NetworkWrapper:
    """Return `wrapper`, or a copy with faster layers for CPU inference. The choice never depends on a timing."""
    if wrapper.device.type != "cpu":
        return wrapper
    kinds = (SwinAttention, RectangleAttention, LinearAttention, ChannelNorm, ChunkedMlp, ChunkedGatedFeedForward)
    return _try_replacements(wrapper, lambda: dict(find_layer_replacements(wrapper.optimized_network, kinds)))


@torch.no_grad()
def build_fused_wrapper(network: nn.Module, properties: NetworkProperties) -> NetworkWrapper | None:
    """Return the fused fp32 implementation of a CPU network, if it has one."""
    if not (network_type := FUSED_NETWORKS.get(type(network).__name__)):
        return None
    eager = NetworkWrapper(network, properties, "fp32", reparameterize=False)
    fused = _try_replacements(eager, lambda: {"": network_type(network, WinogradConv)})
    return None if fused is eager else fused


def suits_winograd(network: nn.Module) -> bool:
    """Return whether the Winograd kernel supports the layers that hold most of `network`'s weights."""
    layers = [layer for layer in network.modules() if WinogradConvLayer.matches_layer(layer)]
    supported_count = sum(weight.numel() for layer in layers for weight in layer.parameters())
    return supported_count > 0.8 * sum(weight.numel() for weight in network.parameters())


def _try_replacements(wrapper: NetworkWrapper, build_layers: Callable[[], Mapping[str, nn.Module]]) -> NetworkWrapper:
    """Return a copy of `wrapper` with the built layers if its output is the same, and otherwise `wrapper`."""
    lq = get_reference_patch(wrapper.properties, wrapper.device, 16)
    try:
        if not (layers := build_layers()):
            return wrapper
        optimized, min_psnr = wrapper.replace_layers(layers), 50 if wrapper.autocast_dtype else _MIN_AGREEMENT_DB
        reference = wrapper.replace_layers({"": wrapper.network})
        return optimized if compute_psnr(optimized(lq), reference(lq)) > min_psnr else wrapper
    except RuntimeError, TypeError, AttributeError, ValueError:  # A layer of the same name, with other arguments.
        return wrapper
