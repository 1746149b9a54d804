"""BasicSR's RRDBNet and SRVGGNetCompact for inference, on a fused convolution: Triton's or the CPU's Winograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sodasr_plugin.inference.backends.reparameterization import is_standard_3x3_conv

_LEAKY_RELU_SLOPE = 0.2
_RESIDUAL_SCALE = 0.2
_SUPPORTED_CHANNEL_COUNTS = (32, 64)


class _Weights(NamedTuple):
    weight: Tensor
    bias: Tensor


class FusedConvolution(Protocol):
    """A 3x3 convolution and a PReLU with `slope`, on (B, H, W, C) tensors. Output channels may be padded."""

    dtype: torch.dtype
    channel_block: int
    """The input channel count must be a multiple of this."""

    def __init__(self, convolution: Any, slope: float | Tensor = 1.0) -> None: ...

    def __call__(
        self,
        source: Tensor,
        target: Tensor | None = None,
        residuals: tuple[Tensor, ...] = (),
        residual_scale: float = 1.0,
        upsampling: int = 1,
    ) -> Tensor:
        """Convolve the first channels of `source`, after nearest-neighbor `upsampling`, into those of `target`.

        Both may be channel slices of larger buffers. For each of up to two `residuals`, which have `target`'s strides,
        the value becomes value * residual_scale + residual; `slope` must then be 1.
        """


class _ImageConvolution:
    """A network's first layer. The image is padded to the channel count that the kernel needs."""

    def __init__(self, convolution: Any, slope: float | Tensor, convolution_type: type[FusedConvolution]) -> None:
        self._padding, self._dtype = -convolution.in_channels % convolution_type.channel_block, convolution_type.dtype
        weight = F.pad(convolution.weight, (0, 0, 0, 0, 0, self._padding))
        self._layer = convolution_type(_Weights(weight, convolution.bias), slope)

    def __call__(self, lq: Tensor) -> Tensor:
        return self._layer(F.pad(lq.permute(0, 2, 3, 1).to(self._dtype), (0, self._padding)).contiguous())


def _check_layers(layers: Sequence[nn.Module], *channel_counts: int) -> None:
    if not (all(map(is_standard_3x3_conv, layers)) and set(channel_counts) <= set(_SUPPORTED_CHANNEL_COUNTS)):
        raise ValueError(f"the fused kernels need plain 3x3 convolutions of 32 or 64 channels, not {channel_counts}")


class FusedSRVGGNet(nn.Module):
    def __init__(self, network: Any, convolution_type: type[FusedConvolution]) -> None:
        super().__init__()
        first, *hidden, last = network.body[::2]
        _check_layers(network.body[::2], first.out_channels)
        slopes = [getattr(layer, "weight", getattr(layer, "negative_slope", 0.0)) for layer in network.body[1::2]]
        self.scale, self.first_layer = network.upscale, _ImageConvolution(first, slopes[0], convolution_type)
        self.hidden_layers = [convolution_type(layer, slope) for layer, slope in zip(hidden, slopes[1:], strict=True)]
        # With the color as the fastest axis, the pixel shuffle moves contiguous runs.
        order = torch.arange(last.out_channels, device=last.bias.device).view(-1, self.scale**2).T.flatten()
        self.last_layer = convolution_type(_Weights(last.weight[order], last.bias[order]))

    def forward(self, lq: Tensor) -> Tensor:
        features = self.first_layer(lq)
        spare = torch.empty_like(features)
        for layer in self.hidden_layers:
            features, spare = layer(features, spare), features
        (count, channels, height, width), scale = lq.shape, self.scale
        residual = self.last_layer(features)[..., : channels * scale**2].unflatten(3, (scale, -1)).transpose(2, 3)
        sr = lq.new_empty(count, height, scale, width, scale * channels)
        torch.add(residual, lq.permute(0, 2, 3, 1).repeat(1, 1, 1, scale)[:, :, None], out=sr)
        return sr.view(count, height * scale, width * scale, channels).permute(0, 3, 1, 2)


class FusedDenseBlocks:
    """A sequence of RRDBs without concatenation: each convolution appends its output to its dense block's buffer."""

    def __init__(self, rrdbs: Sequence[nn.Module], convolution_type: type[FusedConvolution]) -> None:
        layers = [layer for rrdb in rrdbs for layer in rrdb.modules() if isinstance(layer, nn.Conv2d)]
        self.feature_count, self.growth = width, growth = layers[0].in_channels, layers[0].out_channels
        _check_layers(layers, width, growth)
        expected = [(width + index * growth, growth if index < 4 else width) for index in range(5)] * 3 * len(rrdbs)
        if [(layer.in_channels, layer.out_channels) for layer in layers] != expected:
            raise ValueError("an RRDB has three dense blocks of five convolutions")
        self.layers = [
            convolution_type(layer, _LEAKY_RELU_SLOPE if i % 5 < 4 else 1.0) for i, layer in enumerate(layers)
        ]

    def __call__(self, features: Tensor) -> Tensor:
        """Map (B, H, W, C) features to a view of the same shape."""
        buffers = [features.new_empty(*features.shape[:3], self.feature_count + 4 * self.growth) for _ in range(4)]
        buffers[0][..., : self.feature_count] = features
        for index in range(len(self.layers) // 5):
            source, target = buffers[index % 4], buffers[(index + 1) % 4]
            for position, layer in enumerate(self.layers[5 * index : 5 * index + 4]):
                layer(source, source[..., self.feature_count + position * self.growth :])
            residuals = (source, buffers[(index - 2) % 4]) if index % 3 == 2 else (source,)
            self.layers[5 * index + 4](source, target, residuals, _RESIDUAL_SCALE)
        return target[..., : self.feature_count]


class FusedRRDBNet(nn.Module):
    def __init__(self, network: Any, convolution_type: type[FusedConvolution]) -> None:
        super().__init__()
        self.network = network
        self.conv_first = _ImageConvolution(network.conv_first, 1.0, convolution_type)
        self.dense_blocks = FusedDenseBlocks(network.body, convolution_type)
        self.conv_body, self.conv_last = convolution_type(network.conv_body), convolution_type(network.conv_last)
        self.conv_up1, self.conv_up2, self.conv_hr = (
            convolution_type(layer, _LEAKY_RELU_SLOPE)
            for layer in (network.conv_up1, network.conv_up2, network.conv_hr)
        )

    def forward(self, lq: Tensor) -> Tensor:
        if self.network.scale in (1, 2):
            lq = F.pixel_unshuffle(lq, 4 // self.network.scale)
        shallow = self.conv_first(lq)
        features = self.conv_body(self.dense_blocks(shallow), residuals=(shallow,))
        features = self.conv_up2(self.conv_up1(features, upsampling=2), upsampling=2)
        features = self.conv_hr(features)
        return self.conv_last(features)[..., : self.network.conv_last.out_channels].float().permute(0, 3, 1, 2)


FUSED_NETWORKS = {"SRVGGNetCompact": FusedSRVGGNet, "RRDBNet": FusedRRDBNet}
