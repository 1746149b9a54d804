"""Multi-level deformable attention (Eq. 2), built on `grid_sample`."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

Shapes = list[tuple[int, int]]


def get_token_centers(shapes: Shapes, device: torch.device) -> Tensor:
    """The (x, y) position in [0, 1] of every token of every level, as (tokens, 2)."""
    axes = [[(torch.arange(size, device=device) + 0.5) / size for size in shape] for shape in shapes]
    return torch.cat([torch.cartesian_prod(ys, xs).flip(1) for ys, xs in axes])


class DeformableAttention(nn.Module):
    """Each token samples `points` learned positions on every level, for each head."""

    def __init__(self, channels: int, levels: int, heads: int, points: int) -> None:
        super().__init__()
        self.layout = (heads, levels, points)
        self.offsets = nn.Linear(channels, heads * levels * points * 2)
        self.weights = nn.Linear(channels, heads * levels * points)
        self.value = nn.Linear(channels, channels)
        self.output = nn.Linear(channels, channels)
        # Each head starts by looking one, two, ... pixels away in a direction of its own.
        angles = torch.arange(heads) * 2 * math.pi / heads
        rays = torch.stack([angles.cos(), angles.sin()], 1)[:, None, None] * torch.arange(1, points + 1)[:, None]
        nn.init.zeros_(self.offsets.weight)
        self.offsets.bias = nn.Parameter(rays.expand(heads, levels, points, 2).flatten().clone())

    def forward(self, query: Tensor, tokens: Tensor, shapes: Shapes) -> Tensor:
        """`query` and `tokens` are (B, N, C): the levels of the given `shapes`, flattened and joined."""
        heads = self.layout[0]
        sizes = torch.tensor(shapes).flip(1).to(query.device, non_blocking=True)
        offsets = self.offsets(query).unflatten(2, (*self.layout, 2)).float() / sizes[:, None]
        positions = get_token_centers(shapes, query.device)[:, None, None, None] + offsets
        grids = rearrange(2 * positions - 1, "b n h l k xy -> l (b h) n k xy")
        weights = self.weights(query).unflatten(2, (heads, -1)).float().softmax(-1)
        values = self.value(tokens).float().split([height * width for height, width in shapes], 1)
        samples = [
            F.grid_sample(
                rearrange(value, "b (y x) (h c) -> (b h) c y x", y=height, h=heads), grid, align_corners=False
            )
            for value, grid, (height, _) in zip(values, grids, shapes, strict=True)
        ]
        mixed = (torch.cat(samples, -1) * rearrange(weights, "b n h lk -> (b h) 1 n lk")).sum(-1)
        return self.output(rearrange(mixed, "(b h) c n -> b n (h c)", h=heads))
