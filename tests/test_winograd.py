"""The CPU's Winograd kernel, against direct convolution."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import build_seeded_network, make_arch_config
from torch import nn
from torch.nn import functional as F

from sodasr_plugin.inference.backends.fused_networks import FusedRRDBNet, FusedSRVGGNet
from sodasr_plugin.inference.backends.selection import select_backend
from sodasr_plugin.inference.backends.winograd import WinogradConv
from sodasr_plugin.inference.backends.winograd_layers import WinogradConvLayer, WinogradRRDB
from sodasr_plugin.inference.wrapper import NetworkWrapper
from sodasr_plugin.networks.modules import interpolate_weights
from sodasr_plugin.networks.properties import detect_network_properties
from sodasr_plugin.training.optimizers import build_optimizer
from sodasr_plugin.training.options import OptimizerOptions

RRDB_CONFIG = make_arch_config("RRDBNet", num_feat=32, num_grow_ch=32, num_block=2)


def wrap_network(network):
    return NetworkWrapper(network, detect_network_properties(network), "fp32")


def contains_layer(wrapper, layer_type):
    return any(isinstance(layer, layer_type) for layer in wrapper.optimized_network.modules())


@pytest.fixture
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("vector_width", [8, 16])
@torch.no_grad()
def test_kernel_matches_direct_convolution_and_writes_only_its_channels(vector_width, three_threads):
    sizes, channel_counts = st.integers(1, 40), st.sampled_from([32, 64, 96])

    @given(st.integers(1, 3), sizes, sizes, channel_counts, channel_counts, st.integers(1, 2), st.integers(0, 2))
    def check_property(count, height, width, in_channels, out_channels, upsampling, residual_count):
        layer, source = nn.Conv2d(in_channels, out_channels, 3, padding=1), torch.randn(count, height, width, 100)
        buffer, *residuals = torch.randn(1 + residual_count, count, height * upsampling, width * upsampling, 110)
        slope, expected = torch.rand(out_channels), buffer.clone()
        value = F.prelu(
            layer(F.interpolate(source[..., :in_channels].permute(0, 3, 1, 2), scale_factor=upsampling)), slope
        )
        value = value.permute(0, 2, 3, 1)
        for residual in residuals:
            value = value * 0.3 + residual[..., :out_channels]
        expected[..., 5 : 5 + out_channels] = value
        WinogradConv(layer, slope, vector_width)(source, buffer[..., 5:], tuple(residuals), 0.3, upsampling)
        torch.testing.assert_close(buffer, expected, atol=2e-4, rtol=0)

    check_property()


@pytest.mark.parametrize(
    "source", [torch.zeros(1, 8, 8, 16), torch.zeros(1, 32, 8, 8).permute(0, 2, 3, 1), torch.zeros(1, 8, 8, 32).half()]
)
def test_kernel_rejects_tensors_that_it_would_overrun(source):
    with pytest.raises(ValueError, match="channels-last float32"):
        WinogradConv(nn.Conv2d(32, 32, 3, padding=1))(source)


@pytest.mark.parametrize(
    ("config", "layer_type"),
    [
        (RRDB_CONFIG, FusedRRDBNet),
        (RRDB_CONFIG | {"scale": 2}, FusedRRDBNet),
        (make_arch_config("SRVGGNetCompact", num_feat=64, num_conv=3), FusedSRVGGNet),
        (make_arch_config("SRVGGNetCompact", 2, 1, num_feat=32, act_type="leakyrelu"), FusedSRVGGNet),
        (make_arch_config("RCAN", num_feat=32), WinogradConvLayer),
    ],
)
@torch.no_grad()
def test_optimized_network_has_the_same_output(config, layer_type):
    network, lq = build_seeded_network(config), torch.rand(2, config["num_in_ch"], 22, 38)
    wrapper = select_backend(network, detect_network_properties(network), "fp32", 0)
    assert contains_layer(wrapper, layer_type)
    torch.testing.assert_close(wrapper(lq), network(lq), atol=1e-4, rtol=0)


def test_dense_blocks_pass_gradients_follow_weight_updates_and_skip_related_blocks():
    network, other, lq = build_seeded_network(RRDB_CONFIG), build_seeded_network(RRDB_CONFIG), torch.rand(1, 3, 20, 21)
    wrapper = wrap_network(network)
    wrapper(lq).sum().backward()
    assert contains_layer(wrapper, WinogradRRDB) and all(weight.grad is not None for weight in network.parameters())
    with torch.no_grad():
        for weight in other.body.parameters():
            weight.normal_(0, 0.05)
        before = wrapper(lq)
        interpolate_weights(network, other, 1)
        assert not torch.allclose(before, network(lq), atol=1e-4)
        torch.testing.assert_close(wrapper(lq), network(lq), atol=1e-5, rtol=0)
        network.body[0].rdb2.lrelu = nn.Sigmoid()
    assert not contains_layer(wrap_network(network), WinogradRRDB)


@pytest.mark.parametrize("is_trained", [False, True])
def test_layer_has_the_gradients_of_direct_convolution(is_trained):
    layer = nn.Conv2d(32, 64, 3, padding=1).requires_grad_(is_trained)
    features = torch.randn(2, 32, 31, 37, requires_grad=True)
    inputs, results = [features, *layer.parameters()] if is_trained else [features], []
    for module in (layer, WinogradConvLayer(layer)):
        output = module(features)
        results.append((output.grad_fn.name(), torch.autograd.grad(F.softplus(output.mul_(2)).mean(), inputs)))
    assert "Winograd" in results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("optimizer_type", ["Adam", "AdamW", "SOAP"])
def test_layer_uses_the_weights_after_each_optimizer_step(optimizer_type):
    layer, features = nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 48, 48)
    replacement = WinogradConvLayer(layer)
    optimizer = build_optimizer(layer, OptimizerOptions(type=optimizer_type, lr=0.01))
    for _ in range(2):
        replacement(features).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(replacement(features), layer(features), atol=2e-4, rtol=0)


@torch.inference_mode()
def test_network_that_was_loaded_in_inference_mode_is_fused():
    network, lq = build_seeded_network(RRDB_CONFIG), torch.rand(1, 3, 20, 20)
    wrapper = wrap_network(network)
    assert contains_layer(wrapper, WinogradRRDB)
    torch.testing.assert_close(wrapper(lq), network(lq), atol=1e-4, rtol=0)
