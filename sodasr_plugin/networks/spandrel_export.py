"""Adapted weights as safetensors for chaiNNer and ComfyUI, which load networks through spandrel."""

from typing import Any

import safetensors.torch
import torch
from torch import nn

from sodasr_plugin.devices import disable_tf32
from sodasr_plugin.errors import SodaError
from sodasr_plugin.image_ops import compute_psnr
from sodasr_plugin.networks import layouts, spandrel_arch
from sodasr_plugin.networks.checkpoint import copy_state_dict
from sodasr_plugin.networks.loader import LoadedNetwork
from sodasr_plugin.networks.properties import get_reference_pair


@torch.no_grad()
@disable_tf32()
def export_for_spandrel(source: LoadedNetwork, network: nn.Module) -> bytes | None:
    """Return `network`, an adapted copy of `source`, as safetensors; None unless spandrel reproduces its output."""
    weights = copy_state_dict(network)
    if source.config["type"] == "RCAN":
        rcan: Any = network
        weights = layouts.convert_to_original_rcan(
            weights, rcan.img_range, source.config.get("res_scale", 1), rcan.mean.cpu()
        )
    else:
        weights = source.to_checkpoint_keys(weights)
    lq = get_reference_pair(source.properties)[0]
    try:
        exported_output = spandrel_arch.build_spandrel_network(weights, "the export").eval()(lq.clone())
    except SodaError, RuntimeError:
        return None
    if compute_psnr(exported_output, network(lq.to(next(network.parameters()).device)).cpu()) < 70:
        return None
    return safetensors.torch.save(
        {name: value.clone(memory_format=torch.contiguous_format) for name, value in weights.items()}
    )
