"""The paper's equations, each against a slow reference."""

import copy
import math

import numpy as np
import pytest
import pywt
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sodasr_plugin.dihedral import ALL_TRANSFORMS, apply_transform, invert_transform, predict_transformed
from sodasr_plugin.networks.modules import interpolate_weights
from sodasr_plugin.soda.discriminator import HighBandDiscriminator
from sodasr_plugin.soda.losses import RectifiedL1Loss, WaveletHighLoss, WaveletLowLoss
from sodasr_plugin.soda.uncertainty import GumbelNoise, compute_confidence, compute_mean_and_variance

sides = st.integers(1, 9)


@given(sides, sides, st.sampled_from(ALL_TRANSFORMS))
def test_invert_transform_is_the_inverse(height, width, transform):
    image = torch.rand(2, 3, height, width)
    assert torch.equal(invert_transform(apply_transform(image, transform), transform), image)


def test_eight_transforms_are_distinct():
    image = torch.arange(9).view(3, 3)
    assert len({tuple(apply_transform(image, transform).flatten().tolist()) for transform in ALL_TRANSFORMS}) == 8


@pytest.mark.parametrize("size", [(6, 6), (5, 8)])
@pytest.mark.parametrize("pixels", [1, 100, 10**6])
def test_batched_self_ensemble_matches_separate_passes(size, pixels):
    network = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.PixelShuffle(2)).requires_grad_(False)
    images, expected = torch.rand(3, 3, *size), []
    for mirrored in (False, True):
        for turns in range(4):
            seen = np.rot90(images.numpy()[..., ::-1] if mirrored else images.numpy(), turns, (2, 3))
            back = np.rot90(network(torch.from_numpy(seen.copy())).numpy(), -turns, (2, 3))
            expected.append(back[..., ::-1] if mirrored else back)
    torch.testing.assert_close(
        predict_transformed(network, images, ALL_TRANSFORMS, pixels), torch.from_numpy(np.stack(expected))
    )


@pytest.mark.parametrize("softmax", [nn.Softmax(-1), lambda x: x.softmax(-1), lambda x: torch.softmax(x, dim=-1)])
def test_eq5_is_gumbel_softmax(softmax):
    def apply_gumbel_softmax(logits):
        torch.manual_seed(1)
        with GumbelNoise(0.5):
            return softmax(logits.double())

    logits = torch.randn(20_000, 4)
    gumbel = (
        0.5 * apply_gumbel_softmax(torch.zeros_like(logits)).log()
    )  # Up to a constant in each row, which softmax ignores.
    assert (gumbel[:, 0] - gumbel[:, 1]).var() == pytest.approx(math.pi**2 / 3, rel=0.05)
    powers = torch.exp((logits.softmax(-1).log() + gumbel) / 0.5)
    torch.testing.assert_close(apply_gumbel_softmax(logits), powers / powers.sum(-1, keepdim=True), atol=1e-5, rtol=0)
    winners = apply_gumbel_softmax(torch.tensor([0.1, 0.2, 0.7]).log().expand(20_000, 3)).argmax(1)
    assert (winners.bincount() / 20_000).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.01)


def test_gumbel_gate_mean_equals_its_probability():
    with GumbelNoise(0.01):
        gates = nn.Sigmoid()(torch.full((50_000,), 1.0))
    assert gates.mean() == pytest.approx(1 / (1 + math.exp(-1)), abs=0.01)
    assert ((gates < 0.01) | (gates > 0.99)).float().mean() > 0.95


def test_eq6_to_8():
    samples, output = 0.5 + 0.03 * torch.randn(5, 20), torch.rand(20)
    total = 0
    for column, value in zip(samples.T.tolist(), output.tolist(), strict=True):
        mean = sum(column) / 5
        weight = 1.5 - 1 / (1 + math.exp(-sum((x - mean) ** 2 for x in column) / 5 / 4e-4))
        total += abs(weight * value - weight * mean)
    pseudo_label, variance = compute_mean_and_variance(samples)
    assert RectifiedL1Loss(2)(output, pseudo_label, compute_confidence(variance, 4e-4, 1.5)) == pytest.approx(
        2 * total / 20, rel=1e-5
    )


def compute_low_band(images, level, wavelet="haar"):
    return pywt.wavedec2(images.numpy(), wavelet, "periodization", level)[0] / 2**level


@pytest.mark.parametrize(("scale", "level"), [(2, 2), (4, 3)])
def test_eq9_compares_the_published_bands(scale, level):
    lq, output = torch.rand(2, 3, 8, 12), torch.rand(2, 3, 8 * scale, 12 * scale)
    expected = np.abs(compute_low_band(lq, 1) - compute_low_band(output, level)).mean()
    assert WaveletLowLoss(0.1)(output, lq) == pytest.approx(0.1 * expected, rel=1e-4)


@pytest.mark.parametrize("wavelet", ["haar", "db2", "bior2.2"])
def test_eq9_at_x3_with_any_wavelet(wavelet):
    lq, output = torch.rand(1, 1, 16, 12), torch.rand(1, 1, 48, 36)
    reduced = output.view(1, 1, 16, 3, 12, 3).mean((3, 5))
    expected = np.abs(compute_low_band(lq, 1, wavelet) - compute_low_band(reduced, 1, wavelet)).mean()
    assert WaveletLowLoss(wavelet=wavelet)(output, lq) == pytest.approx(expected, rel=1e-4)


def test_wavelet_losses_have_gradients_under_autocast_at_odd_sizes():
    output = torch.rand(1, 3, 27, 21, requires_grad=True)
    with torch.autocast("cpu"):
        WaveletLowLoss()(output.bfloat16(), torch.rand(1, 3, 9, 7)).backward()
    assert output.grad.abs().sum() > 0


@torch.no_grad()
def test_eq10_and_11():
    lq, output, discriminator = torch.rand(2, 3, 8, 8), torch.rand(2, 3, 32, 32), HighBandDiscriminator()

    def predict_probability(images, level):
        bands = np.stack(pywt.wavedec2(images.numpy(), "haar", "periodization", level)[1], 2) / 2**level
        return discriminator(torch.from_numpy(bands).flatten(1, 2)).sigmoid()

    real, fake, loss = predict_probability(lq, 1), predict_probability(output, 3), WaveletHighLoss(0.5)
    torch.testing.assert_close(loss(output, lq, discriminator), -0.5 * fake.log().mean())
    torch.testing.assert_close(
        loss.compute_discriminator_loss(output, lq, discriminator), -real.log().mean() - (1 - fake).log().mean()
    )


def test_eq4_pairs_weights_by_name():
    teacher = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    student = nn.ModuleDict({"b": nn.Linear(2, 2), "wat": nn.Linear(2, 2), "a": nn.Linear(2, 2)})
    before = copy.deepcopy(teacher.state_dict())
    interpolate_weights(teacher, student, 1 - 0.9)
    torch.testing.assert_close(
        teacher.state_dict(), {k: 0.9 * v + 0.1 * student.state_dict()[k] for k, v in before.items()}
    )


@pytest.mark.parametrize("masked", [False, True])
def test_eq5_reaches_fused_attention(masked):
    query, key, value = torch.randn(3, 2, 2, 5, 4)
    mask = torch.rand(5, 5).fill_diagonal_(1) > 0.3 if masked else None
    logits = query @ key.mT / 2 if mask is None else (query @ key.mT / 2).masked_fill(~mask, -torch.inf)
    outputs = []
    for attend in (
        lambda: logits.softmax(-1) @ value,
        lambda: nn.functional.scaled_dot_product_attention(query, key, value, mask),
    ):
        torch.manual_seed(1)
        with GumbelNoise(0.5) as noise:
            outputs.append(attend())
        assert noise.perturbation_count == 1
    torch.testing.assert_close(*outputs)


def test_eq5_reaches_torchs_multi_head_attention():
    layer, tokens = nn.MultiheadAttention(4, 2).requires_grad_(False), torch.randn(5, 3, 4)
    query, key, value = (x.reshape(5, 6, 2).transpose(0, 1) for x in (tokens @ layer.in_proj_weight.T).chunk(3, -1))
    torch.manual_seed(1)
    with GumbelNoise(0.5):
        expected = layer.out_proj(((query @ key.mT / 2**0.5).softmax(-1) @ value).transpose(0, 1).reshape(5, 3, 4))
    torch.manual_seed(1)
    with GumbelNoise(0.5):
        torch.testing.assert_close(layer(tokens, tokens, tokens)[0], expected)
