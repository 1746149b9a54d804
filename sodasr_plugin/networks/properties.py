"""Detecting a network's properties by running it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.devices import disable_tf32
from sodasr_plugin.errors import SodaError, format_error
from sodasr_plugin.files import ASSETS
from sodasr_plugin.image_ops import (
    apply_frequency_filter,
    compute_luma,
    compute_psnr,
    crop_border,
    downsample_bicubic,
    measure_texture,
    pad_symmetric,
)
from sodasr_plugin.networks.texture import detect_texture_synthesis

MIN_REFERENCE_PSNR = 22
"""Trained networks score above 30 dB on the reference image; a constant gray output scores about 19."""

_MULTIPLES = (1, 2, 4, 8, 3, 7, 6, 5, 12, 16, 24, 32, 64)


@dataclass(frozen=True)
class NetworkProperties:
    """The inputs that a network accepts, and its output scale."""

    channels: int
    scale: int
    multiple: int
    """Input height and width must be multiples of this."""
    minimum: int
    """The minimum input height and width."""
    window: int
    """A multiple of `multiple`. Tiles that start on this grid give the same output as the whole image."""
    square: bool = False
    """Whether inputs must be square."""
    batches: bool = True
    """Whether a batch gives the same outputs as its images one at a time."""
    global_pool_names: tuple[str, ...] = ()
    """The global pooling layers, whose results all tiles must share."""

    def round_up_size(self, requested: int) -> int:
        """Return the smallest accepted size that is at least `requested`."""
        return math.ceil(max(requested, self.minimum) / self.multiple) * self.multiple

    def round_up_to_window(self, requested: int) -> int:
        """Return the smallest size, at least `requested`, that the network does not pad internally."""
        return math.ceil(self.round_up_size(requested) / self.window) * self.window


@torch.no_grad()
def detect_network_properties(network: nn.Module) -> NetworkProperties:
    """Try inputs until one is upscaled by an integer factor. Raises `SodaError` with the cause if none is."""
    first = next((p for p in network.parameters() if p.ndim == 4), None)
    declared = getattr(network, "size_requirements", None)  # By spandrel.
    least, step, square = (declared.minimum, declared.multiple_of, declared.square) if declared else (0, 1, False)
    error_message = None
    for minimum in (max(16, least), max(64, least)):
        for channels in (1, 3) if first is not None and first.shape[1] in (1, 4, 16) else (3, 1):
            for multiple in (step * factor for factor in _MULTIPLES):
                height = math.ceil(minimum / multiple) * multiple
                width = height + multiple * (not square)  # Consecutive multiples have no larger common factor.
                try:
                    output = network(torch.full((1, channels, height, width), 0.5))
                except Exception as error:  # Any failure means that the network rejects this input.
                    error_message = error_message or format_error(error)
                    continue
                if not isinstance(output, Tensor):
                    raise SodaError(f"{type(network).__name__} returns a {type(output).__name__}, not one image")
                scale = output.shape[-1] // width
                if scale and output.shape == (1, channels, height * scale, width * scale):
                    sizes = (getattr(module, "window_size", None) for module in network.modules())
                    window = math.lcm(multiple, next((size for size in sizes if isinstance(size, int) and size > 0), 1))
                    return _detect_batching_and_pooling(
                        network, NetworkProperties(channels, scale, multiple, minimum, window, square)
                    )
                error_message = f"a {channels}x{height}x{width} input gave {'x'.join(map(str, output.shape[1:]))}"
    raise SodaError(
        f"{type(network).__name__} is not a single-image network, from one gray or RGB image of any size to a "
        f"larger one; video and multi-input networks cannot be adapted ({error_message})"
    )


def _detect_batching_and_pooling(network: nn.Module, properties: NetworkProperties) -> NetworkProperties:
    size = properties.round_up_size(1)
    pair = torch.rand(2, properties.channels, size, size, generator=torch.Generator().manual_seed(0))
    try:
        output = network(pair.clone())
        supports_batches = len(output) == 2 and compute_psnr(output[1:], network(pair[1:].clone())) > 60
    except Exception:  # Any failure means that the network takes one image at a time.
        supports_batches = False
    pool_names = tuple(
        name
        for name, module in network.named_modules()
        if isinstance(module, nn.AdaptiveAvgPool2d) and module.output_size in (1, (1, 1))
    )
    return replace(properties, batches=supports_batches, global_pool_names=pool_names)


@cache
def _load_reference_image() -> Tensor:
    with Image.open(ASSETS / "reference.png") as image:
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].contiguous() / 255


def get_reference_pair(properties: NetworkProperties) -> tuple[Tensor, Tensor]:
    """Return a small bundled LQ image that the network accepts, and its ground truth."""
    size = properties.round_up_to_window(40) * properties.scale
    image = _load_reference_image()[..., :size, :size]
    gt = pad_symmetric(image, 0, size - image.shape[-2], 0, size - image.shape[-1])
    gt = compute_luma(gt) if properties.channels == 1 else gt
    return downsample_bicubic(gt, properties.scale).clamp(0, 1), gt


def get_reference_patch(properties: NetworkProperties, device: torch.device, size: int = 24) -> Tensor:
    """Return a corner of the reference LQ, for comparing two implementations of a network."""
    size = properties.round_up_to_window(size)
    return get_reference_pair(properties)[0][..., :size, :size].clone().to(device)


@torch.no_grad()
def measure_reference_psnr(network: Callable[[Tensor], Tensor], properties: NetworkProperties) -> float:
    """Return the PSNR on a reference image so blurred that networks for any degradation should agree on it."""
    scale = properties.scale
    soft = apply_frequency_filter(
        get_reference_pair(properties)[1],
        Degradation.create_gaussian(blur=1.5 * scale).compute_frequency_response,
        margin=8 * scale,
    )
    return compute_psnr(crop_border(network(downsample_bicubic(soft, scale)), 4 * scale), crop_border(soft, 4 * scale))


@torch.no_grad()
def measure_checkerboard_artifacts(network: nn.Module, properties: NetworkProperties) -> float:
    """Return the PSNR of the output's mean periodic pattern. It is low if the upsampler gets mis-scaled features."""
    output, scale = network(get_reference_pair(properties)[0]), properties.scale
    fine = crop_border(
        output - apply_frequency_filter(output, Degradation.create_gaussian(blur=scale / 2).compute_frequency_response),
        4 * scale,
    )
    checkerboard = nn.functional.pixel_unshuffle(fine, scale).mean((2, 3))
    return compute_psnr(checkerboard, torch.zeros_like(checkerboard))


@disable_tf32()
def is_texture_network(network: nn.Module, properties: NetworkProperties) -> bool:
    """Return whether `network` synthesizes texture, as a GAN-trained one does."""
    gt = get_reference_pair(properties)[1].to(next(network.parameters()).device)
    return properties.scale > 1 and detect_texture_synthesis(network, gt, properties.scale)


@torch.no_grad()
@disable_tf32()
def measure_texture_ratio(network: nn.Module, properties: NetworkProperties) -> float:
    """Return the texture of the reference image's SR over that of its ground truth."""
    lq, gt = (image.to(next(network.parameters()).device) for image in get_reference_pair(properties))
    has, true = (measure_texture(crop_border(image, 4 * properties.scale)) for image in (network(lq), gt))
    return has / true
