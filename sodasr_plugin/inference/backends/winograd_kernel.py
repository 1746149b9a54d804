"""A 3x3 convolution by Winograd's F(6x6, 3x3) (Lavin and Gray, 2016), with its bias, activation and residuals fused.

A 6x6 output tile takes 64 products per pair of channels, where direct convolution takes 324. Each block of tiles is
transformed, multiplied and transformed back while it is in the cache. Images are channels-last float32.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import batched
from typing import NamedTuple

from sodasr_plugin.inference.backends.simd import KernelBuilder, Value, compile_kernel

INPUT_TILE, OUTPUT_TILE = 8, 6
TILES_PER_BLOCK = 36
EXTRA_ZERO_BYTES = 128
"""One panel row, which can be wider than a pixel."""
_UNROLL_FACTOR = 2
_POINT_COUNT, _PIXEL_COUNT = INPUT_TILE**2, OUTPUT_TILE**2
_PANEL_ROWS = 6
"""With a panel that is two vectors wide, its sums fill 12 registers."""
_FLOAT_BYTES, _INDEX_BYTES, _LINE_BYTES = 4, 8, 64


class KernelArguments[Integer](NamedTuple):
    """Arrays are given by their addresses. Strides and `*_bytes` are per pixel."""

    source: Integer
    source_stride: Integer
    in_bytes: Integer
    source_indices: Integer
    """(tile_count + 1, 64) pixel indices of `source`; -1 is zero padding. The last row is only prefetched."""
    target: Integer
    target_stride: Integer
    out_bytes: Integer
    target_indices: Integer
    """(tile_count, 36) pixel indices of `target`; -1 is outside the image."""
    tile_count: Integer
    kernels: Integer
    """(64, out channels / panel width, in channels, panel width)."""
    parameters: Integer
    """(3, out channels): the bias, the PReLU slope and the residual scale."""
    residual: Integer
    skip: Integer
    """For each of these two that is not 0, value = value * scale + it. They have the strides of `target`."""
    workspace: Integer
    """One thread's `count_workspace_bytes`. It starts with `in_bytes + EXTRA_ZERO_BYTES` zeros."""
    tile_counter: Integer
    """An int64 that starts at 0. The threads take their blocks from it, so a slow thread delays no other."""


def count_workspace_bytes(in_bytes: int, out_bytes: int) -> int:
    return (
        in_bytes
        + EXTRA_ZERO_BYTES
        + _PIXEL_COUNT * out_bytes
        + _POINT_COUNT * (TILES_PER_BLOCK * (in_bytes + out_bytes) + 2 * _LINE_BYTES)
    )


def _transform_input_line(d: Sequence[Value]) -> list[Value]:
    """B' d, for the interpolation points 0, 1, -1, 2, -2, 1/2, -1/2 and infinity."""
    even1, odd1 = d[2] + d[6] - d[4] * 4.25, d[1] + d[5] - d[3] * 4.25
    even2, odd2 = d[6] + d[2] * 0.25 - d[4] * 1.25, d[1] * 0.5 - d[3] * 2.5 + d[5] * 2
    even3, odd3 = d[6] + d[2] * 4 - d[4] * 5, d[1] * 2 - d[3] * 2.5 + d[5] * 0.5
    first, last = d[0] - d[6] + (d[4] - d[2]) * 5.25, d[7] - d[1] + (d[3] - d[5]) * 5.25
    return [first, even1 + odd1, even1 - odd1, even2 + odd2, even2 - odd2, even3 + odd3, even3 - odd3, last]


def _transform_output_line(m: Sequence[Value]) -> list[Value]:
    """A' m: output k is the sum of m[i] * point[i]**k."""
    terms = ([m[i] + m[i + 1] for i in (1, 3, 5)], [m[i] - m[i + 1] for i in (1, 3, 5)])
    line = [terms[k % 2][0] + terms[k % 2][1] * 2**k + terms[k % 2][2] * 0.5**k for k in range(OUTPUT_TILE)]
    return [line[0] + m[0], *line[1:-1], line[-1] + m[7]]


class _ConvolutionEmitter:
    def __init__(self, kernel: KernelBuilder, task: KernelArguments[Value], width: int) -> None:
        self.kernel, self.task, self.width, self.vector_bytes = kernel, task, width, width * _FLOAT_BYTES
        # The padding keeps the 64 points of a tile out of the same cache set.
        self.in_point_stride = task.in_bytes * TILES_PER_BLOCK + _LINE_BYTES
        self.out_point_stride = task.out_bytes * TILES_PER_BLOCK + _LINE_BYTES
        self.zeros = task.workspace
        self.pixels = self.zeros + task.in_bytes + EXTRA_ZERO_BYTES
        self.inputs = self.pixels + task.out_bytes * _PIXEL_COUNT
        self.products = self.inputs + self.in_point_stride * _POINT_COUNT

    def emit_blocks(self) -> None:
        kernel, task = self.kernel, self.task
        for first in kernel.iterate_shared_range(task.tile_counter, task.tile_count, TILES_PER_BLOCK):
            remaining = task.tile_count - first
            count = kernel.select_value(remaining < TILES_PER_BLOCK, remaining, TILES_PER_BLOCK)
            for index in kernel.iterate_range(count):
                self._transform_input(first + index, self.inputs + index * task.in_bytes)
            for point in kernel.iterate_range(_POINT_COUNT):
                self._multiply_point(point, count)
            for index in kernel.iterate_range(count):
                self._transform_output(self.products + index * task.out_bytes)
                self._write_pixels(first + index)

    def _transform_input(self, tile: Value, target: Value) -> None:
        kernel, task = self.kernel, self.task
        table = task.source_indices + tile * (_POINT_COUNT * _INDEX_BYTES)
        for point in kernel.iterate_range(_POINT_COUNT):
            following = kernel.load_integer(table + (point + _POINT_COUNT) * _INDEX_BYTES) * task.source_stride
            for offset in kernel.iterate_range(task.in_bytes, _LINE_BYTES):
                kernel.prefetch_line(task.source + following + offset)
        indices = [kernel.load_integer(table + point * _INDEX_BYTES) for point in range(_POINT_COUNT)]
        pixels = [kernel.select_value(i < 0, self.zeros, task.source + i * task.source_stride) for i in indices]
        for offset in kernel.iterate_range(task.in_bytes, self.vector_bytes):
            rows = [
                _transform_input_line([kernel.load_vector(pixel + offset, self.width) for pixel in row])
                for row in batched(pixels, INPUT_TILE, strict=True)
            ]
            address = target + offset
            for column in zip(*rows, strict=True):
                for value in _transform_input_line(column):
                    kernel.store_value(address, value)
                    address += self.in_point_stride

    def _multiply_point(self, point: Value, tile_count: Value) -> None:
        """products[point] = inputs[point] @ kernels[point], in panels."""
        kernel, task, panel_bytes = self.kernel, self.task, 2 * self.vector_bytes
        in_channels = task.in_bytes // _FLOAT_BYTES
        for offset in kernel.iterate_range(task.out_bytes, panel_bytes):
            panel = task.kernels + (point * task.out_bytes + offset) * in_channels
            for tile in kernel.iterate_range(tile_count, _PANEL_ROWS):
                first_row = self.inputs + point * self.in_point_stride + tile * task.in_bytes
                rows = [first_row + task.in_bytes * row for row in range(_PANEL_ROWS)]
                sums = [kernel.load_vector(self.zeros, 2 * self.width)] * _PANEL_ROWS
                for depth in kernel.iterate_range(task.in_bytes, _FLOAT_BYTES * _UNROLL_FACTOR, state=sums):
                    weights_address = panel + depth * (2 * self.width)
                    for step in range(_UNROLL_FACTOR):
                        weights = kernel.load_vector(weights_address + step * panel_bytes, 2 * self.width)
                        for index, row in enumerate(rows):
                            sums[index] += weights * kernel.load_float(row + depth + step * _FLOAT_BYTES)
                address = self.products + point * self.out_point_stride + tile * task.out_bytes + offset
                for index, total in enumerate(sums):
                    kernel.store_value(address + task.out_bytes * index, total)

    def _transform_output(self, source: Value) -> None:
        kernel, task = self.kernel, self.task
        for offset in kernel.iterate_range(task.out_bytes, self.vector_bytes):
            columns, address = [], source + offset
            for _ in range(INPUT_TILE):
                line = []
                for _ in range(INPUT_TILE):
                    line.append(kernel.load_vector(address, self.width))
                    address += self.out_point_stride
                columns.append(_transform_output_line(line))
            address = self.pixels + offset
            for row in zip(*columns, strict=True):
                for value in _transform_output_line(row):
                    kernel.store_value(address, value)
                    address += task.out_bytes

    def _write_pixels(self, tile: Value) -> None:
        kernel, task, width = self.kernel, self.task, 2 * self.width
        for offset in kernel.iterate_range(task.out_bytes, 2 * self.vector_bytes):
            bias, slope, scale = (
                kernel.load_vector(task.parameters + task.out_bytes * i + offset, width) for i in range(3)
            )
            for pixel in kernel.iterate_range(_PIXEL_COUNT):
                index = kernel.load_integer(task.target_indices + (tile * _PIXEL_COUNT + pixel) * _INDEX_BYTES)
                with kernel.enter_if(index > -1):
                    position = index * task.target_stride + offset
                    value = kernel.load_vector(self.pixels + pixel * task.out_bytes + offset, width) + bias
                    value = kernel.select_value(value < 0, value * slope, value)
                    for residual in (task.residual, task.skip):
                        addend = kernel.load_vector(
                            kernel.select_value(residual > 0, residual + position, self.zeros), width
                        )
                        value = kernel.select_value(residual > 0, value * scale + addend, value)
                    kernel.store_value(task.target + position, value)


@cache
def compile_convolution(width: int) -> Callable[..., None]:
    """Input channels must be a multiple of the vector `width`, and output channels of twice that."""

    def emit_body(kernel: KernelBuilder, arguments: list[Value]) -> None:
        _ConvolutionEmitter(kernel, KernelArguments(*arguments), width).emit_blocks()

    return compile_kernel(emit_body, len(KernelArguments._fields))
