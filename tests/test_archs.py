"""Real steps on every kind of network."""

import pytest
import torch
from basicsr.archs import build_network
from basicsr.utils.registry import ARCH_REGISTRY
from spandrel.architectures.SPAN import SPAN
from support import PAPER_PARTS, build_seeded_network, build_soda_model, make_arch_config, make_options, run_steps
from torch import nn

from sodasr_plugin.errors import SodaError
from sodasr_plugin.networks.properties import detect_network_properties
from sodasr_plugin.soda.insertion import find_insertion_point

EVERYTHING = PAPER_PARTS | {"train.wat_probability": 1, "train.optim_g.lr": 1e-4}
SITES = {
    "EDSR": "conv_after_body",
    "RCAN": "conv_after_body",
    "SwinIR pixelshuffle": "conv_after_body",
    "SwinIR pixelshuffledirect": "conv_after_body",
    "MSRResNet": "upconv1",
    "SRVGGNetCompact": "body.4",
    "ECBSR": "backbone.2",
}
SWEEP = [
    *((name, scale, 3) for name in SITES for scale in (2, 3, 4)),
    *(("RRDBNet", scale, channels) for scale, channels in ((2, 3), (4, 3), (2, 1))),
    ("SwinIR nearest+conv", 4, 3),
    *((name, 2, 1) for name in ("SwinIR pixelshuffle", "MSRResNet", "SRVGGNetCompact", "ECBSR")),
]


@ARCH_REGISTRY.register()
class Stranger(nn.Module):
    """Unlike BasicSR's archs in its names, and in behaving differently in training."""

    def __init__(self, upscale):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 10, 3, padding=1), nn.BatchNorm2d(10), nn.Dropout(0.3), nn.GELU())
        self.mix = nn.Conv2d(10, 3 * upscale**2, 3, padding=1)
        self.grow = nn.PixelShuffle(upscale)

    def forward(self, x):
        return self.grow(self.mix(self.stem(x)))


def assert_adapts(opt):
    model = build_soda_model(opt)
    source = {name: value.clone() for name, value in model.net_g.state_dict().items()}
    lq = torch.rand(2, model.properties.channels, 17, 21)
    torch.testing.assert_close(model.student.wrapper(lq), model.teacher.wrapper(lq), atol=1e-4, rtol=1e-4)
    run_steps(model, range(1, 4))
    for part in (model.net_wat, model.net_d):
        assert all(parameter.grad.abs().sum() > 0 for parameter in part.parameters())
    log = model.get_current_log()
    assert {"l_rec", "l_low", "l_high_g", "l_high_d", "l_pair"} < log.keys()
    assert log["confidence_min"] < log["confidence"] <= 1
    model.save(-1, -1)
    saved = torch.load(f"{model.opt['path']['models']}/net_g_3.pth")
    for weights in saved.values():
        assert weights.keys() == source.keys()
        assert any(not torch.equal(weights[name], source[name]) for name in source)
    return model, saved


@pytest.mark.parametrize(("name", "scale", "channels"), SWEEP)
def test_every_arch_trains_with_all_paper_parts(tmp_path, name, scale, channels):
    block = make_arch_config(name, scale, channels)
    _, saved = assert_adapts(make_options(tmp_path, block, build_seeded_network(block), **EVERYTHING))
    build_network(block).load_state_dict(saved["params_ema"])


@pytest.mark.parametrize("name", ["EDSR", "RCAN"])
def test_one_channel_edsr_and_rcan_are_rejected(tmp_path, name):
    """BasicSR's EDSR and RCAN subtract a three-channel mean whatever they are given, so no gray one can exist."""
    block = make_arch_config(name, 2, 1)
    with pytest.raises(SodaError, match="not a single-image network"):
        build_soda_model(make_options(tmp_path, block, build_seeded_network(block)))


def test_swinir_without_an_upsampler(tmp_path):
    block = make_arch_config("SwinIR ", 1)
    model = build_soda_model(
        make_options(tmp_path, block, build_seeded_network(block), **EVERYTHING, **{"train.cross_scale_opt": None})
    )
    run_steps(model, [1])
    assert model.get_current_log()["l_rec"] > 0


def test_unknown_arch_keeps_batch_norm_statistics(tmp_path):
    block = {"type": "Stranger", "upscale": 3}
    _, saved = assert_adapts(make_options(tmp_path, block, build_seeded_network(block), **EVERYTHING))
    assert torch.equal(saved["params"]["stem.1.running_var"], torch.ones(10))


def test_span_trains_branches_and_saves_current_fused_weights(tmp_path):
    span = SPAN(num_in_ch=3, num_out_ch=3, feature_channels=8, upscale=2, norm=False)
    _, saved = assert_adapts(make_options(tmp_path, {"type": "SpandrelArch"}, span, scale=2, **EVERYTHING))
    assert not torch.equal(saved["params_ema"]["conv_1.sk.weight"], span.conv_1.sk.weight)
    span.load_state_dict(saved["params_ema"])
    span.eval()(torch.rand(1, 3, 8, 8))
    torch.testing.assert_close(span.state_dict(), saved["params_ema"])


@pytest.mark.parametrize(("name", "site"), [*SITES.items(), ("RRDBNet", "conv_body")])
def test_default_insertion_point(name, site):
    network = build_seeded_network(make_arch_config(name))
    assert find_insertion_point(network, detect_network_properties(network)).name == site


def test_insertion_point_option(tmp_path):
    network = build_seeded_network(make_arch_config("EDSR"))
    assert find_insertion_point(network, detect_network_properties(network), "body.1").name == "body.1"
    with pytest.raises(SodaError, match=r"wat_site.*did you mean 'conv_last'"):
        find_insertion_point(network, detect_network_properties(network), "conv_lats")


def test_video_network_is_rejected(tmp_path):
    block = {"type": "BasicVSR", "num_feat": 8, "num_block": 1}
    with pytest.raises(SodaError, match=r"BasicVSR is not a single-image network.*video"):
        build_soda_model(make_options(tmp_path, block, build_seeded_network(block), scale=4))


def test_gumbel_is_rejected_without_softmax_or_gate(tmp_path):
    with pytest.raises(SodaError, match="no softmax or gate"):
        build_soda_model(make_options(tmp_path, make_arch_config("EDSR"), **{"train.teacher.uncertainty": "gumbel"}))


@pytest.mark.parametrize("name", ["RCAN", "SwinIR pixelshuffledirect"])
def test_bf16_keeps_fp32_weights_and_updates_ema(tmp_path, name):
    model = build_soda_model(
        make_options(tmp_path, make_arch_config(name), precision="bf16", **{"train.ema_decay": 0.999})
    )
    before = model.net_g_ema.conv_first.weight.clone()
    run_steps(model, [1, 2])
    for network in (model.net_g, model.net_g_ema):
        assert torch.equal(network.mean.flatten(), torch.tensor([0.4488, 0.4371, 0.4040]))
        assert network.conv_first.weight.dtype == torch.float32
    assert not torch.equal(model.net_g_ema.conv_first.weight, before)
