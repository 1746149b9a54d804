"""Licence-free images for training: dead-leaves drawings, and photographs bundled with scikit-image.

Every photograph named here is CC0 or in the public domain; docs/credits.md lists the photographers.
"""

import cv2
import numpy as np
import pywt.data
import skimage.data
import torch
from torch import Tensor

TRAINING_PHOTOS = ("camera", "brick", "grass", "gravel", "immunohistochemistry", "coins", "text", "hubble_deep_field")
DEMO_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")
"""Nothing that we ship is trained on these."""


def to_tensor(pixels: np.ndarray) -> Tensor:
    """8-bit gray or RGB pixels as a (3, H, W) image."""
    return torch.from_numpy(np.atleast_3d(pixels).astype(np.float32) / 255).permute(2, 0, 1).expand(3, -1, -1)


def load_training_photos() -> list[Tensor]:
    return [
        to_tensor(pixels) for pixels in (pywt.data.ascent(), *(getattr(skimage.data, n)() for n in TRAINING_PHOTOS))
    ]


def _generate_texture(rng: np.random.Generator, size: int) -> np.ndarray:
    """Unit-variance noise with a power-law spectrum, sometimes streaked."""
    fy, fx = np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size)
    angle, stretch = rng.uniform(0, np.pi), rng.choice([1, 1, 3, 8])
    along, across = fx * np.cos(angle) + fy * np.sin(angle), fy * np.cos(angle) - fx * np.sin(angle)
    gain = (np.hypot(along * stretch, across) + rng.uniform(0.003, 0.05)) ** -rng.uniform(0.5, 2)
    noise = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(size, size))) * gain)
    return ((noise - noise.mean()) / noise.std()).astype(np.float32)


def _generate_leaf_mask(rng: np.random.Generator, radius: int) -> np.ndarray:
    """The mask of an ellipse, a polygon, a line or a letter."""
    mask = np.zeros((2 * radius, 2 * radius), np.uint8)
    kind = rng.random()
    if kind < 0.35:
        axes = (radius, max(1, int(radius * rng.uniform(0.2, 1))))
        cv2.ellipse(mask, (radius, radius), axes, rng.uniform(0, 180), 0, 360, (1,), -1)
    elif kind < 0.6:
        cv2.fillPoly(mask, [rng.integers(0, 2 * radius, (rng.integers(3, 7), 2)).astype(np.int32)], (1,))
    elif kind < 0.75:
        box = (
            (radius, radius),
            (1.4 * radius, 1.4 * radius * rng.uniform(0.05, 1)),
            rng.choice([0, 90]) + rng.normal(0, 4),
        )
        cv2.fillPoly(mask, [cv2.boxPoints(box).astype(np.int32)], (1,))
    elif kind < 0.92:
        start, end = rng.integers(0, 2 * radius, (2, 2)).tolist()
        cv2.line(mask, start, end, (1,), int(rng.integers(1, 10)))
    else:
        letter = chr(rng.integers(48, 123))
        cv2.putText(mask, letter, (0, 3 * radius // 2), cv2.FONT_HERSHEY_SIMPLEX, radius / 18, (1,), radius // 10 + 1)
    return mask.astype(bool)


def draw_dead_leaves(rng: np.random.Generator, size: int, textures: list[np.ndarray]) -> Tensor:
    """Shaded, textured shapes of scale-invariant size that hide each other, the far ones out of focus."""
    length = 2 * size
    base, spread, saturation = rng.uniform(0.2, 0.7), rng.uniform(0.08, 0.35), rng.uniform(0.01, 0.15)
    roughness, smallest = rng.choice([0.003, 0.02, 0.05, 0.1]), rng.choice([5, 8, 12, 20, 40])
    canvas: np.ndarray = np.repeat(base + roughness * textures[rng.integers(len(textures))][..., None], 3, 2).astype(
        np.float32
    )
    for layer in range(3):
        count = int(min(1500, (length / smallest) ** 2 / 8) * rng.uniform(0.1, 1)) + 2
        for radius in np.minimum(smallest / rng.random(count) ** 0.65, length // 2).astype(int).tolist():
            y, x = rng.integers(-radius, length - radius, 2)
            region = canvas[max(y, 0) : y + 2 * radius, max(x, 0) : x + 2 * radius]
            height, width = region.shape[:2]
            mask = _generate_leaf_mask(rng, radius)[max(-y, 0) :, max(-x, 0) :][:height, :width]
            top, left = rng.integers(0, length - height + 1), rng.integers(0, length - width + 1)
            texture = textures[rng.integers(len(textures))][top : top + height, left : left + width]
            shade = np.linspace(0, rng.normal(0, spread / 2), height)[:, None] + texture * roughness * rng.exponential()
            region[mask] = shade[mask][:, None] + rng.normal(base, spread) + rng.normal(0, saturation, 3)
        if rng.random() < (0.5, 0.25, 0.1)[layer]:
            canvas = cv2.GaussianBlur(canvas, (0, 0), rng.uniform(1, 8) if layer < 2 else rng.uniform(1, 5))
    gamma = rng.choice([1, 2.2])  # Light mixes linearly in a lens, and in gamma space in an editor.
    image = torch.from_numpy(canvas.clip(0, 1)).permute(2, 0, 1) ** gamma
    return torch.nn.functional.avg_pool2d(image, 2) ** (1 / gamma)


def generate_drawings(count: int, size: int, seed: int) -> list[Tensor]:
    rng = np.random.default_rng(seed)
    textures = [_generate_texture(rng, 2 * size) for _ in range(24)]
    return [draw_dead_leaves(rng, size, textures) for _ in range(count)]
