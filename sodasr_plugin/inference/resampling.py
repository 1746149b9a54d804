"""Lanczos resampling of one tile onto the pixel grid of a whole output image."""

import torch
from torch import Tensor
from torch.nn import functional as F

_LOBE_COUNT = 3
_BLOCK_SIZE = 128
"""Output pixels per matrix product. Each block reads only the input pixels within its support."""


def resample_axis(tile: Tensor, dim: int, tile_start: int, ratio: float, output_span: slice) -> Tensor:
    """Return the pixels `output_span` of an image resized by `ratio` along `dim`.

    `tile` is the part of the unresized image that starts at `tile_start`.
    """
    if ratio == 1:
        return tile.narrow(dim, output_span.start - tile_start, output_span.stop - output_span.start)
    tile, blocks = tile.movedim(dim, -1), []
    cutoff = min(ratio, 1)
    for start in range(output_span.start, output_span.stop, _BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, output_span.stop)
        first = max(int(start / ratio - _LOBE_COUNT / cutoff) - tile_start, 0)
        last = min(int(stop / ratio + _LOBE_COUNT / cutoff) + 1 - tile_start, tile.shape[-1])
        centers = (torch.arange(start, stop, dtype=torch.float64) + 0.5) / ratio - 0.5 - tile_start
        distances = (centers[:, None] - torch.arange(first, last)).float().to(tile.device, non_blocking=True) * cutoff
        weights = distances.sinc() * (distances / _LOBE_COUNT).sinc() * (distances.abs() < _LOBE_COUNT)
        blocks.append(F.linear(tile[..., first:last], weights / weights.sum(1, keepdim=True)))
    return torch.cat(blocks, -1).movedim(-1, dim)
