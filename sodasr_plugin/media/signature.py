"""A small summary of an image, which distinguishes an edit of a photo from another photo."""

import numpy as np

_GRID_SIZE, _SAMPLES_PER_BLOCK = 12, 12
_CRITERIA = ((2, 0.98), (8, 0.9))
"""For block means and for single pixels: the tolerance in 8-bit units, and the minimum correlation."""


def compute_signature(pixels: np.ndarray) -> str:
    """Return the block means of (H, W, C) `pixels` and a grid of single pixels, in hex."""
    rows, columns = (
        np.linspace(0, length - 1, _GRID_SIZE * _SAMPLES_PER_BLOCK).astype(int) for length in pixels.shape[:2]
    )
    samples = pixels[np.ix_(rows, columns)].mean(2) * 255 / np.iinfo(pixels.dtype).max
    blocks = samples.reshape(_GRID_SIZE, _SAMPLES_PER_BLOCK, _GRID_SIZE, _SAMPLES_PER_BLOCK)
    return np.stack([blocks.mean((1, 3)), blocks[:, 0, :, 0]]).round().astype(np.uint8).tobytes().hex()


def is_edit_of_same_photo(first: str, second: str) -> bool:
    """Return whether most values are equal, as after retouching, or all correlate, as after a tone adjustment."""
    grids = (np.frombuffer(bytes.fromhex(each), np.uint8).reshape(2, -1).astype(float) for each in (first, second))
    return all(
        np.mean(np.abs(a - b) <= tolerance) >= 0.6
        or (min(a.std(), b.std()) > tolerance and np.corrcoef(a, b)[0, 1] > min_correlation)
        for a, b, (tolerance, min_correlation) in zip(*grids, _CRITERIA, strict=True)
    )
