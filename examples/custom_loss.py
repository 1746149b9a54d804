"""A loss term that penalizes color shift. Enable it with `train.extra_losses`; see docs/extending.md."""

from basicsr.utils.registry import LOSS_REGISTRY
from torch import Tensor

from sodasr_plugin.losses.terms import LossTerm, StudentOutputs, TrainingTargets


@LOSS_REGISTRY.register()
class ColorShiftLoss(LossTerm):
    uses_pseudo_labels = False

    def __init__(self, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def forward(self, outputs: StudentOutputs, targets: TrainingTargets) -> Tensor:
        return self.loss_weight * (outputs.sr.mean((2, 3)) - targets.lq.mean((2, 3))).abs().mean()
