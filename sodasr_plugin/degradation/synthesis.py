"""Synthesizing the LQ inputs of training pairs."""

import torch
from torch import Tensor

from sodasr_plugin.degradation.model import Degradation, apply_gaussian_blur
from sodasr_plugin.image_ops import compute_luma

_UNMODELED_DETAIL_GAIN = 0.3
_PERTURBATION_LOG_STD = 0.5


def synthesize_lq(hr: Tensor, degradation: Degradation, scale: int, uncertainty: float) -> Tensor:
    """Degrade `hr` (B, C, H, W), with randomness in proportion to `uncertainty` in [0, 1].

    The parameters are perturbed, as focus and aperture vary between photos. Noise proportional to the local contrast
    is added, because real processing is nonlinear and leaves detail that the linear model excludes; a network that
    never saw such detail would amplify it.
    """
    lq = degradation.perturb_parameters(_PERTURBATION_LOG_STD * uncertainty).apply_degradation(hr, scale)
    luma = compute_luma(lq)
    detail = luma - apply_gaussian_blur(luma, 1, margin=4)
    local_contrast = apply_gaussian_blur(detail.square(), 1, margin=4).clamp(min=0).sqrt()
    return lq + _UNMODELED_DETAIL_GAIN * uncertainty * local_contrast * torch.randn_like(luma)
