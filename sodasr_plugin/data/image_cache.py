"""Decoded training images, within a memory limit that does not depend on the number of files."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
import torch
from torch import Tensor

from sodasr_plugin.errors import SodaError
from sodasr_plugin.image_ops import pad_symmetric
from sodasr_plugin.media.image import DecodedImage, to_tensor
from sodasr_plugin.media.index import ImageIndex
from sodasr_plugin.media.reader import SAMPLE_FRAME_COUNT, ImageFile

MIN_REGION_SIZE = 16
REGION_SIZE = 512
ALPHA_BLOCK_SIZE = 8
DECODED_PER_KEPT = 5


@dataclass(frozen=True)
class ImageRegion:
    file: ImageFile
    pixels: np.ndarray


class RegionSampler:
    """Samples patches from fully opaque image regions."""

    def __init__(self, regions: Sequence[ImageRegion]) -> None:
        self.regions = list(regions)
        areas = np.cumsum([region.pixels.shape[0] * region.pixels.shape[1] for region in self.regions])
        self.pixel_count = int(areas[-1])
        self._cumulative_fractions = areas / self.pixel_count

    def get_region_at(self, fraction: float) -> ImageRegion:
        """Return the region at which the cumulative area reaches `fraction`."""
        return self.regions[int(np.searchsorted(self._cumulative_fractions, fraction))]

    def sample_region(self, rng: np.random.Generator) -> ImageRegion:
        """Return a region with a probability proportional to its area."""
        return self.get_region_at(rng.random())

    def sample_patches(self, count: int, size: int) -> tuple[list[ImageFile], Tensor]:
        """Return each patch's file, and `count` deterministic RGB patches spread evenly over all pixels."""
        rng = np.random.default_rng(0)
        regions = [self.get_region_at((index + 0.5) / count) for index in range(count)]
        return [region.file for region in regions], torch.stack(
            [crop_random_patch(region, size, rng) for region in regions]
        )


class ImageCache(RegionSampler):
    """At most about `megapixels` of the indexed images.

    From a larger set, a fixed sample of up to five times that is decoded, and random regions of it are kept. The order
    depends on the files' content, not their names.
    """

    def __init__(self, index: ImageIndex, megapixels: float) -> None:
        files = sorted(index.files, key=lambda file: file.partial_hash[::-1])
        budget = megapixels * 1e6
        fraction = max(budget / sum(map(_count_sampled_pixels, files)), 1 / DECODED_PER_KEPT)
        self.found, self.used, self.skipped = len(files), 0, list(index.skipped)
        kept: list[ImageRegion] = []
        for regions in _decode_files(files, min(fraction, budget / _count_sampled_pixels(files[0]))):
            if isinstance(regions, str):
                self.skipped.append(regions)
                continue
            kept += regions
            self.used += 1
            if (budget := budget - sum(region.pixels.shape[0] * region.pixels.shape[1] for region in regions)) <= 0:
                break
        if not kept:
            raise ImageIndex(index.root, skipped=self.skipped).create_empty_error()
        super().__init__(kept)


def _count_sampled_pixels(file: ImageFile) -> int:
    return file.pixel_count * min(file.frame_count, SAMPLE_FRAME_COUNT)


def _decode_files(files: list[ImageFile], fraction: float) -> Iterator[list[ImageRegion] | str]:
    count = min(8, torch.get_num_threads())
    with ThreadPoolExecutor(count) as threads:
        for start in range(0, len(files), count):
            yield from threads.map(partial(extract_regions, fraction=fraction), files[start : start + count])


def crop_random_patch(region: ImageRegion, size: int, rng: np.random.Generator) -> Tensor:
    """Return a random (3, size, size) patch. A smaller region is padded by mirroring."""
    top, left = (int(rng.integers(max(length - size, 0) + 1)) for length in region.pixels.shape[:2])
    patch = to_tensor(region.pixels[top : top + size, left : left + size])
    return pad_symmetric(patch, 0, size - patch.shape[1], 0, size - patch.shape[2]).expand(3, -1, -1)


def extract_regions(file: ImageFile, fraction: float) -> list[ImageRegion] | str:
    """Return about `fraction` of the image, or the reason why it cannot be used."""
    try:
        regions = [region for frame in file.decode_sample_frames() for region in _find_opaque_regions(frame)]
    except SodaError as error:
        return str(error)
    if not regions:
        return f"{file.path} has no visible area of {MIN_REGION_SIZE}x{MIN_REGION_SIZE} pixels"
    if fraction < 1:
        chunks = [chunk for region in regions for rows in _split_region(region, 0) for chunk in _split_region(rows, 1)]
        chosen = np.random.default_rng(int(file.partial_hash[-8:], 16)).permutation(len(chunks))[
            : max(1, round(fraction * len(chunks)))
        ]
        regions = [chunks[index] for index in chosen]
    return [ImageRegion(file, np.array(region, order="C")) for region in regions]


def find_largest_region(file: ImageFile, image: DecodedImage) -> ImageRegion | None:
    regions = _find_opaque_regions(image)
    return ImageRegion(file, regions[0]) if regions else None


def _split_region(pixels: np.ndarray, axis: int) -> list[np.ndarray]:
    return np.split(pixels, range(REGION_SIZE, pixels.shape[axis] - REGION_SIZE // 2, REGION_SIZE), axis)


def _find_opaque_regions(image: DecodedImage) -> list[np.ndarray]:
    """Return the whole image or, if it has transparency, the largest squares without a transparent pixel."""
    if image.alpha is None or image.alpha.all():
        return [image.pixels] if min(image.pixels.shape[:2]) >= MIN_REGION_SIZE else []
    rows, columns = (size // ALPHA_BLOCK_SIZE for size in image.pixels.shape[:2])
    blocks = (
        image.alpha[: rows * ALPHA_BLOCK_SIZE, : columns * ALPHA_BLOCK_SIZE]
        .reshape(rows, ALPHA_BLOCK_SIZE, columns, ALPHA_BLOCK_SIZE)
        .all((1, 3))
    )
    free, regions = np.pad(blocks, 1).astype(np.uint8), []
    for _ in range(32):
        distance = cv2.distanceTransform(free, cv2.DIST_C, 3)
        y, x = np.unravel_index(distance.argmax(), distance.shape)
        reach = int(distance[y, x])
        if (2 * reach - 1) * ALPHA_BLOCK_SIZE < MIN_REGION_SIZE:
            break
        free[y - reach + 1 : y + reach, x - reach + 1 : x + reach] = 0
        regions.append(
            image.pixels[
                (y - reach) * ALPHA_BLOCK_SIZE : (y + reach - 1) * ALPHA_BLOCK_SIZE,
                (x - reach) * ALPHA_BLOCK_SIZE : (x + reach - 1) * ALPHA_BLOCK_SIZE,
            ]
        )
    return regions
