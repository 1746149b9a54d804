"""Apply degradations that `Degradation` cannot represent exactly to sharp images, and write their tasks file.

python benchmarks/other_cameras.py SOURCE.pth SHARP_PHOTOS OUT
python benchmarks/gain.py OUT/tasks.yml
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from simulation import Pipelines, simulate_phone, write_degraded_dataset

from sodasr_plugin.errors import SodaError
from sodasr_plugin.media.image import to_pixels, to_tensor
from sodasr_plugin.media.index import index_images
from sodasr_plugin.networks.loader import load_network
from sodasr_plugin.options_file import dump_options

CAMERAS: dict[str, Pipelines] = {
    "resampling": {
        "box": lambda pipeline: pipeline.downsample_image(Image.Resampling.BOX),
        "bilinear": lambda pipeline: pipeline.downsample_image(Image.Resampling.BILINEAR),
        "lanczos": lambda pipeline: pipeline.downsample_image(Image.Resampling.LANCZOS),
        "aliased": lambda pipeline: pipeline.downsample_without_antialiasing(),
    },
    "lenses": {
        "defocus": lambda pipeline: pipeline.apply_uniform_kernel(lambda y, x: np.hypot(y, x) < 1.2).downsample_image(),
        "shake": lambda pipeline: pipeline.apply_uniform_kernel(
            lambda y, x: (np.hypot(y, x) < 1.5) & (abs(y - x / 2) < 0.15)
        ).downsample_image(),
        "very_soft": lambda pipeline: pipeline.apply_blur(1).downsample_image(),
        "uneven_focus": lambda pipeline: pipeline.apply_blur(pipeline.rng.uniform(0.1, 0.8)).downsample_image(),
    },
    "sensors": {
        "soft_and_grainy": lambda pipeline: pipeline.apply_blur(0.53).downsample_image().add_noise(2),
        "low_light": lambda pipeline: pipeline.apply_blur(0.3).downsample_image().count_photons(150),
        "very_noisy": lambda pipeline: pipeline.downsample_image().add_noise(25),
    },
    "processing": {
        "compressed": lambda pipeline: pipeline.downsample_image().compress_jpeg(40),
        "oversharpened": lambda pipeline: (
            pipeline.apply_blur(0.4).downsample_image().add_noise(3).apply_unsharp_mask(1.5, 1.5).compress_jpeg(85)
        ),
        "phone": partial(simulate_phone, blur=0.3),
        "soft_phone": partial(simulate_phone, blur=0.8),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path, help="a new directory")
    args = parser.parse_args()
    if args.out.exists():
        raise SodaError(f"{args.out} exists; name a new directory")
    scale = load_network(args.source, None, None).properties.scale
    degradations = {name: degradation for group in CAMERAS.values() for name, degradation in group.items()}
    hr_images = (
        to_pixels(to_tensor(file.decode_image().pixels).expand(3, -1, -1)) for file in index_images(args.photos).files
    )
    write_degraded_dataset(hr_images, degradations, scale, args.out)
    source = str(args.source.resolve())
    groups = {group: [{"source": source, "lr": name, "hr": "truth"} for name in CAMERAS[group]] for group in CAMERAS}
    (args.out / "tasks.yml").write_bytes(dump_options({"groups": groups}))


if __name__ == "__main__":
    try:
        main()
    except SodaError as error:
        sys.exit(f"error: {error}")
