"""`Upscaler`: images in memory, through a network that is loaded once. The commands use it too."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import NonNegativeInt
from torch import Tensor

from sodasr_plugin.devices import Device, get_device_memory, is_out_of_memory, select_device
from sodasr_plugin.errors import LOG, SodaError
from sodasr_plugin.files import PathLike
from sodasr_plugin.inference.backends.selection import select_backend
from sodasr_plugin.inference.image_types import convert_from_pixels, convert_to_pixels
from sodasr_plugin.inference.sizing import MAX_OUTPUT_MEGAPIXELS, OutputSize
from sodasr_plugin.inference.tiling import MIN_TILE_SIZE, Postprocessor, get_default_tile_size, iterate_output_tiles
from sodasr_plugin.inference.wrapper import NetworkWrapper, Precision, move_to_device
from sodasr_plugin.networks.loader import LoadedNetwork, NetworkConfig, open_network
from sodasr_plugin.schema import parse_value

_DEVICE_IMAGE_MEMORY_FRACTION = 0.2
"""A GPU holds the input and output images if they take at most this fraction of its memory."""


class Upscaler:
    """Upscales images with one network.

    Args:
        checkpoint: A checkpoint file, or the name of a pretrained network.
        tile: The tile size in input pixels. 0 disables tiling; by default it suits the device.
        network: The `network_g` config, if it cannot be detected. `arch` is a Python file that registers it.
    """

    def __init__(
        self,
        checkpoint: PathLike | LoadedNetwork,
        *,
        device: Device = "auto",
        precision: Precision = "auto",
        tile: int | None = None,
        network: NetworkConfig = None,
        arch: PathLike | None = None,
    ) -> None:
        self.device = select_device(parse_value(Device, device, "--device")).device  # type: ignore[arg-type]
        self.precision: Precision = parse_value(Precision, precision, "--precision")  # type: ignore[arg-type]
        loaded = checkpoint if isinstance(checkpoint, LoadedNetwork) else open_network(checkpoint, network, arch)
        self.properties = loaded.properties
        self.network = move_to_device(loaded.network, self.properties, self.device)
        self.tile_size = (
            get_default_tile_size(self.network) if tile is None else parse_value(NonNegativeInt, tile, "--tile")
        )
        self.expected_pixel_count: float = 1e8
        """The size of the whole job, which decides whether compiling a GPU backend is worthwhile."""
        self._wrappers: dict[Precision, NetworkWrapper] = {}

    @property
    def scale(self) -> int:
        """The network's own scale factor."""
        return self.properties.scale

    def upscale_image[ImageType: (np.ndarray, Image.Image, Tensor)](
        self, image: ImageType, *, scale: float | None = None, width: int | None = None, height: int | None = None
    ) -> ImageType:
        """Return `image` upscaled, with its own type, dtype and device.

        Args:
            image: An HWC RGB array (uint8, uint16, or float in [0, 1]), a PIL image, or a BCHW tensor in [0, 1].

        Raises:
            SodaError: For any other input.
        """
        output_size = OutputSize(scale, width, height)
        batch, alpha = convert_to_pixels(image)
        size = output_size.compute_size((batch.shape[1], batch.shape[2]), self.scale)
        if size[0] * size[1] > MAX_OUTPUT_MEGAPIXELS * 1e6:
            raise SodaError(
                f"the output would be {size[1]}x{size[0]}, above the limit of {MAX_OUTPUT_MEGAPIXELS} megapixels"
            )
        return convert_from_pixels([self.upscale_pixels(pixels, size) for pixels in batch], alpha, image)

    def get_wrapper(self, precision: Precision | None = None) -> NetworkWrapper:
        precision = precision or self.precision
        if precision not in self._wrappers:
            self._wrappers[precision] = select_backend(
                self.network, self.properties, precision, self.expected_pixel_count
            )
        return self._wrappers[precision]

    def upscale_pixels(
        self,
        pixels: Tensor,
        size: tuple[int, int],
        postprocess: Postprocessor | None = None,
        report_progress: Callable[[float], Any] = lambda _: None,
        bit_depth: int | None = None,
    ) -> Tensor:
        """Upscale (H, W, C) uint8, uint16 or float32 `pixels` to `size`, in several passes if that exceeds `scale`.

        The result has the dtype of `pixels`, and may be on the GPU; see `download_pixels`. `postprocess` is applied
        to the first pass, and `report_progress` receives the completed fraction of the last. `bit_depth` is the
        significant depth of uint16 pixels.
        """
        factor = max(size[0] / pixels.shape[0], size[1] / pixels.shape[1])
        pass_count = math.ceil(math.log(factor, self.scale) - 0.02) if min(factor, self.scale) > 1 else 1
        # Half precision has too few mantissa bits for a 16-bit image.
        is_deep = pixels.dtype == torch.uint16 and (bit_depth or 16) > 10
        precision: Precision = "fp32" if is_deep and self.precision == "auto" else self.precision
        for remaining_count in range(pass_count - 1, 0, -1):
            height, width = (math.ceil(length / self.scale**remaining_count) for length in size)
            pixels = self._run_pass_with_retry(pixels, (height, width), precision, postprocess, lambda _: None)
            postprocess = None
        return self._run_pass_with_retry(pixels, size, precision, postprocess, report_progress)

    def _run_pass_with_retry(
        self,
        pixels: Tensor,
        size: tuple[int, int],
        precision: Precision,
        postprocess: Postprocessor | None,
        report_progress: Callable[[float], Any],
    ) -> Tensor:
        """Retry with smaller tiles after running out of memory, and in fp32 after a half-precision overflow."""
        output = self._allocate_output(pixels, size)
        pixels = pixels.to(output.device)
        while True:
            try:
                if self._run_pass(self.get_wrapper(precision), pixels, output, postprocess, report_progress):
                    return output
                if precision != "auto":
                    raise SodaError("the network's output is not finite (NaN or infinity)")
                precision = "fp32"
                continue
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            longest = max(pixels.shape[:2])
            if (tile_size := min(self.tile_size or longest, longest) // 2) < MIN_TILE_SIZE:
                raise SodaError("the device is out of memory even for the smallest tiles; close other programs")
            self.tile_size = tile_size
            LOG.warning(f"The device ran out of memory; the tile size is now {tile_size} pixels.")

    def _allocate_output(self, pixels: Tensor, size: tuple[int, int]) -> Tensor:
        shape = (*size, pixels.shape[2])
        byte_count = math.prod(shape) * pixels.itemsize
        if self.device.type == "cuda" and byte_count < _DEVICE_IMAGE_MEMORY_FRACTION * get_device_memory(self.device):
            try:
                return torch.empty(shape, dtype=pixels.dtype, device=self.device)
            except torch.OutOfMemoryError:
                pass  # Other programs hold the GPU's memory; assemble the output on the CPU.
        try:
            return torch.empty(shape, dtype=pixels.dtype)
        except RuntimeError:
            raise SodaError(f"out of memory: its {size[1]}x{size[0]} output needs {byte_count / 1e9:.1f} GB") from None

    def _run_pass(
        self,
        wrapper: NetworkWrapper,
        pixels: Tensor,
        output: Tensor,
        postprocess: Postprocessor | None,
        report_progress: Callable[[float], Any],
    ) -> bool:
        """Fill `output`, and return whether the network's output was finite."""
        max_value = 1 if pixels.is_floating_point() else torch.iinfo(pixels.dtype).max
        height, width = output.shape[:2]

        def make_reader(image: Tensor) -> Callable[[slice, slice], Tensor]:
            return lambda rows, columns: (image[rows, columns].float() / max_value).permute(2, 0, 1)

        lq_size, checksums = (pixels.shape[0], pixels.shape[1]), []
        for rows, columns, tile in iterate_output_tiles(
            wrapper, make_reader(pixels), make_reader(output), lq_size, self.tile_size, (height, width), postprocess
        ):
            checksums.append(tile.sum())
            tile = tile.clamp(0, 1) if max_value == 1 else tile.clamp(0, 1).mul_(max_value).round_()
            output[rows, columns] = tile.permute(1, 2, 0).to(output.device)
            report_progress((rows.start + (rows.stop - rows.start) * columns.stop / width) / height)
        return bool(torch.stack(checksums).isfinite().all())


def download_pixels(pixels: Tensor) -> np.ndarray:
    """Return a result of `upscale_pixels` as an array. On another thread, the copy overlaps the GPU's next image."""
    if pixels.device.type != "cuda":
        return pixels.cpu().numpy()
    with torch.cuda.stream(torch.cuda.Stream(pixels.device)) if torch.cuda.is_initialized() else nullcontext():
        return torch.empty(pixels.shape, dtype=pixels.dtype, pin_memory=True).copy_(pixels).numpy()
