"""Score the files that `enhance` writes, in the protocol of the published real-world tables.

    python benchmarks/enhance_quality.py OUT --pair LR_DIRECTORY HR_DIRECTORY [--pair ...] [--split-by-prefix]

Whole images are scored: Y-channel PSNR and SSIM without a border crop, LPIPS and DISTS. The two directories' files are
paired in name order. Adaptation sees only the LR directory. A second run with the same OUT reuses its files.
"""

import argparse
import shutil
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import cv2
import torch
from basicsr.metrics import calculate_psnr, calculate_ssim
from dino import calculate_dino

import sodasr_plugin
from sodasr_plugin.evaluation.metrics import calculate_dists, calculate_lpips
from sodasr_plugin.media.index import index_images

METRICS: dict[str, Callable[..., float]] = {
    "psnr": partial(calculate_psnr, crop_border=0, test_y_channel=True),
    "ssim": partial(calculate_ssim, crop_border=0, test_y_channel=True),
    "lpips": calculate_lpips,
    "dists": calculate_dists,
    "dino": calculate_dino,
}


def group_pairs(lr_directory: Path, hr_directory: Path, split_by_prefix: bool) -> dict[str, dict[Path, Path]]:
    """Return each camera's HR path by LR path."""
    cameras: dict[str, dict[Path, Path]] = defaultdict(dict)
    lr_files, hr_files = (index_images(directory.absolute()).files for directory in (lr_directory, hr_directory))
    for lr, hr in zip(lr_files, hr_files, strict=True):
        name = f"{lr_directory.absolute().parent.name}_{lr_directory.name}"
        cameras[f"{name}_{lr.path.stem.partition('_')[0]}" if split_by_prefix else name][lr.path] = hr.path
    return cameras


def score_files(output_by_hr: dict[Path, Path], metric_names: list[str], use_bf16: bool) -> list[float]:
    scores = defaultdict(list)
    for hr_path, output_path in output_by_hr.items():
        output, hr = cv2.imread(str(output_path)), cv2.imread(str(hr_path))
        for name in metric_names:
            with torch.autocast("cpu", torch.bfloat16, enabled=use_bf16 and name in ("dists", "dino")):
                scores[name].append(METRICS[name](output, hr, **({"bf16": use_bf16} if name == "lpips" else {})))
    return [fmean(values) for values in scores.values()]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pair", nargs=2, type=Path, action="append", required=True, metavar=("LR", "HR"))
    parser.add_argument("--split-by-prefix", action="store_true", help="a file name's first word is its camera")
    parser.add_argument("--model", default="RealESRGAN_x4plus")
    parser.add_argument("--fast", action="store_true")
    parser.add_argument("--student")
    parser.add_argument("--iters", type=int)
    parser.add_argument("--metrics", nargs="+", choices=METRICS, default=["psnr", "ssim", "lpips", "dists"])
    parser.add_argument("--bf16", action="store_true", help="faster perceptual metrics, accurate to about 0.001")
    parser.add_argument(
        "--compare", nargs="*", choices=["source", "network"], default=["source"],
        help="also score the source, or the adapted network without the LR-consistency stage",
    )  # fmt: skip
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args, rows = parse_arguments(argv), defaultdict(list)
    print(f"| Camera | Method | {' | '.join(name.upper() for name in args.metrics)} |")
    print("|---|---" + "|--:" * len(args.metrics) + "|")
    cameras = [item for lr, hr in args.pair for item in group_pairs(lr, hr, args.split_by_prefix).items()]
    for camera, hr_by_lr in cameras:
        inputs = (args.out / camera / "lr").absolute()
        inputs.mkdir(parents=True, exist_ok=True)
        for path in hr_by_lr:
            shutil.copy2(path, inputs)
        settings = {"model": args.model, "fast": args.fast, "student": args.student, "iters": args.iters}
        outputs = {
            "enhance": sodasr_plugin.enhance(inputs, inputs.with_name("enhance"), format="png", **settings).outputs
        }
        for method in args.compare:
            networks = sorted(inputs.with_name("enhance").glob(".sodasr/networks/*/*/adapted.pth"))
            if method == "source" or len(networks) == 1:
                checkpoint = args.model if method == "source" else networks[0]
                outputs[method] = sodasr_plugin.upscale(checkpoint, inputs, inputs.with_name(method)).outputs
        for method, paths in outputs.items():
            output_by_hr = {hr: paths[inputs / lr.name] for lr, hr in hr_by_lr.items()}
            rows[method].append(score_files(output_by_hr, args.metrics, args.bf16))
            print(f"| {camera} | {method} | {' | '.join(f'{score:.4f}' for score in rows[method][-1])} |", flush=True)
    for method, scores in rows.items():
        means = " | ".join(f"{fmean(column):.4f}" for column in zip(*scores, strict=True))
        print(f"| **mean of {len(scores)}** | {method} | {means} |")


if __name__ == "__main__":
    main()
