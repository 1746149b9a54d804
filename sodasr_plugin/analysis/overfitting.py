"""Detecting overfitting on the bundled reference image, which training never sees."""

from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.image_ops import compute_luma, compute_psnr, crop_border
from sodasr_plugin.inference.wrapper import NetworkWrapper
from sodasr_plugin.networks.properties import MIN_REFERENCE_PSNR, get_reference_pair, measure_reference_psnr

_MAX_DEGRADED_LOSS_DB = 0.5
_LOADING_MARGIN_DB = 2


def has_learned_content(source: NetworkWrapper, adapted: NetworkWrapper, degradation: Degradation) -> bool:
    """Return whether `adapted` is worse than `source` at inverting `degradation` on other content."""
    scale, hr = source.properties.scale, get_reference_pair(source.properties)[1].to(source.device)
    lq, expected = degradation.apply_seeded_degradation(hr, scale), compute_luma(crop_border(hr, scale))
    before, after = (
        compute_psnr(compute_luma(crop_border(model(lq).clamp(0, 1), scale)), expected) for model in (source, adapted)
    )
    return after < before - _MAX_DEGRADED_LOSS_DB


def can_upscale_reference(source: NetworkWrapper, adapted: NetworkWrapper) -> bool:
    """Return whether `adapted` passes the loader's test. Training on a narrow range of colors can ruin all others."""

    def measure_model(model: NetworkWrapper) -> float:
        return measure_reference_psnr(lambda lq: model(lq.to(model.device)).cpu(), model.properties)

    psnr = measure_model(adapted)
    return psnr >= MIN_REFERENCE_PSNR + _LOADING_MARGIN_DB or psnr >= measure_model(source) - _LOADING_MARGIN_DB
