"""Apply six degradations to twelve kinds of content, and write a tasks file that looks for losses.

    python benchmarks/harm.py OUT BICUBIC_SOURCE.pth CAMERA_SOURCE.pth
    python benchmarks/gain.py OUT/tasks.yml --metrics psnr

The sources are x4. The group `true_camera` repeats some tasks with the degradation known instead of estimated.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import yaml
from image_sets import HELD_OUT, TUNED
from simulation import Pipelines, simulate_phone, write_degraded_dataset

CAMERAS: Pipelines = {
    "ideal": lambda pipeline: pipeline.downsample_image(),
    "blurred": lambda pipeline: pipeline.apply_blur(0.6).downsample_image(),
    "noisy": lambda pipeline: pipeline.downsample_image().add_noise(10),
    "sharpened": lambda pipeline: pipeline.downsample_image().apply_unsharp_mask(1, 1.2),
    "webcam": lambda pipeline: pipeline.apply_blur(0.45).downsample_image().add_noise(5).compress_jpeg(60),
    "phone": partial(simulate_phone, blur=0.3),
}
KNOWN: dict[str, dict[str, float]] = {"blurred": {"blur": 0.6}, "noisy": {"noise": 10}}


def make_task(source: Path, content: str, degradation: str) -> dict[str, object]:
    return {"source": str(source.resolve()), "lr": f"{content}/{degradation}", "hr": f"{content}/truth"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new directory")
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--images", type=Path, default=Path("/"), help="where Debian's packages are unpacked")
    parser.add_argument("--content", nargs="+", choices=TUNED | HELD_OUT, default=list(TUNED | HELD_OUT))
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists; name a new directory")
    for content in args.content:
        images = (TUNED | HELD_OUT)[content]
        write_degraded_dataset(map(np.asarray, images(args.images / "usr/share")), CAMERAS, 4, args.out / content)
    groups = {
        group: [
            make_task(source, content, degradation)
            for source in args.sources
            for content in contents
            if content in args.content
            for degradation in CAMERAS
        ]
        for group, contents in (("tuned", TUNED), ("held_out", HELD_OUT))
    }
    groups["true_camera"] = [
        make_task(args.sources[0], content, degradation) | {"set": {"train.camera.known": dict(known)}}
        for content in ("text", "buildings")
        if content in args.content
        for degradation, known in KNOWN.items()
    ]
    (args.out / "tasks.yml").write_text(
        yaml.safe_dump({"groups": {name: tasks for name, tasks in groups.items() if tasks}}, sort_keys=False),
        encoding="utf-8",
    )


if __name__ == "__main__":
    main()
