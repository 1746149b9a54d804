"""Training and evaluation modes of external networks."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from sodasr_plugin.devices import disable_tf32
from sodasr_plugin.image_ops import compute_psnr
from sodasr_plugin.networks.properties import NetworkProperties, get_reference_patch


@torch.no_grad()
@disable_tf32()
def make_trainable(network: nn.Module, properties: NetworkProperties) -> None:
    """Set modes in which `network` computes its eval-mode function and gradients reach its weights.

    Eval mode is not enough: SPAN and similar networks then run on fused copies of their convolutions.
    """
    lq = get_reference_patch(properties, next(network.parameters()).device)
    expected = network.eval()(lq.clone())
    for module in network.train().modules():
        if isinstance(module, _NormBase | nn.RReLU) or "drop" in type(module).__name__.lower():
            module.eval()
    output = network(lq.clone())
    if not isinstance(output, Tensor) or compute_psnr(output, expected) < 80:
        network.eval()


@torch.no_grad()
@disable_tf32()
def refresh_fused_weights(network: nn.Module, properties: NetworkProperties) -> None:
    """Run once in eval mode and fp32, so that weights derived from other weights are current when saved."""
    modes = {module: module.training for module in network.modules()}
    network.eval()(get_reference_patch(properties, next(network.parameters()).device).clone())
    for module, mode in modes.items():
        module.training = mode
