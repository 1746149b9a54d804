"""The discriminator of Eq. 10-11. The authors did not release theirs; this architecture is ours."""

import copy
from typing import Any

import torch
from basicsr.utils.registry import ARCH_REGISTRY
from pydantic import PositiveInt
from torch import Tensor, nn

from sodasr_plugin.errors import SodaError, format_error
from sodasr_plugin.networks.properties import NetworkProperties
from sodasr_plugin.schema import build_component
from sodasr_plugin.training.options import RunOptions


class HighBandDiscriminator(nn.Module):
    """Gives a logit for each neighbourhood of the wavelet high bands: photo (high) or reduced output (low).

    Args:
        num_in_ch: Three bands for each image channel. `SODAModel` fills it in.
        num_feat: Channels of the first layer.
    """

    GAIN = 16
    """High bands are a few 8-bit units in amplitude; this brings them near unit scale."""

    def __init__(self, num_in_ch: PositiveInt = 9, num_feat: PositiveInt = 32) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(num_in_ch, num_feat, 3, padding=1),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(num_feat, 2 * num_feat, 3, stride=2, padding=1),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(2 * num_feat, 2 * num_feat, 3, padding=1),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(2 * num_feat, 1, 1),
        )

    def forward(self, bands: Tensor) -> Tensor:
        return self.body(bands * self.GAIN)


def build_discriminator(options: RunOptions, properties: NetworkProperties, high_band_loss: Any) -> nn.Module:
    """Build `network_d` on the CPU, for `high_band_loss`'s bands or, if that is None, for whole SR patches."""
    lq_size = options.datasets["train"]["lq_size"]
    if high_band_loss:
        default_config: dict[str, Any] = {"type": "HighBandDiscriminator"}
        key, channels, size = "high_freq_opt", 3 * properties.channels, lq_size // high_band_loss.bands.block
    else:
        default_config = {"type": "UNetDiscriminatorSN", "num_feat": 32}
        key, channels, size = "gan_opt", properties.channels, lq_size * properties.scale
    network = build_component(ARCH_REGISTRY, options.network_d or default_config, "network_d", num_in_ch=channels)
    try:
        with torch.no_grad():
            copy.deepcopy(network)(torch.zeros(2, channels, size, size))
    except (RuntimeError, AssertionError) as error:
        hint = "; a discriminator of whole images belongs with train.gan_opt" if high_band_loss else ""
        raise SodaError(
            f"network_d: {type(network).__name__} cannot take the {channels}x{size}x{size} input of "
            f"train.{key} ({format_error(error)}){hint}"
        ) from None
    return network
