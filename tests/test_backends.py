"""Each optimized implementation, against its reference."""

import copy

import pytest
import pytorch_optimizer
import torch
from spandrel.architectures.CRAFT import CRAFT
from spandrel.architectures.DCTLSA import DCTLSA
from support import build_seeded_network, make_arch_config
from torch import nn

from sodasr_plugin.inference.backends import attention, cpu
from sodasr_plugin.inference.backends.reparameterization import FoldedUpsampler
from sodasr_plugin.inference.wrapper import NetworkWrapper, move_to_device
from sodasr_plugin.networks.properties import detect_network_properties
from sodasr_plugin.training.soap import SOAP


def wrap_network(network):
    properties = detect_network_properties(network.eval())
    return NetworkWrapper(move_to_device(network, properties, torch.device("cpu")), properties, "fp32")


def contains_layer(wrapper, kind):
    return any(isinstance(layer, kind) for layer in wrapper.modules())


@pytest.mark.parametrize("scale", [2, 3, 4, 8])
def test_folded_upsampler_matches_output_and_gradients(scale):
    network = build_seeded_network(make_arch_config("EDSR", scale)).double()
    plain = nn.Sequential(*network.upsample, network.conv_last)
    features = torch.randn(2, 8, 13, 17, dtype=torch.float64, requires_grad=True)
    pull = torch.randn(2, 3, 13 * scale, 17 * scale)
    outputs = [layers(features) for layers in (plain, FoldedUpsampler(list(plain)))]
    gradients = [torch.autograd.grad((output * pull).sum(), [features, *plain.parameters()]) for output in outputs]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients)


def test_upsampler_with_activation_is_not_folded():
    class Bent(nn.Module):
        def __init__(self):
            super().__init__()
            self.upsample = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.PixelShuffle(2))
            self.conv_last = nn.Conv2d(4, 3, 3, padding=1)

        def forward(self, lq):
            return self.conv_last(self.upsample(lq).relu())

    assert contains_layer(
        wrap_network(build_seeded_network(make_arch_config("RCAN"))), FoldedUpsampler
    ) and not contains_layer(wrap_network(Bent()), FoldedUpsampler)


@pytest.mark.parametrize(
    ("make", "kinds"),
    [
        (
            lambda: build_seeded_network(make_arch_config("SwinIR pixelshuffle", 2)),
            [attention.SwinAttention, cpu.ChunkedMlp],
        ),
        (
            lambda: CRAFT(depths=[1], num_heads=[6], upscale=2),
            [attention.RectangleAttention, cpu.ChannelNorm, cpu.ChunkedGatedFeedForward],
        ),
        (lambda: DCTLSA(nf=10, upscale=2), [attention.LinearAttention]),
    ],
    ids=["SwinIR", "CRAFT", "DCTLSA"],
)
@torch.no_grad()
def test_cpu_layer_replacements_match_eager_output(make, kinds, monkeypatch):
    monkeypatch.setattr(cpu, "_CACHED_PIXELS", 500)
    torch.manual_seed(0)
    wrapper, images = wrap_network(make()), torch.rand(2, 3, 32, 48)
    optimized = cpu.optimize_for_cpu(wrapper)
    assert all(contains_layer(optimized, kind) and not contains_layer(wrapper, kind) for kind in kinds)
    torch.testing.assert_close(optimized(images), wrapper.network(images.clone()), atol=1e-4, rtol=0)


def test_stacked_soap_matches_library_soap():
    torch.manual_seed(0)
    parameters = [
        nn.Parameter(torch.randn(shape).double()) for shape in [(4, 3, 3, 3), (4, 3, 3, 3), (5, 5), (4,), (4,)]
    ]
    reference_parameters = [
        nn.Parameter(each.flatten(2) if each.ndim == 4 else each) for each in copy.deepcopy(parameters)
    ]
    settings = {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-8, "weight_decay": 0}
    optimizers = SOAP(parameters, **settings), pytorch_optimizer.SOAP(reference_parameters, **settings)
    for _ in range(25):
        for a, b in zip(parameters, reference_parameters, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.view_as(b).clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(
        [a.flatten() for a in parameters], [b.flatten() for b in reference_parameters], atol=1e-5, rtol=0
    )
