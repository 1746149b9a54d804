"""Optimizers, schedulers, and the automatic learning rate."""

import copy
from typing import Any

import torch
from basicsr.models import lr_scheduler
from torch import nn
from torch.autograd.graph import increment_version

from sodasr_plugin.devices import disable_tf32
from sodasr_plugin.errors import SodaError
from sodasr_plugin.networks.properties import NetworkProperties, get_reference_pair
from sodasr_plugin.schema import build_component
from sodasr_plugin.training.options import OptimizerOptions, TrainOptions
from sodasr_plugin.training.soap import SOAP

_SCHEDULERS = {
    "MultiStepLR": lr_scheduler.MultiStepRestartLR,
    "MultiStepRestartLR": lr_scheduler.MultiStepRestartLR,
    "CosineAnnealingRestartLR": lr_scheduler.CosineAnnealingRestartLR,
}
_TARGET_OUTPUT_CHANGE = 0.02
_LR_RANGE = (1e-6, 1e-3)
_SOAP_FACTOR = 3
"""SOAP's updates change the output less coherently than Adam's, so they can be larger."""


def build_optimizer(network: nn.Module, options: OptimizerOptions) -> torch.optim.Optimizer:
    """Return an optimizer of `network`'s trainable parameters."""
    trainable = [(name, parameter) for name, parameter in network.named_parameters() if parameter.requires_grad]
    if options.type == "SOAP":
        # Projected gradients are much smaller than raw ones, and Adam's eps would dominate them.
        return SOAP(trainable, options.lr, options.betas, options.eps / 1e4, options.weight_decay)
    settings = options.model_dump(exclude={"type", "auto_factor"})
    optimizer = getattr(torch.optim, options.type)(trainable, **settings, fused=True)
    # A fused step leaves the version counters unchanged, by which `WinogradConv` detects new weights.
    optimizer.register_step_post_hook(lambda *_: increment_version([parameter for _, parameter in trainable]))
    return optimizer


def serialize_optimizer(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return the moments and what they belong to. Learning rates are not stored: they come from the options."""
    return {
        "is_soap": isinstance(optimizer, SOAP),
        "parameter_names": optimizer.param_groups[0]["param_names"],
        "state": optimizer.state_dict()["state"],
    }


def restore_optimizer(optimizer: torch.optim.Optimizer, stored: dict[str, Any]) -> None:
    """Load the result of `serialize_optimizer`. Raises `SodaError` if it is for another type or other parameters."""
    moments, group = stored["state"], optimizer.param_groups[0]
    if moments and stored["is_soap"] != isinstance(optimizer, SOAP):
        raise SodaError("train.optim_g.type: the run to resume had an optimizer of another type")
    if isinstance(optimizer, SOAP):
        has_same_shapes = optimizer.matches_state(moments)
    else:
        shapes = dict(enumerate(parameter.shape for parameter in group["params"]))
        has_same_shapes = all(shapes.get(index) == entry["exp_avg"].shape for index, entry in moments.items())
    if not has_same_shapes or stored["parameter_names"] not in (None, group["param_names"]):
        raise SodaError(
            "train.learning_share: the run to resume trained other parameters; restore the option or restart"
        )
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


@torch.no_grad()
def freeze_early_layers(network: nn.Module, properties: NetworkProperties, fraction: float) -> None:
    """Freeze layers in execution order until about `fraction` of the parameters remain trainable."""
    if fraction == 1:
        return
    layers: dict[nn.Module, None] = {}
    hooks = [module.register_forward_hook(lambda layer, *_: layers.setdefault(layer)) for module in network.modules()]
    try:
        network(get_reference_pair(properties)[0].to(next(network.parameters()).device))
    finally:
        for hook in hooks:
            hook.remove()
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
    remainder = (1 - fraction) * sum(weight.numel() for weight in weights)
    for weight in weights:
        if (remainder := remainder - weight.numel()) < 0:
            break
        weight.requires_grad_(False)


def build_scheduler(optimizer: torch.optim.Optimizer, options: TrainOptions) -> torch.optim.lr_scheduler.LRScheduler:
    block = options.scheduler or {"type": "CosineAnnealingRestartLR", "periods": [options.total_iter]}
    scheduler = build_component(_SCHEDULERS, block, "train.scheduler", optimizer)
    if "periods" in block and sum(block["periods"]) < options.total_iter:
        raise SodaError(f"train.scheduler.periods: they end before train.total_iter, {options.total_iter}")
    return scheduler


@disable_tf32()
def estimate_learning_rate(network: nn.Module, properties: NetworkProperties, optimizer: str = "Adam") -> float:
    """Return the learning rate at which one Adam step changes the output by 0.02 RMS.

    Adam moves every weight by about the learning rate, so a large network's output changes more than a small one's.
    This takes a small sign-gradient step toward a blurred target and measures the output's change.
    """
    network = copy.deepcopy(network)
    lq = get_reference_pair(properties)[0].to(next(network.parameters()).device)
    with torch.no_grad():
        softer = network(nn.functional.avg_pool2d(lq, 3, 1, 1, count_include_pad=False))
    before = network(lq.clone())
    (before - softer).abs().mean().backward()
    perturbation = 1e-6
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.grad is not None:
                parameter.sub_(parameter.grad.sign(), alpha=perturbation)
        sensitivity = float((network(lq) - before).square().mean().sqrt()) / perturbation
    rate = min(max(_TARGET_OUTPUT_CHANGE / max(sensitivity, 1e-9), _LR_RANGE[0]), _LR_RANGE[1])
    return float(f"{rate * (_SOAP_FACTOR if optimizer == 'SOAP' else 1):.2g}")
