"""The paper's losses: Eq. 8, the perceptual term of Eq. 12, and the wavelet losses of Eq. 9-11."""

from typing import Annotated

import torch
from basicsr.archs.vgg_arch import NAMES
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from sodasr_plugin.errors import suggest_name
from sodasr_plugin.networks.vgg import VGGType, load_vgg
from sodasr_plugin.schema import UserPath
from sodasr_plugin.soda.wavelets import WaveletBands


class VGGPerceptualLoss(nn.Module):
    """The sum over layers of weight * mean(|features(output) - features(label)|).

    Args:
        loss_weight: The weight of the whole.
        vgg_type: The paper uses `vgg19`.
        weights: A local file with torchvision's names. By default they come from the Hugging Face hub.
        layer_weights: By default the last convolution of each stage, weighted 0.1, 0.1, 1, 1, 1.
    """

    def __init__(
        self,
        loss_weight: NonNegativeFloat = 1.0,
        vgg_type: VGGType = "vgg19",
        weights: UserPath | None = None,
        layer_weights: dict[str, NonNegativeFloat] | None = None,
    ) -> None:
        super().__init__()
        names = NAMES[vgg_type]
        stage_ends = [names[index - 2] for index, name in enumerate(names) if name.startswith("pool")]
        layer_weights = layer_weights or dict(zip(stage_ends, (0.1, 0.1, 1.0, 1.0, 1.0), strict=True))
        for name in layer_weights.keys() - set(names):
            raise ValueError(f"layer_weights: {vgg_type} has no layer '{name}'{suggest_name(name, names)}")
        self.loss_weight = loss_weight
        self.layer_weights = {names.index(name): weight for name, weight in layer_weights.items()}
        self.layers = load_vgg(vgg_type, weights)[: max(self.layer_weights) + 1]
        self.normal: Tensor
        self.register_buffer("normal", torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1))
        for index in self.layer_weights:
            if index + 1 < len(self.layers) and isinstance(self.layers[index + 1], nn.ReLU):
                self.layers[index + 1] = nn.ReLU()  # In place, it would overwrite the features that we compare.

    def forward(self, output: Tensor, pseudo_label: Tensor) -> Tensor:
        with torch.no_grad():
            targets = self._extract_features(pseudo_label)
        pairs = zip(self._extract_features(output).items(), targets.values(), strict=True)
        return self.loss_weight * torch.stack([self.layer_weights[i] * F.l1_loss(a, b) for (i, a), b in pairs]).sum()

    def _extract_features(self, images: Tensor) -> dict[int, Tensor]:
        mean, std = self.normal
        x, features = (images - mean) / std, {}
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index in self.layer_weights:
                features[index] = x
        return features


class RectifiedL1Loss(nn.Module):
    """mean(confidence * |output - label|).

    BasicSR's weighted `L1Loss` divides by the sum of the weights, which would undo a low confidence.
    """

    def __init__(self, loss_weight: NonNegativeFloat = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def forward(self, output: Tensor, pseudo_label: Tensor, confidence: Tensor) -> Tensor:
        return self.loss_weight * (confidence * (output - pseudo_label).abs()).mean()


class _WaveletLoss(nn.Module):
    """`level` is the number of wavelet levels on the LQ; the paper's is 1."""

    def __init__(
        self, loss_weight: NonNegativeFloat = 1.0, wavelet: str = "haar", level: Annotated[int, Field(ge=1, le=3)] = 1
    ) -> None:
        super().__init__()
        self.loss_weight = loss_weight
        self.bands = WaveletBands(wavelet, level)


class WaveletLowLoss(_WaveletLoss):
    """Eq. 9: mean(|low(lq) - low(output)|)."""

    def forward(self, output: Tensor, lq: Tensor) -> Tensor:
        return self.loss_weight * F.l1_loss(self.bands(output, lq.shape)[0], self.bands(lq, lq.shape)[0])


class WaveletHighLoss(_WaveletLoss):
    """Eq. 10-11, with D the sigmoid of the discriminator's logits."""

    def forward(self, output: Tensor, lq: Tensor, discriminator: nn.Module) -> Tensor:
        """Eq. 10, for the student: -log D(high(output))."""
        logits = discriminator.requires_grad_(False)(self.bands(output, lq.shape)[1])
        discriminator.requires_grad_()
        return self.loss_weight * F.softplus(-logits).mean()

    def compute_discriminator_loss(self, output: Tensor, lq: Tensor, discriminator: nn.Module) -> Tensor:
        """Eq. 11: -log D(high(lq)) - log(1 - D(high(output)))."""
        bands = [self.bands(images, lq.shape)[1] for images in (lq, output.detach())]
        real, fake = discriminator(torch.cat(bands)).chunk(2)
        return F.softplus(-real).mean() + F.softplus(fake).mean()
