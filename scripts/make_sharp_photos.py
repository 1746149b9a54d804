"""Make the bundled sharp photos: `python scripts/make_sharp_photos.py [--images ROOT]`.

It needs Debian's lomiri-wallpapers-16.04, installed under / or unpacked under ROOT.
"""

import argparse
import random
from itertools import product
from pathlib import Path
from string import ascii_letters, digits

from estimator_images import WALLPAPERS
from PIL import Image, ImageDraw

from sodasr_plugin.training.strategies import SHARP_PHOTO_DIRECTORY

MAX_SIZE = 768
"""Downsampling to this removes each camera's own blur, noise and compression."""
PANEL_SIZE = 192


def draw_graphics(seed: int) -> Image.Image:
    """Return panels of text and outlines. Without any, a network forgets how to restore a document among the photos."""
    rng, size = random.Random(seed), 2 * PANEL_SIZE
    sheet = Image.new("RGB", (4 * size, 3 * size))
    for left, top in product(range(0, sheet.width, size), range(0, sheet.height, size)):
        light, dark = (rng.choice([255, rng.randint(180, 255)]),) * 3, (rng.choice([0, rng.randint(0, 60)]),) * 3
        paper, ink = (light, dark) if rng.random() < 0.75 else (dark, light)
        ink = ink if rng.random() < 0.75 else (rng.randrange(256), rng.randrange(160), rng.randrange(256))
        draw = ImageDraw.Draw(panel := Image.new("RGB", (size, size), paper))
        if rng.random() < 0.5:
            font_size = rng.randint(30, 90)
            for y in range(0, size, font_size * 5 // 4):
                draw.text(
                    (0, y), "".join(rng.choices(ascii_letters + digits + " " * 12, k=30)), ink, font_size=font_size
                )
        else:
            for _ in range(rng.randint(4, 9)):
                center, width = (rng.randrange(size), rng.randrange(size)), rng.randint(3, 9)
                draw.circle(center, rng.randint(30, size), outline=ink, width=width)
                draw.line([center, (rng.randint(-size, 2 * size), rng.randint(-size, 2 * size))], ink, width)
        sheet.paste(panel, (left, top))
    return sheet.reduce(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, default=Path("/"), metavar="ROOT")
    share_directory = parser.parse_args().images / "usr/share"
    SHARP_PHOTO_DIRECTORY.mkdir(exist_ok=True)
    for path in (path for pattern in WALLPAPERS for path in share_directory.glob(pattern)):
        image = Image.open(path).convert("RGB")
        image.thumbnail((MAX_SIZE, MAX_SIZE), Image.Resampling.LANCZOS, None)
        image.save(SHARP_PHOTO_DIRECTORY / f"{path.stem}.jpg", quality=95, subsampling=0, optimize=True, comment=b"")
    for seed in range(2):
        draw_graphics(seed).save(SHARP_PHOTO_DIRECTORY / f"graphics_{seed}.png", optimize=True)


if __name__ == "__main__":
    main()
