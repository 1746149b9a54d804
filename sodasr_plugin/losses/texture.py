"""Losses on the SR's high frequencies: the amount of texture, and checkerboard artifacts."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sodasr_plugin.image_ops import extract_high_frequencies, pad_symmetric
from sodasr_plugin.losses.terms import CriterionTerm, StudentOutputs, TrainingTargets, sum_loss_parts


class GridLoss(nn.Module):
    """The mean absolute value of the error's component that repeats every `period` pixels within a block.

    Args:
        period: The network's scale.
        repeats: The block size, in periods.
    """

    def __init__(self, loss_weight: NonNegativeFloat = 1.0, period: PositiveInt = 4, repeats: PositiveInt = 8) -> None:
        super().__init__()
        self.loss_weight, self.period, self.repeats = loss_weight, period, repeats

    def forward(self, output: Tensor, gt: Tensor) -> Tensor:
        rows, columns = (size - size % self.period for size in output.shape[-2:])
        phases = F.pixel_unshuffle((output - gt)[..., :rows, :columns].flatten(0, 1)[:, None], self.period)
        pattern = F.avg_pool2d(phases, self.repeats, ceil_mode=True)
        return self.loss_weight * (pattern - pattern.mean(1, keepdim=True)).abs().mean()


class TextureLoss(nn.Module):
    """mean(|E(output) - expected|), where E is the mean absolute value of the highest octave in each block.

    `expected` is E(pseudo_label). A GAN exaggerates its strongest edges, so `attenuate_strong_edges` multiplies it by
    clamp(sqrt(knee / E), least, most). The loss is two-sided, which rules out added noise, and compares the octave's
    two halves separately, which rules out a checkerboard.

    Args:
        knee: In 8-bit units.
        least: The minimum factor.
        most: The maximum factor. Slightly above 1, it offsets the smoothing caused by the pairs' L1 loss.
        block: The block size, in SR pixels.
    """

    def __init__(
        self,
        loss_weight: NonNegativeFloat = 1.0,
        knee: PositiveFloat = 2.0,
        least: Annotated[float, Field(ge=0, le=1)] = 0.55,
        most: Annotated[float, Field(ge=1)] = 1.0,
        block: PositiveInt = 16,
    ) -> None:
        super().__init__()
        self.loss_weight, self.knee, self.ratio_range, self.block = loss_weight, knee / 255, (least, most), block

    def forward(self, output: Tensor, pseudo_label: Tensor, attenuate_strong_edges: bool = False) -> Tensor:
        actual, expected = (
            F.avg_pool2d(_split_octave(extract_high_frequencies(x)).abs(), self.block, ceil_mode=True)
            for x in (output, pseudo_label)
        )
        if attenuate_strong_edges:
            fraction = (self.knee / expected.sum(1, keepdim=True)).sqrt().clamp(*self.ratio_range)
            expected = expected * fraction
        return self.loss_weight * (actual - expected).abs().sum(1).mean()


def _split_octave(octave: Tensor) -> Tensor:
    """Return two channels: the octave after a blur that removes a checkerboard, and the remainder."""
    coarser = F.avg_pool2d(F.avg_pool2d(pad_symmetric(octave, 1, 1, 1, 1), 2, 1), 2, 1)
    return torch.cat([coarser, octave - coarser], 1)


class TextureTerm(CriterionTerm):
    """criterion(sr, pseudo_label). Strong edges are attenuated only if synthetic pairs supply real ones."""

    def forward(self, outputs: StudentOutputs, targets: TrainingTargets) -> Tensor:
        if isinstance(self.criterion, TextureLoss):
            return self.criterion(
                outputs.sr, targets.pseudo_label, targets.synthetic_lq is not None or not len(targets.pseudo_hr)
            )
        return sum_loss_parts(self.criterion(outputs.sr, targets.pseudo_label))
