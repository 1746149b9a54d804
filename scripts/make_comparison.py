"""Draw the README's comparison: `python scripts/make_comparison.py [CHECKPOINT]`.

It shows the center of every demo photo, so that no crop is selected by hand.
"""

import argparse
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

import sodasr_plugin

ROOT = Path(__file__).parents[1]
CROP_WIDTH, CROP_HEIGHT, LABEL_HEIGHT, GAP = 240, 170, 26, 4
LABELS = ("Bicubic", "Real-ESRGAN", "sodasr enhance", "Ground truth")


def crop_center(image: Image.Image) -> Image.Image:
    left, top = (image.width - CROP_WIDTH) // 2, (image.height - CROP_HEIGHT) // 2
    return image.crop((left, top, left + CROP_WIDTH, top + CROP_HEIGHT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", default="RealESRGAN_x4plus")
    checkpoint, photos = parser.parse_args().checkpoint, ROOT / "examples/photos"
    column_step, row_step, paths = CROP_WIDTH + GAP, CROP_HEIGHT + GAP, sorted(photos.iterdir())
    figure = Image.new("RGB", (len(LABELS) * column_step - GAP, LABEL_HEIGHT + len(paths) * row_step - GAP), "white")
    for column, label in enumerate(LABELS):
        ImageDraw.Draw(figure).text((column * column_step + GAP, GAP), label, "black", font_size=16)
    with tempfile.TemporaryDirectory() as scratch:
        source = sodasr_plugin.upscale(checkpoint, photos, Path(scratch, "source")).outputs
        enhanced = sodasr_plugin.enhance(photos, Path(scratch, "enhanced"), model=checkpoint, format="png").outputs
        for row, path in enumerate(paths):
            gt = Image.open(ROOT / "examples/truth" / path.name)
            bicubic = Image.open(path).resize(gt.size, Image.Resampling.BICUBIC)
            for column, image in enumerate((bicubic, Image.open(source[path]), Image.open(enhanced[path]), gt)):
                figure.paste(crop_center(image), (column * column_step, LABEL_HEIGHT + row * row_step))
    figure.save(ROOT / "docs/before_after.png", optimize=True)


if __name__ == "__main__":
    main()
