import itertools
import math

import numpy as np
import pywt
import torch
from hypothesis import given
from hypothesis import strategies as st

from sodasr_plugin.soda.deformable_attention import DeformableAttention
from sodasr_plugin.soda.wat import BatchAttention, WATArch


def randomize_parameters(module):
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(0, 0.4)
    return module.eval()


@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20), st.integers(1, 20))
def test_wat_starts_as_identity_at_any_size(batch, channels, height, width):
    features = 255 * torch.randn(batch, channels, height, width)
    assert torch.equal(WATArch(channels)(features), features)


def test_wat_matches_wavelet_packet_transform():
    wat, features = randomize_parameters(WATArch(6)), torch.randn(2, 6, 16, 32)
    packets = [pywt.WaveletPacket2D(features.numpy(), "haar", "periodization", level) for level in wat.levels]
    for packet in packets:
        assert len(packet.get_level(packet.maxlevel)) == 4**packet.maxlevel
    lows = [packet["a" * packet.maxlevel] for packet in packets]
    changes = wat.augment_low_bands([torch.from_numpy(low.data) / 2**low.level for low in lows])
    for low, change in zip(lows, changes, strict=True):
        assert change.abs().mean() > 0.05
        low.data = low.data + change.numpy() * 2**low.level
    expected = np.mean([packet.reconstruct(update=False) for packet in packets], 0)
    torch.testing.assert_close(wat(features), torch.from_numpy(expected), atol=1e-4, rtol=1e-4)


def test_wat_is_equivariant_to_feature_scale():
    wat, features = randomize_parameters(WATArch(8)), torch.randn(2, 8, 9, 9)
    torch.testing.assert_close(wat(255 * features) / 255, wat(features), atol=1e-3, rtol=1e-3)


def test_eq1_attends_across_the_batch():
    attention, tokens = randomize_parameters(BatchAttention(4)), torch.randn(3, 5, 4)
    for position in range(5):
        query, key, value = attention.qkv(tokens[:, position]).chunk(3, -1)
        expected = attention.output((query @ key.T / math.sqrt(4)).softmax(-1) @ value)
        torch.testing.assert_close(attention(tokens)[:, position], expected)


def sample_bilinear(grid, y, x):
    corners = itertools.product((math.floor(y), math.floor(y) + 1), (math.floor(x), math.floor(x) + 1))
    inside = [(i, j) for i, j in corners if 0 <= i < grid.shape[0] and 0 <= j < grid.shape[1]]
    return sum((1 - abs(y - i)) * (1 - abs(x - j)) * grid[i, j] for i, j in inside)


def test_eq2_against_a_loop():
    shapes, heads, points = [(3, 4), (2, 2)], 2, 3
    attention = randomize_parameters(DeformableAttention(6, len(shapes), heads, points))
    query, tokens = torch.randn(2, 2, 16, 6)
    positions = [
        ((i + 0.5) / height, (j + 0.5) / width) for height, width in shapes for i in range(height) for j in range(width)
    ]
    mixed = torch.zeros(2, 16, heads, 3)
    for sample, (token, (y, x)), head in itertools.product(range(2), enumerate(positions), range(heads)):
        values = attention.value(tokens[sample]).view(16, heads, 3)[:, head].split([12, 4])
        offsets = attention.offsets(query[sample, token]).view(heads, 2, points, 2)[head]
        weights = attention.weights(query[sample, token]).view(heads, -1)[head].softmax(0).view(2, points)
        for (level, (height, width)), point in itertools.product(enumerate(shapes), range(points)):
            dx, dy = offsets[level, point].tolist()
            value = sample_bilinear(values[level].view(height, width, 3), y * height + dy - 0.5, x * width + dx - 0.5)
            mixed[sample, token, head] += weights[level, point] * value
    torch.testing.assert_close(
        attention(query, tokens, shapes), attention.output(mixed.flatten(2)), atol=1e-5, rtol=1e-4
    )


def test_eq3_and_its_residuals_against_plain_arithmetic():
    """With Eq. 1 and 2 held to loops above: normalize, attend, add; normalize, apply the MLP, add."""
    wat = randomize_parameters(WATArch(4, levels=(1, 2), num_heads=2))
    bands, shapes = [torch.randn(3, 4, 2, 4), torch.randn(3, 4, 1, 2)], [(2, 4), (1, 2)]
    tokens = torch.stack(
        [band[:, :, i, j] for band in bands for i in range(band.shape[2]) for j in range(band.shape[3])], 1
    )
    unit = tokens.square().mean().sqrt()

    def apply_layer_norm(x, layer):
        centered = x - x.mean(-1, keepdim=True)
        return centered / (centered.square().mean(-1, keepdim=True) + 1e-5).sqrt() * layer.weight + layer.bias

    positions = [
        (n, (j + 0.5) / w, (i + 0.5) / h) for n, (h, w) in enumerate(shapes) for i in range(h) for j in range(w)
    ]
    waves = [[f(math.pi * at) for f in (math.sin, math.cos) for at in (x, y)] for _, x, y in positions]
    embedding = torch.tensor(waves) + wat.level_embedding[[level for level, _, _ in positions]]
    first = tokens / unit + wat.batch_attention(apply_layer_norm(tokens / unit, wat.norms[0]))
    second = (
        wat.cross_level(
            apply_layer_norm(first, wat.norms[1]) + embedding, apply_layer_norm(first, wat.norms[1]), shapes
        )
        + first
    )
    hidden = apply_layer_norm(second, wat.norms[2]) @ wat.mlp[0].weight.T + wat.mlp[0].bias
    third = (hidden * (1 + torch.erf(hidden / 2**0.5)) / 2) @ wat.mlp[2].weight.T + wat.mlp[2].bias + second
    changed = torch.cat(
        [
            (band + change).flatten(2).transpose(1, 2)
            for band, change in zip(bands, wat.augment_low_bands(bands), strict=True)
        ],
        1,
    )
    torch.testing.assert_close(changed, third * unit, atol=1e-4, rtol=1e-4)
