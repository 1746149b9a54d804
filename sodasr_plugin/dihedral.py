"""The eight flips and rotations of an image, and the self-ensemble over them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

ALL_TRANSFORMS = tuple(range(8))
ORIENTATION_PRESERVING_TRANSFORMS = (0, 2)


def apply_transform(images: Tensor, transform: int) -> Tensor:
    """Transforms 0-3 rotate by multiples of 90 degrees; 4-7 mirror first."""
    return (images.flip(-1) if transform >= 4 else images).rot90(transform % 4, (-2, -1))


def invert_transform(images: Tensor, transform: int) -> Tensor:
    """The inverse of `to_view`."""
    upright = images.rot90(-(transform % 4), (-2, -1))
    return upright.flip(-1) if transform >= 4 else upright


def predict_transformed(
    network: Callable[[Tensor], Tensor], images: Tensor, transforms: Sequence[int], pixels: int
) -> Tensor:
    """Return invert(network(apply(images))) for each transform, as (transforms, B, C, H, W).

    Transforms that give the same shape share a forward pass of at most `pixels` input pixels.
    """
    square = images.shape[-2] == images.shape[-1]
    outputs = {}
    for parity in (0, 1):
        positions = [
            position for position, transform in enumerate(transforms) if (0 if square else transform % 2) == parity
        ]
        if positions:
            batch = torch.cat([apply_transform(images, transforms[position]) for position in positions])
            passes = [network(part) for part in batch.split(max(1, pixels // images[0, 0].numel()))]
            for position, output in zip(positions, torch.cat(passes).split(len(images)), strict=True):
                outputs[position] = invert_transform(output, transforms[position])
    return torch.stack([outputs[position] for position in range(len(transforms))])
