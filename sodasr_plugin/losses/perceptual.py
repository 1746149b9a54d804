"""LPIPS and DISTS as losses."""

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from sodasr_plugin.inference.backends.winograd_layers import replace_convolutions
from sodasr_plugin.networks.vgg import Dists, Lpips
from sodasr_plugin.schema import UserPath


class _DistanceLoss(nn.Module):
    """`weights` is a local VGG-16 with torchvision's names. By default it comes from the Hugging Face hub."""

    kind: type[Lpips | Dists]

    def __init__(self, loss_weight: NonNegativeFloat = 1.0, weights: UserPath | None = None) -> None:
        super().__init__()
        self.loss_weight, self.distance = loss_weight, replace_convolutions(self.kind(weights))

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return self.loss_weight * self.distance(output, target).mean()


class LPIPSLoss(_DistanceLoss):
    """LPIPS (Zhang et al., 2018): a calibrated distance between VGG features at each position."""

    kind = Lpips


class DISTSLoss(_DistanceLoss):
    """DISTS (Ding et al., 2020): compares statistics of VGG features, so it tolerates resampled texture."""

    kind = Dists
