"""Faster CPU implementations of three kinds of window attention.

Each takes the arguments of the layer that it replaces.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from sodasr_plugin.networks.modules import LayerReplacement


class SwinAttention(LayerReplacement):
    """SwinIR's window attention as one fused call, which never stores all attention scores."""

    name = "WindowAttention"
    required_attributes = ("qkv", "proj", "scale", "relative_position_bias_table", "relative_position_index")

    def forward(self, windows: Tensor, mask: Tensor | None = None) -> Tensor:
        layer = self.layer
        bias = layer.relative_position_bias_table[layer.relative_position_index].permute(2, 0, 1).contiguous()[None]
        query, key, value = layer.qkv(windows).unflatten(2, (3, bias.shape[1], -1)).permute(2, 0, 3, 1, 4)
        bias = bias.to(query.dtype)
        mixed = F.scaled_dot_product_attention(query, key, value, bias, scale=layer.scale)
        if mask is not None and mask.shape[-1] > 1:  # Only the windows that wrap around an edge have one.
            mask = mask.repeat(len(windows) // len(mask), 1, 1)
            edge = mask[:, 0].any(1).nonzero()[:, 0]
            bias = bias + mask[edge, None].to(bias.dtype)
            mixed[edge] = F.scaled_dot_product_attention(query[edge], key[edge], value[edge], bias, scale=layer.scale)
        return layer.proj(mixed.transpose(1, 2).flatten(2))


class RectangleAttention(LayerReplacement):
    """CRAFT's rectangular window attention as one fused call."""

    name, required_attributes = "Attention_regular", ("H_sp", "W_sp", "pos", "num_heads", "scale")

    def forward(
        self, qkv: Tensor, height: int, width: int, mask: None = None, *, rpi: Tensor, rpe_biases: Tensor
    ) -> Tensor:
        layer, shape = self.layer, (self.layer.H_sp, self.layer.W_sp)
        windows = _partition_windows(qkv.flatten(0, 1).unflatten(1, (height, width)), shape)
        query, key, value = windows.unflatten(2, (layer.num_heads, -1)).transpose(1, 2).chunk(3)
        bias = layer.pos(rpe_biases)[rpi].permute(2, 0, 1).contiguous()[None].to(query.dtype)
        mixed = F.scaled_dot_product_attention(query, key, value, bias, scale=layer.scale)
        return _merge_windows(mixed.transpose(1, 2).flatten(2), shape, height, width)


class LinearAttention(LayerReplacement):
    """DCTLSA's linear attention, with one product for all heads and the projection applied to its small result."""

    name, required_attributes = "WindowAttention", ("local", "qkv", "proj", "scale", "num_heads", "window_size")

    def forward(self, features: Tensor, height: int, width: int, mask: None = None) -> Tensor:
        layer, shape = self.layer, self.layer.window_size
        local = layer.local(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) + features
        windows = _partition_windows(local, shape)
        (to_query, to_key, to_value), (query_bias, _, value_bias) = layer.qkv.weight.chunk(3), layer.qkv.bias.chunk(3)
        weights = (to_key @ windows.mT).softmax(2)  # They sum to 1, so the keys' bias drops out.
        head = torch.arange(len(to_key)) * layer.num_heads // len(to_key)
        mixing = F.linear(weights @ windows, to_value, value_bias) * ((head[:, None] == head) * layer.scale)
        mixing = mixing @ layer.proj.weight.T
        change = torch.baddbmm((query_bias @ mixing + layer.proj.bias)[:, None], windows, to_query.T @ mixing)
        return local + _merge_windows(change, shape, height, width)


def _partition_windows(images: Tensor, shape: tuple[int, int]) -> Tensor:
    """From (B, H, W, C) to (windows, pixels, C)."""
    rows, columns = shape
    cut = images.unflatten(2, (-1, columns)).unflatten(1, (-1, rows))
    return cut.transpose(2, 3).reshape(-1, rows * columns, images.shape[-1])


def _merge_windows(windows: Tensor, shape: tuple[int, int], height: int, width: int) -> Tensor:
    rows, columns = shape
    cut = windows.reshape(-1, height // rows, width // columns, rows, columns, windows.shape[-1])
    return cut.transpose(2, 3).reshape(-1, height, width, windows.shape[-1])
