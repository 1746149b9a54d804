"""Time `sodasr upscale` beside other runtimes, as whole commands that read a photo and write a PNG.

    python benchmarks/speed_upscale.py CHECKPOINT ... [--sizes 64x64 800x600] [--earlier CHECKOUT]

A runtime for which a network cannot be exported is left blank. `--earlier` adds another checkout of this project.
"Of peak" counts the operations of direct convolution, so Winograd convolution can exceed 100%.
"""

import argparse
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median

import cv2
import numpy as np
import torch
from timing import SODASR, make_collage, measure_matmul_peak, time_command

import sodasr_plugin
from sodasr_plugin.networks.cost import count_operations_per_pixel
from sodasr_plugin.networks.loader import load_network

OTHERS = [sys.executable, Path(__file__).with_name("other_runtimes.py")]
RUNTIMES = ("ncnn", "onnx", "torch")


def build_commands(checkpoint: Path, directory: Path, runtimes: list[str], earlier: Path | None) -> dict[str, list]:
    """Each writes `NAME/photo.png`."""
    arguments = ["upscale", checkpoint, "photo.png", "--device", "cpu", "--overwrite", "-o"]
    commands: dict[str, list] = {"sodasr": [*SODASR, *arguments, "sodasr"]}
    if earlier:
        commands["earlier"] = ["env", f"PYTHONPATH={earlier.resolve()}", *SODASR, *arguments, "earlier"]
    for runtime in runtimes:
        with suppress(sodasr_plugin.SodaError):
            target = "safetensors" if runtime == "torch" else runtime
            file = sodasr_plugin.export(checkpoint, directory / runtime, to=target).files[0]  # type: ignore[arg-type]
            commands[runtime] = [*OTHERS, runtime, file, "photo.png", f"{runtime}/photo.png"]
    return commands


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", nargs="+", type=lambda text: Path(text).resolve())
    parser.add_argument("--sizes", nargs="+", default=["64x64", "800x600"], metavar="WxH")
    parser.add_argument("--runtimes", nargs="*", choices=RUNTIMES, default=RUNTIMES)
    parser.add_argument("--earlier", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    others = [*["earlier"] * bool(args.earlier), *args.runtimes]
    peak = measure_matmul_peak(torch.ones(2048, 2048))
    importing = median(time_command([sys.executable, "-c", "import torch"], Path())[0] for _ in range(3))
    print(f"`import torch` takes {importing:.1f} s. The matrix-product peak is {peak / 1e9:.0f} GFLOP/s.\n")
    print(f"| Seconds (ratio to sodasr) | Photo | sodasr | {' | '.join(others)} | Least agreement, dB | Of peak |")
    print("|---|---" + "|--:" * (len(others) + 3) + "|")
    for checkpoint in args.checkpoints:
        operations_per_pixel = count_operations_per_pixel(load_network(checkpoint))
        with tempfile.TemporaryDirectory() as scratch:
            contenders = build_commands(checkpoint, directory := Path(scratch), args.runtimes, args.earlier)
            for size in args.sizes:
                width, height = map(int, size.split("x"))
                cv2.imwrite(str(directory / "photo.png"), make_collage(height, width, 0))
                for name in ("sodasr", "earlier"):
                    shutil.rmtree(directory / name, ignore_errors=True)
                rounds = [
                    {name: time_command(command, directory)[0] for name, command in contenders.items()}
                    for _ in range(args.rounds)
                ]
                seconds = {name: median(timings[name] for timings in rounds) for name in contenders}
                output, *peer_outputs = (
                    np.asarray(cv2.imread(str(directory / name / "photo.png"))) for name in contenders
                )
                cells = [
                    f"{seconds[n]:.1f} ({seconds[n] / seconds['sodasr']:.2f}x)" if n in seconds else "" for n in others
                ]
                agreement = min((cv2.PSNR(output, other) for other in peer_outputs), default=float("nan"))
                print(
                    f"| {checkpoint.stem} | {size} | {seconds['sodasr']:.1f} | {' | '.join(cells)} | {agreement:.0f} | "
                    f"{operations_per_pixel * width * height / seconds['sodasr'] / peak:.0%} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
