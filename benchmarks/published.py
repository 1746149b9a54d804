"""SODA-SR's iteration as published, with sequential fp32 passes. It is the speed baseline."""

import copy

import torch
from basicsr.archs import build_network
from torch import Tensor, nn
from torch.nn import functional as F

from sodasr_plugin.dihedral import ALL_TRANSFORMS, apply_transform, invert_transform
from sodasr_plugin.soda.discriminator import HighBandDiscriminator
from sodasr_plugin.soda.losses import VGGPerceptualLoss, WaveletHighLoss, WaveletLowLoss
from sodasr_plugin.soda.wat import WATArch


class GumbelSoftmax(nn.Module):
    def forward(self, logits: Tensor) -> Tensor:
        return F.gumbel_softmax(logits, tau=0.1)


class GumbelGate(nn.Module):
    def forward(self, logits: Tensor) -> Tensor:
        return torch.sigmoid((logits + torch.rand_like(logits).logit(1e-7)) / 0.1)


class PublishedStep:
    """With `every_part` off, only the 40 passes without their noise and Eq. 6-9 remain."""

    def __init__(self, network_g: dict, device: torch.device, every_part: bool) -> None:
        self.every_part = every_part
        self.student = build_network(network_g).to(device)
        self.teacher = copy.deepcopy(self.student).eval()
        self.low, self.high = WaveletLowLoss(0.1).to(device), WaveletHighLoss(0.005).to(device)
        students = [self.student]
        if every_part:
            for module in self.teacher.modules():
                for name, child in module.named_children():
                    if isinstance(child, nn.Softmax | nn.Sigmoid):
                        setattr(module, name, GumbelSoftmax() if isinstance(child, nn.Softmax) else GumbelGate())
            wat = WATArch(self.student.conv_after_body.in_channels).to(device)
            self.student.conv_after_body.register_forward_pre_hook(
                lambda _, x: wat(*x) if torch.rand(()) < 0.5 else None
            )
            self.perceptual = VGGPerceptualLoss(0.01, "vgg16").to(device)
            self.discriminator = HighBandDiscriminator().to(device)
            self.discriminator_optimizer = torch.optim.Adam(self.discriminator.parameters(), 1e-4)
            students.append(wat)
        self.optimizer = torch.optim.Adam(nn.ModuleList(students).parameters(), 2e-6)

    def predict_self_ensemble(self, lq: Tensor) -> Tensor:
        outputs = [
            invert_transform(self.teacher(apply_transform(lq, transform).contiguous()), transform)
            for transform in ALL_TRANSFORMS
        ]
        return torch.stack(outputs).mean(0)

    def __call__(self, lq: Tensor) -> None:
        with torch.no_grad():
            pseudo_labels = torch.stack([self.predict_self_ensemble(lq) for _ in range(5)])
            pseudo_label, confidence = (
                pseudo_labels.mean(0),
                1.5 - torch.sigmoid(pseudo_labels.var(0, correction=0) / 4e-4),
            )
        output = self.student(lq)
        loss = (confidence * (output - pseudo_label).abs()).mean() + self.low(output, lq)
        if self.every_part:
            loss = loss + self.perceptual(output, pseudo_label) + self.high(output, lq, self.discriminator)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if self.every_part:
            self.discriminator_optimizer.zero_grad()
            self.high.compute_discriminator_loss(output, lq, self.discriminator).backward()
            self.discriminator_optimizer.step()
        with torch.no_grad():
            for follower, leader in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                follower.mul_(0.999).add_(leader, alpha=0.001)
