"""A sensor that bins pixels. Select it with `train.camera.known.type`; see docs/extending.md."""

import torch
from torch import Tensor

from sodasr_plugin import DEGRADATION_REGISTRY, Degradation


@DEGRADATION_REGISTRY.register()
class BinningDegradation(Degradation):
    noise_std = 1 / 255

    def __init__(self, bin_size: float = 2.0) -> None:
        self.bin_size = bin_size

    def compute_frequency_response(self, fy: Tensor, fx: Tensor) -> Tensor:
        return torch.sinc(self.bin_size * fy) * torch.sinc(self.bin_size * fx)

    def apply_degradation(self, hr: Tensor, scale: int) -> Tensor:
        size = round(self.bin_size * scale) // 2 * 2 + 1
        blurred = torch.nn.functional.avg_pool2d(hr, size, 1, size // 2, count_include_pad=False)
        lq = torch.nn.functional.interpolate(blurred, scale_factor=1 / scale, mode="bicubic", antialias=True)
        return lq + self.noise_std * torch.randn_like(lq)
