"""JPEG compression: its settings, its simulation, and its detection in decoded pixels."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from PIL import ExifTags, Image, JpegImagePlugin
from torch import Tensor
from torch.nn import functional as F

from sodasr_plugin.image_ops import compute_luma, pad_symmetric

_LOW_FREQUENCY_INDICES = (1, 2, 8, 9, 10, 16, 17, 18)
"""The row-major table entries whose coefficients are rarely zero, and so reveal their step."""
_STEPS = torch.arange(2.0, 81)
_TESTED_QUALITIES = range(20, 96)
_MIN_Z_SCORE = 14
"""On the harm benchmark's content, uncompressed images score at most 8, and compressed ones above 20."""
_MIN_RECOMPRESSION_RATIO = 1.5
_BLOCK, _MACROBLOCK = 8, 16


@dataclass(frozen=True, order=True)
class JpegSettings:
    """An encoder's quantization tables and chroma subsampling."""

    tables: tuple[tuple[int, ...], ...]
    """The 64 row-major quantization steps for luma, then those for chroma."""
    subsampling: int = 2
    """Of color: 0 is 4:4:4, 1 is 4:2:2 and 2 is 4:2:0."""
    transposed: bool = False
    """Whether the encoder's rows are the upright image's columns, which turns 4:2:2 into 4:4:0."""

    @classmethod
    def from_header(cls, image: JpegImagePlugin.JpegImageFile) -> JpegSettings:
        tables = tuple(tuple(table) for _, table in sorted(image.quantization.items()))
        horizontal, vertical = (factor > image.layer[-1][axis] for axis in (1, 2) for factor in [image.layer[0][axis]])
        is_rotated = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        if vertical and not horizontal:  # Pillow cannot write 4:4:0, which is 4:2:2 of the transposed image.
            tables = tuple(tuple(np.reshape(table, (_BLOCK, _BLOCK)).T.flatten().tolist()) for table in tables)
            return cls(tables[:3], 1, not is_rotated)
        return cls(tables[:3], horizontal + vertical, is_rotated)

    @staticmethod
    @cache
    def from_quality(quality: int) -> JpegSettings:
        """libjpeg's setting for a quality from 1 to 100."""
        Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=quality)
        return JpegSettings.from_header(JpegImagePlugin.JpegImageFile(io.BytesIO(file.getvalue())))

    @cached_property
    def quality(self) -> int:
        """The libjpeg quality whose luma table is nearest to this one."""
        steps = np.log(np.maximum(self.tables[0], 1))
        return min(range(1, 101), key=lambda q: np.square(np.log(self.from_quality(q).tables[0]) - steps).sum())

    def compress_images(self, images: Tensor) -> Tensor:
        """Encode and decode `images` (B, C, H, W) at a random offset on the block grid."""
        if self.transposed:
            return replace(self, transposed=False).compress_images(images.mT).mT
        (top, left), (count, _, height, _) = torch.randint(_MACROBLOCK, (2,)).tolist(), images.shape
        padded = pad_symmetric(images, top, -(top + height) % _MACROBLOCK, left, 0)
        # Encode the batch as one tall image; no block spans two samples.
        pixels = (padded.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).flatten(0, 1).cpu().numpy()
        image = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
        image.save(file := io.BytesIO(), "JPEG", qtables=list(map(list, self.tables)), subsampling=self.subsampling)
        decoded = torch.from_numpy(np.array(Image.open(file)).reshape(count, -1, *pixels.shape[1:]))
        return decoded.permute(0, 3, 1, 2)[..., top : top + height, left:].to(images) / 255


def detect_jpeg_settings(crop: Tensor, header: JpegSettings | None = None) -> JpegSettings | None:
    """Return the compression of `crop` (C, H, W), from a file with `header`; None if there is none.

    JPEG quantizes each DCT coefficient to a multiple of its step. That survives rotating, cropping and saving again,
    so steps much larger than the header's reveal an earlier compression.
    """
    if min(crop.shape[-2:]) < 3 * _BLOCK:
        return header
    transformed = F.conv2d(compute_luma(crop)[None] * 255, _build_dct_basis())[0]
    rows, columns = (size // _BLOCK for size in transformed.shape[1:])
    grids = transformed[:, : rows * _BLOCK, : columns * _BLOCK].unflatten(2, (columns, -1)).unflatten(1, (rows, -1))
    # The encoder's own grid is the one on which most coefficients are zero.
    top, left = divmod(int(grids.abs().clamp(max=2).sum((0, 1, 3)).argmin()), _BLOCK)
    coefficients = grids[:, :, top, :, left].flatten(1)
    for steps in (_match_libjpeg_table(coefficients), _detect_quantization_steps(coefficients)):
        if steps and not (header and _compute_step_ratio(steps, header.tables[0]) < _MIN_RECOMPRESSION_RATIO):
            percent = 100 * _compute_step_ratio(steps, JpegSettings.from_quality(50).tables[0])
            return JpegSettings.from_quality(max(1, round(100 - percent / 2 if percent <= 100 else 5000 / percent)))
    return header


def _match_libjpeg_table(coefficients: Tensor) -> dict[int, int]:
    """Return the steps, by entry, of the libjpeg table that quantized (64, block_count) `coefficients`, if any.

    It tests all entries jointly, so it also detects high qualities, and compression that clipping has obscured.
    """
    tables = torch.tensor([JpegSettings.from_quality(quality).tables[0] for quality in _TESTED_QUALITIES])
    values = coefficients[1:].round(decimals=2).unique(dim=1)
    entries, blocks = (values.abs() > 0.5).nonzero(as_tuple=True)
    steps = tables[:, entries + 1]
    multiples = values[entries, blocks] / steps
    is_evidence = (multiples.abs() > 0.5) & (steps > 1)
    z_scores = (torch.cos(2 * math.pi * multiples) * is_evidence).sum(1) / (is_evidence.sum(1) / 2 + 4).sqrt()
    return dict(enumerate(tables[z_scores.argmax()].tolist())) if z_scores.max() > _MIN_Z_SCORE else {}


def _detect_quantization_steps(coefficients: Tensor) -> dict[int, int]:
    """Return the low frequencies' steps, by entry, for a table of any encoder; none unless half are detected."""
    steps = {entry: _detect_quantization_step(coefficients[entry]) for entry in _LOW_FREQUENCY_INDICES}
    detected = {entry: step for entry, step in steps.items() if step}
    return detected if 2 * len(detected) >= len(steps) else {}


@cache
def _build_dct_basis() -> Tensor:
    """Return the 64 basis images of the orthonormal 8x8 DCT."""
    index = torch.arange(_BLOCK)
    waves = F.normalize(torch.cos(math.pi * index[:, None] * (index + 0.5) / _BLOCK), dim=1)
    return torch.kron(waves, waves).view(-1, 1, _BLOCK, _BLOCK)


def _compute_step_ratio(steps: dict[int, int], table: Sequence[int]) -> float:
    return float(np.median([step / max(table[entry], 1) for entry, step in steps.items()]))


def _detect_quantization_step(values: Tensor) -> int | None:
    """Return the step that `values` are multiples of, ignoring zeros and duplicates; None if there is none."""
    multiples = values.round(decimals=2).unique() / _STEPS[:, None]
    evidence = multiples.abs() > 0.5
    count = evidence.sum(1)
    agreement = (torch.cos(2 * math.pi * multiples) * evidence).sum(1) / (count + 8)
    best = int(agreement.argmax())
    return int(_STEPS[best]) if agreement[best] > 0.3 + 2 / math.sqrt(count[best] + 1) else None
