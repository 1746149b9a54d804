"""Make the demo photos and the reference image: `python scripts/make_demo.py`."""

from pathlib import Path

import skimage.data
import torch
from natural_images import DEMO_PHOTOS, to_tensor
from torchvision.utils import save_image

from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.files import ASSETS

EXAMPLES = Path(__file__).parents[1] / "examples"
SCALE = 4
CAMERA = Degradation.create_gaussian(blur=0.85, across=0.6, angle=30, noise=1 / 255)
"""Anisotropic blur along a diagonal, with little noise."""


def main() -> None:
    torch.manual_seed(0)
    for directory in ("photos", "truth"):
        (EXAMPLES / directory).mkdir(parents=True, exist_ok=True)
    for name in DEMO_PHOTOS:
        hr = to_tensor(getattr(skimage.data, name)())
        hr = hr[:, : hr.shape[1] // 32 * 32, : hr.shape[2] // 32 * 32]
        save_image(hr, EXAMPLES / "truth" / f"{name}.png")
        save_image(CAMERA.apply_degradation(hr[None], SCALE), EXAMPLES / "photos" / f"{name}.png")
    save_image(to_tensor(skimage.data.chelsea())[:, 60:252, 130:322], ASSETS / "reference.png")


if __name__ == "__main__":
    main()
