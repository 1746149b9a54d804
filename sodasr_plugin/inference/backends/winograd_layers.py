"""Layers of any network that run on the CPU's Winograd kernel."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from sodasr_plugin.inference.backends.fused_networks import FusedDenseBlocks
from sodasr_plugin.inference.backends.reparameterization import FoldedUpsampler, is_standard_3x3_conv
from sodasr_plugin.inference.backends.winograd import WinogradConv
from sodasr_plugin.networks.modules import LayerReplacement, clone_with_replaced_modules, find_layer_replacements

_MIN_PIXEL_COUNT = 200
_MIN_TRAINED_PIXEL_COUNT = 2000
"""Weights that are being trained must be transformed again in every step."""


def _can_use_kernel(features: Tensor, min_pixel_count: int = _MIN_PIXEL_COUNT) -> bool:
    is_fp32 = features.is_cpu and features.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_fp32 and features.ndim == 4 and features[:, 0].numel() >= min_pixel_count


def _convolve_batch(convolution: WinogradConv, features: Tensor, channel_count: int) -> Tensor:
    output = torch.empty(len(features), channel_count, *features.shape[2:], memory_format=torch.channels_last)
    convolution(features.permute(0, 2, 3, 1).contiguous(), output.permute(0, 2, 3, 1))
    return output


class _WinogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, _bias: Tensor, layer: WinogradConvLayer) -> Tensor:
        context.layer = layer
        context.save_for_backward(features if weight.requires_grad else None, weight)
        return _convolve_batch(layer.convolution, features, len(weight))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), (needs_input, needs_weight, needs_bias, _) = context.saved_tensors, context.needs_input_grad
        return (
            _convolve_batch(context.layer.transposed_convolution, gradient, weight.shape[1]) if needs_input else None,
            conv2d_weight(features, weight.shape, gradient, padding=1) if needs_weight else None,
            gradient.sum((0, 2, 3)) if needs_bias else None,
            None,
        )


class WinogradConvLayer(LayerReplacement):
    """The output and the input's gradient use the kernel; the weight's gradient uses direct convolution."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.convolution, self.transposed_convolution = WinogradConv(layer), WinogradConv(layer, transposed=True)

    @classmethod
    def matches_layer(cls, layer: Any) -> bool:
        return is_standard_3x3_conv(layer) and layer.in_channels % 32 == layer.out_channels % 32 == 0

    def forward(self, features: Tensor) -> Tensor:
        layer = self.layer
        is_trained = torch.is_grad_enabled() and layer.weight.requires_grad
        if not _can_use_kernel(features, _MIN_TRAINED_PIXEL_COUNT if is_trained else _MIN_PIXEL_COUNT):
            return layer(features)
        return _WinogradFunction.apply(features, layer.weight, layer.bias, self)


def replace_convolutions[Network: nn.Module](network: Network) -> Network:
    """Return a copy of `network` that shares its weights, with a `WinogradConvLayer` for each supported layer."""
    layers = dict(find_layer_replacements(network, (WinogradConvLayer,), (FoldedUpsampler,)))
    return cast(Network, clone_with_replaced_modules(network, layers)) if layers else network


class WinogradRRDB(LayerReplacement):
    """Fused where no gradient is required, as in the teacher and in frozen blocks."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._blocks = FusedDenseBlocks([layer], WinogradConv)
        self._forward_with_gradients = replace_convolutions(layer).__call__

    def forward(self, features: Tensor) -> Tensor:
        needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in (features, *self.parameters()))
        if needs_gradient or not _can_use_kernel(features):
            return self._forward_with_gradients(features)
        return self._blocks(features.permute(0, 2, 3, 1)).contiguous().permute(0, 3, 1, 2)


@torch.no_grad()
def replace_dense_blocks(network: nn.Module) -> dict[str, nn.Module]:
    """Return a `WinogradRRDB` for each RRDB, by path. Related archs have the same layers with other activations."""
    try:
        blocks = {
            name: WinogradRRDB(layer) for name, layer in network.named_modules() if type(layer).__name__ == "RRDB"
        }
    except ValueError, IndexError:
        return {}
    if not (first := next(iter(blocks.values()), None)):
        return {}
    features = torch.randn(1, first._blocks.feature_count, 15, 15, generator=torch.Generator().manual_seed(0))
    return dict(blocks) if torch.allclose(first(features), first.layer(features.clone()), atol=1e-3) else {}
