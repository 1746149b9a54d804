"""The crops that a report shows side by side."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sodasr_plugin.image_ops import crop_border, pad_symmetric, sort_by_gradient_energy, upsample_bicubic
from sodasr_plugin.inference.tiling import predict_with_input_channels
from sodasr_plugin.inference.wrapper import NetworkWrapper
from sodasr_plugin.media.image import to_tensor
from sodasr_plugin.media.reader import ImageFile
from sodasr_plugin.report.page import encode_png_uri

_MARGIN = 4
_MIN_CROP_SIZE, _MAX_CROP_SIZE = 64, 128
_COMPUTE_BUDGET = 2e11
"""Parameters times pixels, for one candidate crop of each image."""
_MAX_POSITIONS_PER_AXIS = 8
_CANDIDATE_COUNT = 2


class Comparison(NamedTuple):
    name: str
    panes: dict[str, str]
    """Data URIs of images of one size, by label."""
    width: int


class ReportImage(NamedTuple):
    name: str
    lq: Tensor
    gt: Tensor | None = None


def crop_report_image(file: ImageFile, pixels: np.ndarray) -> ReportImage:
    """Return the central region of a photo, from which a crop is selected."""
    top, left = (max(size - 1024, 0) // 2 for size in pixels.shape[:2])
    return ReportImage(
        file.relative.as_posix(), to_tensor(pixels[top : top + 1024, left : left + 1024]).expand(3, -1, -1)
    )


def sample_evenly(items: Sequence[Any], count: int) -> list[Any]:
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


@torch.no_grad()
def build_comparisons(
    source: NetworkWrapper, predict_result: Callable[[Tensor], Tensor] | None, images: Sequence[ReportImage]
) -> list[Comparison]:
    """For each image, compare the detailed crop on which the source and the result differ most."""
    parameter_count, scale = sum(weight.numel() for weight in source.parameters()), source.properties.scale
    crop_size = round((_COMPUTE_BUDGET / parameter_count / max(len(images), 1)) ** 0.5)
    comparisons = []
    for name, lq, gt in images:
        height, width = (min(max(crop_size, _MIN_CROP_SIZE), _MAX_CROP_SIZE, length) for length in lq.shape[1:])
        padded, candidates = pad_symmetric(lq, *[_MARGIN] * 4)[None].to(source.device), []
        for top, left in _find_detailed_positions(lq, height, width)[: _CANDIDATE_COUNT if predict_result else 1]:
            crop = padded[..., top : top + height + 2 * _MARGIN, left : left + width + 2 * _MARGIN]
            panes = {"Bicubic": upsample_bicubic(crop, scale), "Source": predict_with_input_channels(source, crop)}
            panes["Result"] = predict_result(crop) if predict_result else panes["Source"]
            panes = {label: crop_border(image[0], _MARGIN * scale) for label, image in panes.items()}
            if gt is not None:
                panes["Ground truth"] = gt[
                    :, top * scale : (top + height) * scale, left * scale : (left + width) * scale
                ]
            candidates.append(panes)
        panes = max(candidates, key=lambda panes: float((panes["Result"] - panes["Source"]).abs().mean()))
        uris = {label: encode_png_uri(image) for label, image in panes.items()}
        comparisons.append(Comparison(name, uris, width * scale))
    return comparisons


def _find_detailed_positions(lq: Tensor, height: int, width: int) -> list[tuple[int, int]]:
    """Return the corners of crops on a grid, by descending gradient energy."""
    tops, lefts = (
        np.linspace(0, length - size, min(math.ceil(length / size), _MAX_POSITIONS_PER_AXIS)).astype(int).tolist()
        for length, size in zip(lq.shape[1:], (height, width), strict=True)
    )
    positions = list(product(tops, lefts))
    crops = torch.stack([lq[:, top : top + height, left : left + width] for top, left in positions])
    return [positions[index] for index in sort_by_gradient_energy(crops)]
