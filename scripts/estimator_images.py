"""The degradation estimator's training images, by content type. docs/credits.md lists the authors and licences.

Besides Python's packages it needs these, installed under / or unpacked under `--images`:

    apt-get install lomiri-wallpapers-16.04 libjxl-testdata openclipart-png fonts-dejavu-core fonts-liberation2 \\
        fonts-ebgaramond fonts-comic-neue fonts-ipafont-gothic fonts-noto-mono
"""

import random
from pathlib import Path

import numpy as np
import torch
from natural_images import generate_drawings, load_training_photos
from PIL import Image
from synthetic_images import GENERATORS, IMAGE_SIZE
from torch import Tensor

from sodasr_plugin.image_ops import compute_luma

WALLPAPERS = [f"backgrounds/*_by_{author}*.jpg" for author in ("Aitzol", "freespace", "Jakkub", "Clements")]
_PHOTOGRAPHS = (
    *WALLPAPERS,
    "libjxl-testdata/jxl/flower/flower.png",
    "libjxl-testdata/external/wesaturate/500px/*_srgb8.png",
)
"""Only the CC0, CC BY and BSD files of those packages."""


def _resize_image(image: Image.Image, factor: float) -> Tensor:
    size = round(image.width * factor), round(image.height * factor)
    return torch.from_numpy(np.array(image.convert("F").resize(size, Image.Resampling.LANCZOS)))[None] / 255


def _simulate_photograph(image: Image.Image, textures: list[Tensor]) -> Tensor:
    """Return a drawing unchanged, or rotated on a textured, unevenly lit surface."""
    if random.random() < 0.6:
        return _resize_image(image, 0.5)
    image = image.rotate(random.gauss(0, random.choice([1, 15])), Image.Resampling.BICUBIC, fillcolor=128)
    source_image, texture = _resize_image(image, 0.5), random.choice(textures)
    top, left = (random.randint(0, size - IMAGE_SIZE // 2) for size in texture.shape[1:])
    surface = texture[:, top : top + IMAGE_SIZE // 2, left : left + IMAGE_SIZE // 2]
    fraction = random.uniform(0, 0.5)
    return source_image.lerp(source_image * 2 * surface if random.random() < 0.6 else surface, fraction).clamp(0, 1)


def _load_clip_art(path: Path, smallest: int) -> Tensor | None:
    if not 15_000 < path.stat().st_size < 200_000:
        return None
    try:
        with Image.open(path) as image:
            if not 2 * smallest <= min(image.size) <= max(image.size) < 1500:
                return None
            paper = Image.new("RGBA", image.size, (random.choice([255, 255, random.randrange(256)]),) * 3)
            flat = Image.alpha_composite(paper, image.convert("RGBA"))
    except Image.DecompressionBombError:
        return None
    return _resize_image(flat, random.uniform(smallest / min(flat.size), 0.5))


def load_training_images(root: Path, smallest: int, count: int, seed: int) -> dict[str, list[Tensor]]:
    """Return gray HR images, at least `smallest` pixels wide, at twice the LQ size. `count` of each drawn kind."""
    random.seed(seed)
    share_directory = root / "usr/share"
    files = [
        Image.open(path).convert("L") for pattern in _PHOTOGRAPHS for path in sorted(share_directory.glob(pattern))
    ]
    art = sorted(share_directory.glob("openclipart/png/**/*.png"))
    if not (files and art):
        raise SystemExit(f"the images are not under {root}.\n{__doc__}")
    files += [Image.fromarray((255 * compute_luma(lq)[0]).byte().numpy()) for lq in load_training_photos()]
    photographs = [
        _resize_image(image, width / max(image.size))
        for image in files
        for width in (128, 180, 256, 360, 512, 720, 1000)
        if smallest / min(image.size) <= width / max(image.size) <= 0.55
    ]
    textures = [lq for lq in photographs if min(lq.shape[1:]) >= IMAGE_SIZE // 2]
    clip_art = (_load_clip_art(path, smallest) for path in random.sample(art, min(len(art), 10 * count)))
    return {
        "photographs": photographs,
        "leaves": [compute_luma(drawing) for drawing in generate_drawings(count, IMAGE_SIZE // 2, seed)],
        "clip_art": [source_image for source_image in clip_art if source_image is not None],
        **{name: [_simulate_photograph(draw(), textures) for _ in range(count)] for name, draw in GENERATORS.items()},
    }
