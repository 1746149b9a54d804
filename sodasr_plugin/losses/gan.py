"""An adversarial loss at the SR's scale. Unlike Eq. 10-11, it can judge texture finer than an LQ pixel."""

import torch
from torch import Tensor, nn

from sodasr_plugin.losses.terms import CriterionTerm, StudentOutputs, TrainingTargets


class GanTerm(CriterionTerm):
    """BasicSR's `GANLoss`, with patches of the real images as the discriminator's real samples."""

    uses_pseudo_labels = False
    uses_hr_patches = True
    discriminator: nn.Module

    def forward(self, outputs: StudentOutputs, targets: TrainingTargets) -> Tensor:
        logits = self.discriminator.requires_grad_(False)(outputs.sr)
        self.discriminator.requires_grad_()
        return self.criterion(logits, True, is_disc=False)

    def compute_discriminator_loss(
        self, outputs: StudentOutputs, targets: TrainingTargets, discriminator: nn.Module
    ) -> Tensor:
        logits = discriminator(torch.cat([targets.hr_patches, outputs.sr.detach()]))
        real_logits, fake_logits = logits.tensor_split([len(targets.hr_patches)])
        return self.criterion(real_logits, True, is_disc=True) + self.criterion(fake_logits, False, is_disc=True)
