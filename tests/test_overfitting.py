"""The overfitting checks, on networks whose outputs are known."""

import torch
from support import STARTER

from sodasr_plugin.analysis.overfitting import can_upscale_reference, has_learned_content
from sodasr_plugin.degradation.model import Degradation, apply_gaussian_blur
from sodasr_plugin.inference.wrapper import NetworkWrapper
from sodasr_plugin.networks.loader import load_network


class FilteredNetwork(torch.nn.Module):
    def __init__(self, network, sharpening):
        super().__init__()
        self.network, self.sharpening = network, sharpening

    def forward(self, lq):
        return self.network(lq + self.sharpening * (lq - apply_gaussian_blur(lq, 0.6)))


def wrap_with_filter(sharpening):
    source = load_network(STARTER)
    return NetworkWrapper(FilteredNetwork(source.network, sharpening), source.properties, "fp32")


@torch.no_grad()
def test_network_that_is_worse_on_the_degraded_reference_is_detected():
    source, degradation = wrap_with_filter(0), Degradation.create_gaussian(blur=0.6)
    assert not has_learned_content(source, wrap_with_filter(1), degradation)
    assert has_learned_content(source, wrap_with_filter(-1), degradation)


@torch.no_grad()
def test_network_that_would_not_load_is_detected():
    assert can_upscale_reference(wrap_with_filter(0), wrap_with_filter(1))
    assert not can_upscale_reference(wrap_with_filter(0), wrap_with_filter(40))
