"""Time and memory on large inputs: `python benchmarks/speed_directories.py [memory] [card] [adapt]`."""

import argparse
import sys
import tempfile
from pathlib import Path

import cv2
from PIL import ExifTags, Image
from timing import SODASR, make_collage, time_command

GROUPING_SCRIPT = """
import pathlib, sys
from sodasr_plugin.data.groups import group_images
from sodasr_plugin.media.index import index_images
print(len(group_images(index_images(pathlib.Path(sys.argv[1]), recursive=True).files)))
"""


def create_linked_library(directory: Path, count: int, size: tuple[int, int], exif: bool) -> Path:
    """Links to 20 different JPEG files from three cameras; each link is read as a file of its own."""
    (lq := directory / "card").mkdir(parents=True)
    for index in range(20):
        tags = Image.Exif()
        tags.update({ExifTags.Base.Model: f"Camera {index % 3}"} if exif else {})
        Image.fromarray(make_collage(*size, index)[..., ::-1]).save(directory / f"{index}.jpg", quality=92, exif=tags)
    for index in range(count):
        (lq / f"{index}.jpg").symlink_to(directory / f"{index % 20}.jpg")
    return lq


def print_timing(what: str, command: list, directory: Path) -> None:
    seconds, gigabytes = time_command(command, directory)
    print(f"| {what} | {seconds:.0f} | {gigabytes:.1f} |", flush=True)


def benchmark_memory(directory: Path) -> None:
    for height, width in ((4000, 6000), (600, 20000)):
        cv2.imwrite(str(directory / "large.jpg"), make_collage(height, width, 0))
        print_timing(
            f"`upscale`, {width} x {height} at x4",
            [*SODASR, "upscale", "starter", "large.jpg", "-o", f"{width}.jpg"],
            directory,
        )


def benchmark_indexing(directory: Path) -> None:
    for size, exif, count in (((3000, 4000), True, 5000), ((480, 640), False, 1000)):
        what = f"Listing and grouping {count:,} photos of {size[1]} x {size[0]}, {'with' if exif else 'without'} EXIF"
        print_timing(
            what,
            [sys.executable, "-c", GROUPING_SCRIPT, create_linked_library(directory / str(exif), count, size, exif)],
            directory,
        )


def benchmark_adaptation(directory: Path) -> None:
    photos = create_linked_library(directory, 2000, (3000, 4000), True)
    print_timing(
        "`adapt --iters 1` on 2,000 photos of 4000 x 3000",
        [*SODASR, "adapt", "starter", photos, "-o", "out", "--iters", 1],
        directory,
    )


def main() -> None:
    parts = {"memory": benchmark_memory, "card": benchmark_indexing, "adapt": benchmark_adaptation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all by default")
    print("| | Seconds | Peak GB |\n|---|--:|--:|")
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as directory:
            parts[name](Path(directory))


if __name__ == "__main__":
    main()
