"""The upsampler of EDSR, RCAN and similar networks, re-parameterized as one convolution.

It has no activation, so its convolutions and pixel shuffles compose. That avoids the wide features at 2x and 4x the
LQ size, which are most of a small network's cost. It serves both training and inference.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sodasr_plugin.networks.modules import clone_with_replaced_modules


def is_standard_3x3_conv(layer: nn.Module | None) -> bool:
    if type(layer) is not nn.Conv2d or layer.bias is None:
        return False
    shape = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
    return shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")


class FoldedUpsampler(nn.Module):
    """Has the output and gradients of `layers`: convolutions with a pixel shuffle between each two."""

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers: Any = nn.Sequential(*layers)
        self.scale = math.prod(layer.upscale_factor for layer in layers if isinstance(layer, nn.PixelShuffle))

    def forward(self, features: Tensor) -> Tensor:
        if min(features.shape[-2:]) < 12:
            return self.layers(features)
        with torch.autocast(features.device.type, enabled=False):
            weight, bias = self._compose_kernel()
        output = F.pixel_shuffle(F.conv2d(features, weight, bias, padding=weight.shape[-1] // 2), self.scale)
        border = self.scale - 1  # In this border, each layer's zero padding differs from the composed kernel's.
        for dim in (2, 3):
            first, last = self._compute_borders(features, dim, border).chunk(2, dim)
            output.narrow(dim, 0, border).copy_(first)
            output.narrow(dim, -border, border).copy_(last)
        return output

    def _compose_kernel(self) -> tuple[Tensor, Tensor]:
        """Compose the layers from last to first into one weight and bias."""
        *earlier, last = self.layers
        weight, bias, scale = last.weight, last.bias, 1
        for convolution, shuffle in reversed(list(zip(earlier[::2], earlier[1::2], strict=True))):
            step, radius = shuffle.upscale_factor, weight.shape[-1] // 2
            margin = -radius % step
            shifted = torch.stack([
                F.pad(weight, (margin + x, margin + step - 1 - x, margin + y, margin + step - 1 - y))
                for y in range(step) for x in range(step)
            ])  # fmt: skip
            shifted = shifted.view(step, step, -1, scale, scale, *shifted.shape[2:]).permute(2, 0, 3, 1, 4, 5, 6, 7)
            unshuffled = F.pixel_unshuffle(shifted.flatten(0, 4), step)
            bias = bias.view(-1, 1, scale, 1, scale).expand(-1, step, -1, step, -1).flatten()
            bias = bias + unshuffled.sum((2, 3)) @ convolution.bias
            weight, scale = F.conv_transpose2d(unshuffled, convolution.weight), scale * step
        return weight, bias

    def _compute_borders(self, features: Tensor, dim: int, border: int) -> Tensor:
        """Return the first and last `border` rows or columns of the output, from the minimal input of each layer."""
        needs = [border]
        for layer in reversed(self.layers):
            needs.insert(
                0, -(-needs[0] // layer.upscale_factor) if isinstance(layer, nn.PixelShuffle) else needs[0] + 1
            )
        for layer, need in zip((*self.layers, nn.Identity()), needs, strict=True):
            if features.shape[dim] > 2 * need:
                features = torch.cat([features.narrow(dim, 0, need), features.narrow(dim, -need, need)], dim)
            features = layer(features)
        return features


def fold_upsampler(network: nn.Module) -> nn.Module:
    """Return a clone with a `FoldedUpsampler` if the layers have BasicSR's names. The caller verifies its output."""
    upsample = getattr(network, "upsample", None)
    if not isinstance(upsample, nn.Sequential) or not len(upsample) or len(upsample) % 2:
        return network
    layers: list = [*upsample, getattr(network, "conv_last", None)]
    if all(map(is_standard_3x3_conv, layers[::2])) and all(type(layer) is nn.PixelShuffle for layer in layers[1::2]):
        return clone_with_replaced_modules(network, {"upsample": FoldedUpsampler(layers), "conv_last": nn.Identity()})
    return network
