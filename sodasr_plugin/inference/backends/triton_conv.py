"""The GPU's fused 3x3 convolution, in Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

CHANNEL_BLOCK = 32
_HOPPER_SHARED_MEMORY_BYTES = 200_000


@triton.jit
def _load_row(
    pointers: tl.tensor,
    y: tl.tensor,
    height: tl.tensor,
    row_stride: tl.tensor,
    mask: tl.tensor,
    UPSAMPLING: tl.constexpr,
) -> tl.tensor:
    rows = y + tl.zeros(mask.shape, tl.int32)  # Triton's interpreter cannot broadcast a scalar comparison.
    return tl.load(pointers + (y // UPSAMPLING) * row_stride, mask & (rows >= 0) & (rows < height), 0.0)


@triton.jit
def _store_row(
    value: tl.tensor,
    slope: tl.tensor,
    target: tl.tensor,
    residual: tl.tensor,
    skip: tl.tensor,
    offsets: tl.tensor,
    y: tl.tensor,
    height: tl.tensor,
    row_stride: tl.tensor,
    mask: tl.tensor,
    residual_scale: tl.tensor,
    SUM_COUNT: tl.constexpr,
) -> None:
    offsets += y * row_stride
    mask &= y + tl.zeros(mask.shape, tl.int32) < height
    if SUM_COUNT == 0:
        value = tl.where(value > 0, value, value * slope)
    else:
        value = value * residual_scale + tl.load(residual + offsets, mask)
    if SUM_COUNT == 2:
        value = value * residual_scale + tl.load(skip + offsets, mask)
    tl.store(target + offsets, value.to(tl.float16), mask)


@triton.jit(do_not_specialize=["height", "width", "step_count"])
def _convolve_rows(
    source: tl.tensor,
    weight: tl.tensor,
    bias_and_slope: tl.tensor,
    target: tl.tensor,
    residual: tl.tensor,
    skip: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    step_count: tl.tensor,
    residual_scale: tl.tensor,
    SOURCE_STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    SUM_COUNT: tl.constexpr,
    UPSAMPLING: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Compute 2 or 4 rows of BLOCK_WIDTH output pixels. Each input row is loaded once for all its vertical taps."""
    x = tl.program_id(0) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    y = tl.program_id(1) * ROW_COUNT
    k = tl.arange(0, K)
    n = tl.arange(0, OUT_CHANNELS)
    stride = width // UPSAMPLING * SOURCE_STRIDE
    sum0 = tl.zeros((BLOCK_WIDTH, OUT_CHANNELS), tl.float32)
    sum1 = tl.zeros((BLOCK_WIDTH, OUT_CHANNELS), tl.float32)
    sum2 = tl.zeros((BLOCK_WIDTH, OUT_CHANNELS), tl.float32)
    sum3 = tl.zeros((BLOCK_WIDTH, OUT_CHANNELS), tl.float32)
    for step in range(step_count):  # Over channel blocks and horizontal taps.
        columns = x + step % 3 - 1
        mask = ((columns >= 0) & (columns < width))[:, None]
        inputs = source + (columns // UPSAMPLING)[:, None] * SOURCE_STRIDE + step // 3 * K + k[None, :]
        taps = weight + step * (3 * K * OUT_CHANNELS) + k[:, None] + n[None, :] * K
        tap0 = tl.load(taps)
        tap1 = tl.load(taps + K * OUT_CHANNELS)
        tap2 = tl.load(taps + 2 * K * OUT_CHANNELS)
        row0 = _load_row(inputs, y - 1, height, stride, mask, UPSAMPLING)
        row1 = _load_row(inputs, y, height, stride, mask, UPSAMPLING)
        row2 = _load_row(inputs, y + 1, height, stride, mask, UPSAMPLING)
        row3 = _load_row(inputs, y + 2, height, stride, mask, UPSAMPLING)
        sum0 = tl.dot(row2, tap2, tl.dot(row1, tap1, tl.dot(row0, tap0, sum0)))
        sum1 = tl.dot(row3, tap2, tl.dot(row2, tap1, tl.dot(row1, tap0, sum1)))
        if ROW_COUNT == 4:
            row4 = _load_row(inputs, y + 3, height, stride, mask, UPSAMPLING)
            row5 = _load_row(inputs, y + 4, height, stride, mask, UPSAMPLING)
            sum2 = tl.dot(row4, tap2, tl.dot(row3, tap1, tl.dot(row2, tap0, sum2)))
            sum3 = tl.dot(row5, tap2, tl.dot(row4, tap1, tl.dot(row3, tap0, sum3)))
    bias = tl.load(bias_and_slope + n)[None, :]
    slope = tl.load(bias_and_slope + OUT_CHANNELS + n)[None, :]
    offsets = x[:, None] * TARGET_STRIDE + n[None, :]
    inside = (x < width)[:, None]
    stride = width * TARGET_STRIDE
    scale = residual_scale
    _store_row(sum0 + bias, slope, target, residual, skip, offsets, y, height, stride, inside, scale, SUM_COUNT)
    _store_row(sum1 + bias, slope, target, residual, skip, offsets, y + 1, height, stride, inside, scale, SUM_COUNT)
    if ROW_COUNT == 4:
        _store_row(sum2 + bias, slope, target, residual, skip, offsets, y + 2, height, stride, inside, scale, SUM_COUNT)
        _store_row(sum3 + bias, slope, target, residual, skip, offsets, y + 3, height, stride, inside, scale, SUM_COUNT)


def select_launch_config(device: torch.device) -> dict[str, Any]:
    """Return the block shape. Consumer GPUs have under half of Hopper's shared memory."""
    if device.type == "cuda":
        shared_memory_bytes = torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor
        if shared_memory_bytes > _HOPPER_SHARED_MEMORY_BYTES:
            return {"BLOCK_WIDTH": 64, "ROW_COUNT": 4, "num_warps": 4, "num_stages": 2}
    return {"BLOCK_WIDTH": 64, "ROW_COUNT": 2, "num_warps": 4, "num_stages": 2}


class TritonConv:
    """A `FusedConvolution` in fp16. The output channels are padded to a power of two."""

    dtype, channel_block = torch.float16, CHANNEL_BLOCK

    def __init__(self, convolution: Any, slope: float | Tensor = 1.0) -> None:
        self.out_channels = max(16, triton.next_power_of_2(len(convolution.weight)))
        padding = self.out_channels - len(convolution.weight)
        weight = F.pad(convolution.weight.detach(), (0, 0) * 3 + (0, padding))
        # (channel block, horizontal tap, vertical tap, output channel, channel in block)
        self.weight = weight.unflatten(1, (-1, CHANNEL_BLOCK)).permute(1, 4, 3, 0, 2).half().contiguous()
        bias = convolution.bias.detach()
        self.bias_and_slope = F.pad(torch.stack([bias, torch.zeros_like(bias) + slope]).detach(), (0, padding))
        self.launch_config = select_launch_config(bias.device)

    def __call__(
        self,
        source: Tensor,
        target: Tensor | None = None,
        residuals: tuple[Tensor, ...] = (),
        residual_scale: float = 1.0,
        upsampling: int = 1,
    ) -> Tensor:
        height, width = source.shape[1] * upsampling, source.shape[2] * upsampling
        if target is None:
            target = source.new_empty(len(source), height, width, self.out_channels)
        if height * width * max(source.stride(2) // upsampling**2, target.stride(2)) >= 2**31:
            raise torch.OutOfMemoryError("the tile exceeds the kernel's 32-bit offsets")
        config = self.launch_config
        grid = (triton.cdiv(width, config["BLOCK_WIDTH"]), triton.cdiv(height, config["ROW_COUNT"]))
        for image, output, residual, skip in zip(source, target, *(*residuals, target, target)[:2], strict=True):
            _convolve_rows[grid](
                *(image, self.weight, self.bias_and_slope, output, residual, skip),
                *(height, width, 3 * len(self.weight), residual_scale),
                *(source.stride(2), target.stride(2), self.out_channels, len(residuals), upsampling),
                K=CHANNEL_BLOCK,
                **config,
            )
        return target
