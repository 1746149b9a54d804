"""The wavelet bands that Eq. 9-11 compare."""

import sys
from importlib import import_module, resources
from types import ModuleType

import pywt
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sodasr_plugin.errors import suggest_name


def import_pytorch_wavelets() -> ModuleType:
    """pytorch-wavelets 1.3.0 imports `pkg_resources.resource_stream`, which setuptools 82 removed."""
    stub = ModuleType("pkg_resources")
    stub.resource_stream = resources.open_binary  # type: ignore[attr-defined]
    sys.modules.setdefault("pkg_resources", stub)
    try:
        return import_module("pytorch_wavelets")
    finally:
        if sys.modules["pkg_resources"] is stub:
            del sys.modules["pkg_resources"]


class WaveletBands(nn.Module):
    """A wavelet transform of an image, after block-mean downsampling to the LQ size.

    With one Haar level at x4, the low band is the paper's level-3 band of the SR. Unlike deeper levels, it also exists
    at x3, and it gives the discriminator the same three high bands for LQ and SR.
    """

    def __init__(self, wavelet: str = "haar", level: int = 1) -> None:
        super().__init__()
        names = pywt.wavelist(kind="discrete")
        if wavelet not in names:
            raise ValueError(f"unknown wavelet '{wavelet}'{suggest_name(wavelet, names)}")
        self.block = 2**level
        self.transform = import_pytorch_wavelets().DWTForward(J=level, wave=wavelet, mode="periodization")

    def forward(self, images: Tensor, size: torch.Size) -> tuple[Tensor, Tensor]:
        """The low band (B, C, h, w), scaled to a local mean, and the high bands (B, 3C, h, w)."""
        with torch.autocast(images.device.type, enabled=False):
            reduced = F.avg_pool2d(images.float(), images.shape[-1] // size[-1])
            height, width = (length - length % self.block for length in size[-2:])
            low, highs = self.transform(reduced[..., :height, :width].contiguous())
        return low / self.block, highs[-1].flatten(1, 2) / self.block
