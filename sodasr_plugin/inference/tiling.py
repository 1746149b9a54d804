"""Upscaling an image of any size in overlapping tiles, without seams."""

import math
from collections.abc import Callable, Iterator
from itertools import cycle, pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sodasr_plugin.devices import get_device_memory
from sodasr_plugin.image_ops import compute_luma, upsample_bicubic
from sodasr_plugin.inference.resampling import resample_axis
from sodasr_plugin.inference.wrapper import NetworkWrapper
from sodasr_plugin.networks.modules import is_convolutional

DEFAULT_TILE_SIZE = 256
MIN_TILE_SIZE = 32
_CPU_CONVOLUTION_TILE_SIZE = 384
_CPU_COMPACT_TILE_SIZE = 768
_MAX_GPU_TILE_SIZE = 1024
_GPU_BYTES_PER_PIXEL = 20_000
"""Of total memory per LQ pixel: about 2.5 times what RRDBNet's upsampler needs in fp16."""
_OVERLAP = 16
_POOL_PATCH_SIZE = 32
_POOL_GRID_SIZE = 8

RegionReader = Callable[[slice, slice], Tensor]
"""Returns the (C, h, w) float region at these rows and columns, so that the whole image is never held as floats."""
Postprocessor = Callable[[Tensor, Tensor], Tensor]
"""Maps a tile's (1, C, sh, sw) SR and its (1, C, h, w) LQ to a new SR."""


class OutputTile(NamedTuple):
    """Pixels to write at `rows` and `columns` of the output, over those of earlier tiles."""

    rows: slice
    columns: slice
    pixels: Tensor


def get_default_tile_size(network: nn.Module) -> int:
    """Larger tiles waste less on overlap. A CPU's cache limits them, especially for attention; a GPU's memory does."""
    device, has_attention = next(network.parameters()).device, not is_convolutional(network)
    if device.type == "cpu":
        if type(network).__name__ == "SRVGGNetCompact":  # It has no features at the output's size.
            return _CPU_COMPACT_TILE_SIZE
        return DEFAULT_TILE_SIZE if has_attention else _CPU_CONVOLUTION_TILE_SIZE
    size = min(math.isqrt(get_device_memory(device) // _GPU_BYTES_PER_PIXEL), _MAX_GPU_TILE_SIZE)
    return max(size // (2 if has_attention else 1) // 64 * 64, 128)


@torch.no_grad()
def upscale_tensor(wrapper: NetworkWrapper, image: Tensor, tile_size: int = DEFAULT_TILE_SIZE) -> Tensor:
    """Return the unclamped SR of a (C, H, W) image, on the wrapper's device."""
    (channels, height, width), scale = image.shape, wrapper.properties.scale
    output = torch.empty(channels, height * scale, width * scale, device=wrapper.device)
    tiles = iterate_output_tiles(
        wrapper, lambda r, c: image[:, r, c], lambda r, c: output[:, r, c], (height, width), tile_size
    )
    for tile in tiles:
        output[:, tile.rows, tile.columns] = tile.pixels
    return output


@torch.no_grad()
def iterate_output_tiles(
    wrapper: NetworkWrapper,
    read_lq: RegionReader,
    read_output: RegionReader,
    lq_size: tuple[int, int],
    tile_size: int = DEFAULT_TILE_SIZE,
    output_size: tuple[int, int] | None = None,
    postprocess: Postprocessor | None = None,
) -> Iterator[OutputTile]:
    """Yield the SR, resampled to `output_size`. Write each tile before requesting the next, which fades into it.

    `tile_size` excludes the overlap, and 0 disables tiling. Tiles start on the network's window grid. The half of
    each overlap nearest a tile's edge is discarded, and the rest is cross-faded.
    """
    scale, grid = wrapper.properties.scale, wrapper.properties.window
    output_size = output_size or (lq_size[0] * scale, lq_size[1] * scale)
    overlap = math.ceil(_OVERLAP / grid) * grid
    regions = list(product(*(_split_into_spans(length, tile_size or length, grid, overlap) for length in lq_size)))
    if len(regions) > 1 and (averages := _compute_global_averages(wrapper, read_lq, lq_size)):
        wrapper = wrapper.replace_layers({name: _CachedGlobalPool(values) for name, values in averages.items()})
    for region in regions:
        lq = read_lq(*region)[None].to(wrapper.device)
        sr = predict_with_input_channels(wrapper, lq)
        pixels = (postprocess(sr, lq) if postprocess else sr)[0]
        spans, fade_lengths = [], []
        for dim, span, lq_length, output_length in zip((1, 2), region, lq_size, output_size, strict=True):
            zoom = output_length / lq_length
            start = round((span.start + overlap / 2) * zoom) if span.start else 0
            stop = round((span.stop - overlap / 2) * zoom) if span.stop < lq_length else output_length
            spans.append(slice(start, stop))
            fade_lengths.append(round((span.start + 1.5 * overlap) * zoom) - start if span.start else 0)
            if start < stop:
                pixels = resample_axis(pixels, dim, span.start * scale, zoom / scale, spans[-1])
        if all(span.start < span.stop for span in spans):
            _fade_into_output(pixels, read_output, spans, fade_lengths)
            yield OutputTile(spans[0], spans[1], pixels)


def _fade_into_output(pixels: Tensor, read_output: RegionReader, spans: list[slice], fade_lengths: list[int]) -> None:
    """Cross-fade the left and top edges of `pixels`, in place, from what earlier tiles wrote there."""
    for axis in (1, 0):
        if length := min(fade_lengths[axis], pixels.shape[axis + 1]):
            edge_spans = list(spans)
            edge_spans[axis] = slice(spans[axis].start, spans[axis].start + length)
            weights = (torch.arange(length, device=pixels.device) + 0.5) / length
            edge = pixels.narrow(axis + 1, 0, length)
            edge.copy_(read_output(*edge_spans).to(pixels).lerp(edge, weights if axis else weights[:, None]))


def _split_into_spans(length: int, tile_size: int, grid: int, overlap: int) -> list[slice]:
    """Return the fewest equal spans. A narrow last tile would cost as much overlap as a full one."""
    count = max(1, min(math.ceil((length - 2 * overlap) / tile_size), length // (2 * overlap + grid)))
    boundaries = [*(round(index * length / count / grid) * grid for index in range(count)), length]
    return [slice(max(start - overlap, 0), min(stop + overlap, length)) for start, stop in pairwise(boundaries)]


def predict_with_input_channels(wrapper: NetworkWrapper, images: Tensor) -> Tensor:
    """Return an SR with the channel count of `images`. A one-channel network upscales luma, and bicubic the chroma."""
    if images.shape[1] == wrapper.properties.channels:
        return wrapper(images)
    if images.shape[1] == 1:
        return compute_luma(wrapper(images.expand(-1, 3, -1, -1)))
    return wrapper(compute_luma(images)) + upsample_bicubic(images - compute_luma(images), wrapper.properties.scale)


class _GlobalPoolRecorder(nn.Module):
    """A global pooling that averages over all patches of an image, and records the result of each call."""

    def __init__(self, patch_count: int, is_whole_image: bool) -> None:
        super().__init__()
        self.patch_count = patch_count
        self.is_whole_image = is_whole_image
        self.averages: list[Tensor | None] = []

    def forward(self, features: Tensor) -> Tensor:
        # Zero padding hardly affects the center of a patch.
        rows, columns = (slice(None) if self.is_whole_image else slice(n // 6, n - n // 6) for n in features.shape[-2:])
        is_global = features.ndim == 4 and len(features) == self.patch_count  # Some networks pool each window.
        self.averages.append(features[..., rows, columns].mean((0, 2, 3), keepdim=True) if is_global else None)
        return _apply_pooling(features, self.averages[-1])


class _CachedGlobalPool(nn.Module):
    def __init__(self, averages: list[Tensor | None]) -> None:
        super().__init__()
        self.averages = cycle(averages)

    def forward(self, features: Tensor) -> Tensor:
        return _apply_pooling(features, next(self.averages))


def _apply_pooling(features: Tensor, average: Tensor | None) -> Tensor:
    return features.mean((-2, -1), keepdim=True) if average is None else average.repeat(len(features), 1, 1, 1)


def _compute_global_averages(
    wrapper: NetworkWrapper, read_lq: RegionReader, lq_size: tuple[int, int]
) -> dict[str, list[Tensor | None]]:
    """Return each global pooling's results for the whole image, so that channel attention is equal in all tiles.

    They come from one pass over the image or, if it is large, over a regular grid of patches.
    """
    if not (wrapper.properties.global_pool_names and wrapper.properties.batches):
        return {}
    is_whole_image = lq_size[0] * lq_size[1] <= (_POOL_PATCH_SIZE * _POOL_GRID_SIZE) ** 2
    rows, columns = ([slice(0, length)] if is_whole_image else _sample_patch_spans(length) for length in lq_size)
    patches = torch.stack([read_lq(row, column) for row in rows for column in columns])
    recorders = {
        name: _GlobalPoolRecorder(len(patches), is_whole_image) for name in wrapper.properties.global_pool_names
    }
    predict_with_input_channels(wrapper.replace_layers(recorders), patches.to(wrapper.device))
    return {name: recorder.averages for name, recorder in recorders.items() if recorder.averages}


def _sample_patch_spans(length: int) -> list[slice]:
    size = min(length, _POOL_PATCH_SIZE)
    starts = (round((index + 0.5) / _POOL_GRID_SIZE * (length - size)) for index in range(_POOL_GRID_SIZE))
    return [slice(start, start + size) for start in starts]
