"""Distinguishing photographs from graphics: text, charts, drawings and scans of them."""

from torch import Tensor

from sodasr_plugin.image_ops import compute_luma

_MIN_CONTRAST = 0.15
_MAX_FILL_SPREAD = 0.04
"""A GAN's SR of photographs measures 0.06 to 0.2, and that of graphics at most 0.02."""


def detect_graphics(sr: Tensor) -> bool:
    """Return whether the typical patch of `sr` (N, C, H, W) has a flat fill. In an LQ, blur and noise would hide it.

    A fill is a third of the luma within a narrow interval, relative to the patch's contrast.
    """
    values = compute_luma(sr.clamp(0, 1)).flatten(1).sort(1).values.cpu()
    contrast, third = values.quantile(0.98, 1) - values.quantile(0.02, 1), values.shape[1] // 3
    spreads = ((values[:, third:] - values[:, :-third]).amin(1) / contrast)[contrast > _MIN_CONTRAST]
    return bool(len(spreads) and spreads.quantile(0.5) < _MAX_FILL_SPREAD)
