"""The inputs of a loss, and `LossTerm`, the interface of every loss that is not the paper's."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from sodasr_plugin.image_ops import downsample_bicubic


@dataclass(frozen=True)
class TrainingTargets:
    """What a training strategy builds from a batch. Images are (B, C, H, W) in [0, 1]; unused ones are empty."""

    lq: Tensor
    """Real LQ patches."""
    pseudo_label: Tensor
    """The teacher's SR of `lq`, after any correction."""
    confidence: Tensor
    """Eq. 7. It broadcasts to `pseudo_label`."""
    deconvolved_lq: Tensor
    """An estimate of `lq` without its degradation; `lq` itself if none was estimated."""
    hr_patches: Tensor
    """Patches of the real images, at the size of the SR."""
    pseudo_hr: Tensor
    """The ground truth of the training pairs."""
    synthetic_lq: Tensor | None = None
    """`pseudo_hr` after the estimated degradation. None if the pairs' input is `lq`."""


@dataclass(frozen=True)
class StudentOutputs:
    """The student's predictions for one `TrainingTargets`."""

    sr: Tensor
    """The SR of `lq`."""
    synthetic_sr: Tensor
    """The prediction of `pseudo_hr`."""
    scale: int
    uses_bicubic_downsampling: bool

    @cached_property
    def downsampled_sr(self) -> Tensor:
        """`sr` at the LQ size: by the paper's block mean, or bicubic where a degradation was estimated."""
        downsample = downsample_bicubic if self.uses_bicubic_downsampling else F.avg_pool2d
        return downsample(self.sr, self.scale)


class LossTerm(nn.Module):
    """A loss for `train.extra_losses`. Its class attributes declare which inputs an iteration must compute."""

    uses_pseudo_labels = True
    """It reads `pseudo_label` or `confidence`. If no loss does, and the strategy does not, the teacher is skipped."""
    uses_real_lq = True
    """It reads `lq`, `sr` or `downsampled_sr`."""
    uses_synthetic_pairs = False
    """It reads `pseudo_hr` or `synthetic_sr`. This enables the degradation estimate."""
    uses_hr_patches = False
    """It reads `hr_patches`."""

    def forward(self, outputs: StudentOutputs, targets: TrainingTargets) -> Tensor:
        """Return the weighted scalar loss."""
        raise NotImplementedError


class CriterionTerm(LossTerm):
    """Base of the terms that apply `criterion`, a loss between two image batches."""

    def __init__(self, criterion: nn.Module) -> None:
        super().__init__()
        self.criterion = criterion


class PairTerm(CriterionTerm):
    """criterion(synthetic_sr, pseudo_hr)."""

    uses_pseudo_labels = False
    uses_real_lq = False
    uses_synthetic_pairs = True

    def forward(self, outputs: StudentOutputs, targets: TrainingTargets) -> Tensor:
        return sum_loss_parts(self.criterion(outputs.synthetic_sr, targets.pseudo_hr))


class BackProjectionTerm(CriterionTerm):
    """criterion(downsampled_sr, the downsampled back-projected pseudo-label)."""

    def forward(self, outputs: StudentOutputs, targets: TrainingTargets) -> Tensor:
        return sum_loss_parts(self.criterion(outputs.downsampled_sr, targets.deconvolved_lq))


def sum_loss_parts(loss: Any) -> Tensor:
    """BasicSR's `PerceptualLoss` returns a perceptual and a style loss, either of which may be None."""
    return sum(part for part in loss if part is not None) if isinstance(loss, tuple) else loss  # type: ignore[return-value]
