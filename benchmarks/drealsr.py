"""Reproduce the paper's Tables 1 and 2 from a DRealSR directory.

    python benchmarks/drealsr.py DRealSR -o work

It sorts the x4 pairs by camera, trains a source on each camera and one on bicubic downsampling with stock BasicSR,
adapts each to the other cameras, and prints the scores beside the published ones. A second run resumes.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from baselines import ZSSR_STEPS, build_zssr_baseline
from tasks import Task, build_upscale_function, load_paired_dataset, score_function

import sodasr_plugin
from sodasr_plugin.errors import SodaError
from sodasr_plugin.evaluation.scoring import UpscaleFunction, average_scores
from sodasr_plugin.files import lock_directory, write_atomically
from sodasr_plugin.image_ops import downsample_bicubic
from sodasr_plugin.media.image import DecodedImage, to_pixels, to_tensor
from sodasr_plugin.media.reader import ImageFile
from sodasr_plugin.media.writer import write_image
from sodasr_plugin.networks.arch_loader import load_extension_file
from sodasr_plugin.options_file import dump_options, parse_yaml, read_options

SCALE = 4
CAMERAS = {"panasonic": r"panasonic", "sony": r"sony", "olympus": r"olympus|P\d{7}"}
"""Each camera's file name pattern. DRealSR's Canon and Nikon pairs are not in the paper."""
PUBLISHED = read_options(Path(__file__).with_name("drealsr_published.yml"))
PAPER_NETWORK = read_options(Path(__file__).parents[1] / "options/paper/soda_swinir.yml")["network_g"]


def sort_by_camera(root: Path, data: Path) -> None:
    """Link each x4 file to `data/CAMERA/{train,test}_{LR,HR}`, with equal names for each pair."""
    for part in ("train_LR", "train_HR", "test_LR", "test_HR"):
        directories = [path for path in root.rglob(part) if "x4" in str(path.relative_to(root.parent)).lower()]
        files = [path for directory in directories for path in sorted(directory.glob("[!.]*.png"))]
        for degradation, pattern in CAMERAS.items():
            if not (own := [path for path in files if re.match(pattern, path.name, re.IGNORECASE)]):
                raise SodaError(f"{root} has no x4 directory called {part} with {degradation} files in it")
            (directory := data / degradation / part).mkdir(parents=True, exist_ok=True)
            for path in own:
                if not (link := directory / re.sub(r"_x\d(?=[_.])", "", path.name)).exists():
                    (shutil.copyfile if os.name == "nt" else os.symlink)(path.resolve(), link)


def write_bicubic_pairs(data: Path) -> None:
    """Write the bicubic source's data by downsampling every camera's HR training images."""
    for path in (path for degradation in CAMERAS for path in (data / degradation / "train_HR").iterdir()):
        if not (small := data / "bicubic/train_LR" / path.name).exists():
            gt = to_tensor(ImageFile.from_path(path).decode_image().pixels)
            gt = gt[:, : gt.shape[1] // SCALE * SCALE, : gt.shape[2] // SCALE * SCALE]
            write_image(data / "bicubic/train_HR" / path.name, DecodedImage(to_pixels(gt)))
            write_image(small, DecodedImage(to_pixels(downsample_bicubic(gt[None], SCALE)[0])))


def train_source(name: str, args: argparse.Namespace) -> Path:
    """Train with BasicSR's SRModel, resuming from its last saved state."""
    home = args.out / "sources"
    weights = home / name / "models/net_g_latest.pth"
    if weights.exists():
        return weights
    data = {
        "dataroot_lq": str(args.out / "data" / name / "train_LR"),
        "dataroot_gt": str(args.out / "data" / name / "train_HR"),
    }
    data |= {"name": name, "type": "PairedImageDataset", "io_backend": {"type": "disk"}, "gt_size": SCALE * args.patch}  # type: ignore[dict-item]
    data |= {"use_hflip": True, "use_rot": True, "batch_size_per_gpu": args.batch, "dataset_enlarge_ratio": 100}  # type: ignore[dict-item]
    milestones = [round(fraction * args.source_iters) for fraction in (0.5, 0.8, 0.9, 0.95)]
    options = {
        "name": name,
        "model_type": "SRModel",
        "scale": SCALE,
        "num_gpu": "auto",
        "manual_seed": 0,
        "datasets": {"train": data | {"num_worker_per_gpu": min(4, (os.cpu_count() or 2) // 4)}},
        "network_g": args.network,
        "path": {"experiments_root": str(home)},
        "train": {
            "total_iter": args.source_iters,
            "optim_g": {"type": "Adam", "lr": 2e-4},
            "scheduler": {"type": "MultiStepLR", "milestones": milestones, "gamma": 0.5},
            "pixel_opt": {"type": "L1Loss"},
        },
        "logger": {
            "print_freq": 1000,
            "use_tb_logger": False,
            "save_checkpoint_freq": min(5000, args.source_iters // 2 + 1),
        },
    }
    write_atomically(file := home / f"{name}.yml", dump_options(options))
    command = [
        sys.executable,
        "-m",
        "sodasr_plugin",
        "train",
        "--auto_resume",
        "-opt",
        str(file),
        *["--arch", str(args.arch)] * bool(args.arch),
    ]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        raise SodaError(f"training the {name} source failed; its options are in {file}")
    return weights


class Study:
    """Each score is computed once, and cached under `scores`."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.sources = {name: train_source(name, args) for name in (*CAMERAS, "bicubic")}

    def make_task(self, source: str, degradation: str) -> Task:
        data, args = self.args.out / "data" / degradation, self.args
        return Task(
            source=self.sources[source],
            lr=data / "test_LR",
            hr=data / "test_HR",
            train_lr=data / "train_LR",
            arch=args.arch,
            network=args.network,
        )

    def get_scores(self, name: str, task: Task, make: Callable[[Task], UpscaleFunction]) -> list[float]:
        file = self.args.out / "scores" / f"{name}.json"
        if not file.exists():
            names = ["psnr", "ssim", *["lpips"] * self.args.lpips]
            scores = score_function(make(task), load_paired_dataset(task.lr, task.hr, SCALE), SCALE, names, "whole")
            write_atomically(file, json.dumps(average_scores(scores)).encode())
        return list(json.loads(file.read_bytes()).values())

    def score_source(self, source: str, degradation: str) -> list[float]:
        return self.get_scores(
            f"{source}_on_{degradation}",
            self.make_task(source, degradation),
            lambda task: build_upscale_function(task.load_checkpoint()),
        )

    def score_adapted(self, source: str, degradation: str) -> list[float]:
        name = f"{source}_to_{degradation}"
        return self.get_scores(
            name, self.make_task(source, degradation), partial(self._run_adaptation, self.args.out / "adapted" / name)
        )

    def score_zssr(self, degradation: str) -> list[float]:
        steps = self.args.zssr_iters
        return self.get_scores(
            f"zssr_{degradation}",
            self.make_task(degradation, degradation),
            lambda task: build_zssr_baseline(task, task.load_checkpoint(), None, steps),
        )

    def _run_adaptation(self, out: Path, task: Task) -> UpscaleFunction:
        if not (out / "run/finished").exists():
            settings: dict[str, Any] = {
                "iters": self.args.iters,
                "recipe": self.args.recipe,
                "overrides": self.args.overrides,
            }
            sodasr_plugin.adapt(
                task.source,
                task.train_lr or task.lr,
                out,
                network=task.network,
                arch=task.arch,
                progress=True,
                **settings,
            )
        return build_upscale_function(task.load_checkpoint(out / "adapted.pth"))


def format_row(name: str, *figures: list[float]) -> str:
    cells = (" / ".join(f"{value:.{3 if index else 2}f}" for index, value in enumerate(each)) for each in figures)
    return f"| {name} | {' | '.join(cells)} |"


def print_tables(study: Study) -> None:
    print(
        "Table 1: PSNR / SSIM / LPIPS\n\n"
        "| Task | Source only | Published | Adapted | Published | Target only | Published |"
    )
    print("|---" * 7 + "|")
    for name, published in PUBLISHED["tasks"].items():
        source, degradation = name.split(" to ")
        measured_scores = (
            study.score_source(source, degradation),
            study.score_adapted(source, degradation),
            study.score_source(degradation, degradation),
        )
        published_scores = (published["source"], published["adapted"], PUBLISHED["target_only"][degradation])
        print(
            format_row(
                name, *(figures for pair in zip(measured_scores, published_scores, strict=True) for figures in pair)
            ),
            flush=True,
        )
    print(
        "\nTable 2: the better of the two adapted cameras' sources\n\n"
        "| Camera | ZSSR | Published | Adapted | Published |"
    )
    print("|---" * 5 + "|")
    for degradation in CAMERAS:
        others = [source for source in CAMERAS if source != degradation]
        best = max(study.score_adapted(source, degradation) for source in others)
        published = max(PUBLISHED["tasks"][f"{source} to {degradation}"]["adapted"] for source in others)
        print(
            format_row(degradation, study.score_zssr(degradation), PUBLISHED["zssr"][degradation], best, published),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, help="the directory that holds Train_x4 and Test_x4")
    parser.add_argument("-o", "--out", required=True, type=lambda text: Path(text).absolute())
    parser.add_argument("--network", type=partial(parse_yaml, name="--network"), default=PAPER_NETWORK, metavar="YAML")
    parser.add_argument("--arch", type=lambda text: Path(text).absolute(), metavar="FILE.py")
    parser.add_argument("--source-iters", type=int, default=200_000)
    parser.add_argument("--patch", type=int, default=48, help="for training the sources")
    parser.add_argument("--batch", type=int, default=16, help="likewise")
    parser.add_argument("--recipe", choices=["default", "paper"], default="default")
    parser.add_argument("--iters", type=int, help="of adaptation")
    parser.add_argument("--set", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--zssr-iters", type=int, default=ZSSR_STEPS)
    parser.add_argument("--no-lpips", dest="lpips", action="store_false")
    args = parser.parse_args()
    if args.arch:
        load_extension_file(args.arch)
    settings = json.dumps(
        {key: value for key, value in vars(args).items() if key not in ("root", "out", "arch")}
    ).encode()
    with lock_directory(args.out):
        if (kept := args.out / "settings.json").exists() and kept.read_bytes() != settings:
            raise SodaError(
                f"{args.out} was begun with the settings in {kept.name}; repeat those, or name another directory"
            )
        sort_by_camera(args.root.absolute(), args.out / "data")
        write_atomically(kept, settings)
        write_bicubic_pairs(args.out / "data")
        print_tables(Study(args))


if __name__ == "__main__":
    try:
        main()
    except SodaError as error:
        sys.exit(f"error: {error}")
