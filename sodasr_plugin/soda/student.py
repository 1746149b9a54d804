"""The student: the source network with WAT inserted, replicated on every rank."""

from collections.abc import Callable

import torch
from basicsr.utils.registry import ARCH_REGISTRY
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sodasr_plugin.inference.wrapper import NetworkWrapper
from sodasr_plugin.losses.terms import StudentOutputs, TrainingTargets
from sodasr_plugin.networks.modules import clone_with_replaced_modules
from sodasr_plugin.networks.properties import NetworkProperties
from sodasr_plugin.schema import build_component
from sodasr_plugin.soda.insertion import PreModuleWrapper, find_insertion_point
from sodasr_plugin.training.cuda_graphs import GraphedNetwork
from sodasr_plugin.training.options import RunOptions


def wrap_in_ddp(module: nn.Module, options: RunOptions, find_unused_parameters: bool = False) -> nn.Module:
    """Return `module`, with gradients averaged over all ranks if the run is distributed."""
    if not options.dist:
        return module
    return DistributedDataParallel(module, find_unused_parameters=find_unused_parameters, forward_sync_buffers=False)


class Student:
    """Runs a clone of `network` that shares its parameters, so that WAT never appears in `network`'s state dict."""

    def __init__(
        self, network: nn.Module, properties: NetworkProperties, options: RunOptions, uses_bicubic_downsampling: bool
    ) -> None:
        train = options.get_train_options()
        self.wat: nn.Module | None = None
        self._wat_probability = train.wat_probability
        self._uses_bicubic_downsampling = uses_bicubic_downsampling
        if options.network_wat and self._wat_probability:
            point = find_insertion_point(network, properties, train.wat_site)
            wat = build_component(ARCH_REGISTRY, options.network_wat, "network_wat", num_feat=point.channels)
            self.wat = wat.to(next(network.parameters()).device)
            self._wat_layer = PreModuleWrapper(wat, network.get_submodule(point.name))
            network = clone_with_replaced_modules(network, {point.name: self._wat_layer})
        self.wrapper = NetworkWrapper(network, properties, options.precision)
        # An iteration that skips WAT leaves its parameters unused, and some networks always have unused ones.
        self._network: Callable[[Tensor], Tensor] = wrap_in_ddp(self.wrapper, options, find_unused_parameters=True)
        if not (self.wat or options.dist):  # WAT is random, and DDP communicates during the backward pass.
            self._network = GraphedNetwork(self.wrapper)

    def predict_outputs(self, targets: TrainingTargets) -> StudentOutputs:
        """Upscale the real and the synthetic LQ in one pass, through WAT (Eq. 1-3) with `wat_probability`."""
        if self.wat:
            self._wat_layer.active = bool(torch.rand(()) < self._wat_probability)
        has_synthetic_lq = targets.synthetic_lq is not None
        inputs = torch.cat([targets.lq, targets.synthetic_lq]) if targets.synthetic_lq is not None else targets.lq
        sr, synthetic_sr = self._network(inputs).tensor_split([len(targets.lq)])
        scale = self.wrapper.properties.scale
        return StudentOutputs(sr, synthetic_sr if has_synthetic_lq else sr, scale, self._uses_bicubic_downsampling)
