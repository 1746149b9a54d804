"""Degradation pipelines built from OpenCV and Pillow.

They share no code with the degradation model or its estimator.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

GAMMA = 2.2


class DegradationPipeline:
    """An RGB image in [0, 1], between HR and LQ. Lengths are in LQ pixels."""

    def __init__(self, hr: np.ndarray, scale: int, seed: int) -> None:
        self.pixels, self.scale, self.rng = hr, scale, np.random.default_rng(seed)

    def set_pixels(self, pixels: np.ndarray) -> DegradationPipeline:
        self.pixels = pixels.astype(np.float32)
        return self

    def to_uint8(self) -> np.ndarray:
        return (255 * self.pixels.clip(0, 1)).round().astype(np.uint8)

    def apply_blur(self, std: float) -> DegradationPipeline:
        return self.set_pixels(cv2.GaussianBlur(self.pixels, (0, 0), std * self.scale))

    def apply_uniform_kernel(self, covers: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> DegradationPipeline:
        """Convolve with a uniform kernel over the offsets (y, x) that `covers` accepts."""
        size = 4 * self.scale + 1
        fine = (np.arange(9 * size) - (9 * size - 1) / 2) / (9 * self.scale)
        kernel = covers(fine[:, None], fine).reshape(size, 9, size, 9).mean((1, 3))
        return self.set_pixels(cv2.filter2D(self.pixels, -1, kernel / kernel.sum()))

    def downsample_image(self, method: Image.Resampling = Image.Resampling.BICUBIC) -> DegradationPipeline:
        size = (self.pixels.shape[1] // self.scale, self.pixels.shape[0] // self.scale)
        planes = [np.asarray(Image.fromarray(plane).resize(size, method)) for plane in cv2.split(self.pixels)]
        return self.set_pixels(np.dstack(planes))

    def downsample_without_antialiasing(self) -> DegradationPipeline:
        """Subsample without an antialiasing filter."""
        return self.set_pixels(cv2.resize(self.pixels, None, fx=1 / self.scale, fy=1 / self.scale))

    def add_noise(self, levels: float) -> DegradationPipeline:
        return self.set_pixels(self.pixels + self.rng.normal(0, levels / 255, self.pixels.shape))

    def count_photons(self, at_white: float) -> DegradationPipeline:
        return self.set_pixels((self.rng.poisson(at_white * self.pixels.clip(0, 1) ** GAMMA) / at_white) ** (1 / GAMMA))

    def apply_demosaicing(self) -> DegradationPipeline:
        y, x = np.indices(self.pixels.shape[:2])
        return self.set_pixels(cv2.cvtColor(self.to_uint8()[y, x, y % 2 + x % 2], cv2.COLOR_BayerRGGB2RGB_VNG) / 255)

    def apply_denoising(self) -> DegradationPipeline:
        return self.set_pixels(cv2.bilateralFilter(self.pixels, 5, 0.08, 1.5))

    def apply_unsharp_mask(self, amount: float, radius: float) -> DegradationPipeline:
        return self.set_pixels(self.pixels + amount * (self.pixels - cv2.GaussianBlur(self.pixels, (0, 0), radius)))

    def compress_jpeg(self, quality: int) -> DegradationPipeline:
        _, file = cv2.imencode(".jpg", self.to_uint8()[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
        return self.set_pixels(np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR))[..., ::-1] / 255)


def simulate_phone(pipeline: DegradationPipeline, blur: float) -> DegradationPipeline:
    return (
        pipeline.apply_blur(blur)
        .downsample_image(Image.Resampling.BOX)
        .count_photons(3000)
        .apply_demosaicing()
        .apply_denoising()
        .apply_unsharp_mask(0.8, 1)
        .compress_jpeg(92)
    )


Pipelines = Mapping[str, Callable[[DegradationPipeline], DegradationPipeline]]


def write_degraded_dataset(hr_images: Iterable[np.ndarray], degradations: Pipelines, scale: int, out: Path) -> None:
    """Write the 8-bit RGB `hr_images` to `out/truth`, and each pipeline's LQ to a directory of its name."""
    for index, pixels in enumerate(hr_images):
        height, width = (size // scale * scale for size in pixels.shape[:2])
        hr = (pixels[:height, :width] / 255).astype(np.float32)
        for name, degradation in {"truth": lambda pipeline: pipeline, **degradations}.items():
            (out / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(degradation(DegradationPipeline(hr, scale, index)).to_uint8()).save(
                out / name / f"{index:04}.png"
            )
