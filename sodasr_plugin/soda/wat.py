"""The Wavelet Augmentation Transformer: Eq. 1-3."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from einops import rearrange
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sodasr_plugin.soda.deformable_attention import DeformableAttention, Shapes, get_token_centers


class BatchAttention(nn.Module):
    """Eq. 1: at each position, every sample of the batch attends to all the others."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(channels, 3 * channels)
        self.output = nn.Linear(channels, channels)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens.transpose(0, 1)).chunk(3, -1)
        return self.output(F.scaled_dot_product_attention(query, key, value)).transpose(0, 1)


class WATArch(nn.Module):
    """Mixes the low-frequency content of deep features across a batch and across wavelet levels.

    It starts as the identity and takes features of any size. Only Haar low bands change, and those are
    block means, so decomposition is average pooling and reconstruction adds each block's change back.

    Args:
        num_feat: Feature channels. `SODAModel` fills it in.
        levels: The wavelet levels.
        num_heads: Heads of the deformable attention, lowered to the nearest divisor of `num_feat`.
        num_points: Places that each head samples on each level.
        mlp_ratio: The MLP's width over `num_feat`.
        dropout: Dropout on each residual branch.
    """

    def __init__(
        self,
        num_feat: PositiveInt,
        levels: Annotated[Sequence[Annotated[int, Field(ge=1, le=8)]], Field(min_length=1)] = (1, 2, 3, 4),
        num_heads: PositiveInt = 6,
        num_points: PositiveInt = 4,
        mlp_ratio: PositiveInt = 4,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.25,
    ) -> None:
        super().__init__()
        heads = max(count for count in range(1, num_heads + 1) if num_feat % count == 0)
        self.levels = tuple(levels)
        self.norms = nn.ModuleList(nn.LayerNorm(num_feat) for _ in range(3))
        self.batch_attention = BatchAttention(num_feat)
        self.level_embedding = nn.Parameter(0.02 * torch.randn(len(levels), num_feat))
        self.cross_level = DeformableAttention(num_feat, len(levels), heads, num_points)
        hidden = mlp_ratio * num_feat
        self.mlp = nn.Sequential(nn.Linear(num_feat, hidden), nn.GELU(), nn.Linear(hidden, num_feat))
        self.dropout = nn.Dropout(dropout)
        for last in (self.batch_attention.output, self.cross_level.output, self.mlp[-1]):
            for parameter in last.parameters():
                nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        height, width = features.shape[-2:]
        bands = [F.avg_pool2d(features.float(), 2**level, ceil_mode=True) for level in self.levels]
        changes = [
            F.interpolate(change, scale_factor=2**level)[..., :height, :width]
            for level, change in zip(self.levels, self.augment_low_bands(bands), strict=True)
        ]
        return features + torch.stack(changes).mean(0).to(features.dtype)

    def augment_low_bands(self, bands: list[Tensor]) -> list[Tensor]:
        """The change to each level's low band, given as block means (B, C, h, w)."""
        shapes = [(band.shape[-2], band.shape[-1]) for band in bands]
        before = torch.cat([rearrange(band, "b c h w -> b (h w) c") for band in bands], 1)
        # Feature magnitudes differ between networks; normalizing lets one learning rate suit all.
        unit = before.detach().square().mean().sqrt() + 1e-6
        start = before / unit
        x = start + self.dropout(self.batch_attention(self.norms[0](start)))
        normed = self.norms[1](x)
        x = x + self.dropout(self.cross_level(normed + self._compute_embedding(shapes), normed, shapes))
        x = x + self.dropout(self.mlp(self.norms[2](x)))
        changes = ((x - start) * unit).split([height * width for height, width in shapes], 1)
        return [change.transpose(1, 2).unflatten(2, shape) for change, shape in zip(changes, shapes, strict=True)]

    def _compute_embedding(self, shapes: Shapes) -> Tensor:
        """A sinusoid of each token's position, plus a learned vector for its level."""
        channels, device = self.level_embedding.shape[1], self.level_embedding.device
        rates = math.pi * torch.logspace(0, 4, math.ceil(channels / 4), base=2, device=device)
        phases = (get_token_centers(shapes, device)[:, :, None] * rates).flatten(1)
        levels = [
            row.expand(height * width, -1) for row, (height, width) in zip(self.level_embedding, shapes, strict=True)
        ]
        return torch.cat([phases.sin(), phases.cos()], 1)[:, :channels] + torch.cat(levels)
