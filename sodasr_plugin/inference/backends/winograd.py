"""The CPU's fused convolution: preparing the arguments of the Winograd kernel, and running it on a thread pool."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_POINTS = torch.tensor([1, -1, 2, -2, 0.5, -0.5], dtype=torch.float64)
_POINT_WEIGHTS = torch.tensor([-2 / 9, 1 / 90, 32 / 45], dtype=torch.float64).repeat_interleave(2)
_LINE_TRANSFORM = torch.cat(
    [torch.eye(3)[:1], torch.linalg.vander(_POINTS, N=3) * _POINT_WEIGHTS[:, None], torch.eye(3)[2:]]
)
_KERNEL_TRANSFORM = torch.kron(_LINE_TRANSFORM, _LINE_TRANSFORM).float()
"""From the 9 taps to the 64 points, both in column-major order."""


@cache
def _get_thread_pool(_process_id: int) -> ThreadPoolExecutor:
    """A forked process needs its own pool."""
    return ThreadPoolExecutor(os.cpu_count(), "winograd")


@lru_cache(maxsize=8)
def _build_pixel_indices(count: int, height: int, width: int, upsampling: int) -> tuple[Tensor, Tensor]:
    """Return `source_indices` and `target_indices` for `count` source images of this size."""
    source = torch.arange(count * height * width).view(count, height, width)
    source = source.repeat_interleave(upsampling, 1).repeat_interleave(upsampling, 2)
    tables = []
    for indices, margin in ((source, 1), (torch.arange(source.numel()).view_as(source), 0)):
        bottom, right = (-length % 6 + margin for length in indices.shape[1:])
        padded, size = F.pad(indices, (margin, right, margin, bottom), value=-1), 6 + 2 * margin
        tables.append(padded.unfold(1, size, 6).unfold(2, size, 6).reshape(-1, size**2))
    return F.pad(tables[0], (0, 0, 0, 1)), tables[1].contiguous()


class _ThreadState(threading.local):
    workspace = torch.zeros(0, dtype=torch.uint8)

    def get_workspace(self, byte_count: int, zero_count: int) -> int:
        if len(self.workspace) < byte_count:
            self.workspace = torch.zeros(byte_count, dtype=torch.uint8)
        ctypes.memset(self.workspace.data_ptr(), 0, zero_count)
        return self.workspace.data_ptr()


_THREAD_STATE = _ThreadState()


def _get_version(value: float | Tensor) -> int:
    """A tensor that was created under `torch.inference_mode` has no version counter."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


class WinogradConv:
    """A `FusedConvolution` in fp32. It transforms `convolution`'s weights again whenever they have changed."""

    dtype, channel_block = torch.float32, 16

    def __init__(
        self, convolution: Any, slope: float | Tensor = 1.0, vector_width: int | None = None, transposed: bool = False
    ) -> None:
        """With `transposed`, it maps the gradient of the output to that of the input."""
        self._transposed = transposed
        self._convolution = convolution
        self._slope = slope
        self._vector_width = vector_width
        self._weights_version: tuple[Any, ...] = ()

    @torch.no_grad()
    def _transform_weights(self, panel_width: int, residual_scale: float) -> None:
        weight, bias = self._convolution.weight, self._convolution.bias
        version = (weight.data_ptr(), *map(_get_version, (weight, bias, self._slope)), residual_scale)
        if version != self._weights_version:
            if self._transposed:
                weight, bias = weight.transpose(0, 1).flip(2, 3), bias.new_zeros(weight.shape[1])
            padding = -len(weight) % panel_width
            panels = F.pad(weight, (0, 0) * 3 + (0, padding)).unflatten(0, (-1, panel_width)).permute(4, 3, 0, 2, 1)
            self._kernels = _KERNEL_TRANSFORM @ panels.reshape(9, -1)
            rows = (bias, torch.zeros_like(bias) + self._slope, torch.full_like(bias, residual_scale))
            self._parameters, self._weights_version = F.pad(torch.stack(rows), (0, padding)), version

    def __call__(
        self,
        source: Tensor,
        target: Tensor | None = None,
        residuals: tuple[Tensor, ...] = (),
        residual_scale: float = 1.0,
        upsampling: int = 1,
    ) -> Tensor:
        from sodasr_plugin.inference.backends import simd, winograd_kernel  # Importing LLVM would slow small jobs.

        vector_width = self._vector_width or simd.get_vector_width()
        self._transform_weights(2 * vector_width, residual_scale)
        in_channels, out_channels = (
            self._convolution.weight.shape[0 if self._transposed else 1],
            self._parameters.shape[1],
        )
        count, height, width, _ = source.shape
        target_shape = (count, height * upsampling, width * upsampling)
        target = source.new_empty(*target_shape, out_channels) if target is None else target
        _check_layout(source, (count, height, width), in_channels)
        for tensor in (target, *residuals):
            _check_layout(tensor, target_shape, out_channels, target.stride(2))
        source_indices, target_indices = _build_pixel_indices(count, height, width, upsampling)
        kernel, tile_counter = winograd_kernel.compile_convolution(vector_width), torch.zeros((), dtype=torch.int64)
        workspace_bytes = winograd_kernel.count_workspace_bytes(4 * in_channels, 4 * out_channels)
        zero_bytes = 4 * in_channels + winograd_kernel.EXTRA_ZERO_BYTES
        kernels, parameters = self._kernels, self._parameters
        residual, skip = (*residuals, None, None)[:2]

        # The closure keeps the tensors alive even if a KeyboardInterrupt ends this call before the threads finish.
        def convolve_blocks() -> None:
            arguments = winograd_kernel.KernelArguments(
                source=source.data_ptr(),
                source_stride=4 * source.stride(2),
                in_bytes=4 * in_channels,
                source_indices=source_indices.data_ptr(),
                target=target.data_ptr(),
                target_stride=4 * target.stride(2),
                out_bytes=4 * out_channels,
                target_indices=target_indices.data_ptr(),
                tile_count=len(target_indices),
                kernels=kernels.data_ptr(),
                parameters=parameters.data_ptr(),
                residual=0 if residual is None else residual.data_ptr(),
                skip=0 if skip is None else skip.data_ptr(),
                workspace=_THREAD_STATE.get_workspace(workspace_bytes, zero_bytes),
                tile_counter=tile_counter.data_ptr(),
            )
            kernel(*arguments)

        thread_count = min(torch.get_num_threads(), -(-len(target_indices) // winograd_kernel.TILES_PER_BLOCK))
        futures = [_get_thread_pool(os.getpid()).submit(convolve_blocks) for _ in range(thread_count - 1)]
        convolve_blocks()
        for future in futures:
            if not future.cancel():
                future.result()
        return target


def _check_layout(tensor: Tensor, shape: tuple[int, int, int], channel_count: int, stride: int | None = None) -> None:
    """The kernel does no bounds checks."""
    stride = stride or tensor.stride(2)
    expected_strides = (shape[1] * shape[2] * stride, shape[2] * stride, stride, 1)
    has_strides = all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), expected_strides, strict=True))
    if not (
        has_strides and tensor.shape[:3] == shape and tensor.shape[3] >= channel_count and tensor.dtype == torch.float32
    ):
        raise ValueError(f"expected channels-last float32 of shape {(*shape, channel_count)}, not {tensor.shape}")
