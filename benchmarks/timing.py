"""Timing whole commands, and images of any size to time them on."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch

ROOT = Path(__file__).parents[1]
SODASR = [sys.executable, "-m", "sodasr_plugin"]
# A child's peak memory starts at its parent's, so a small intermediate process starts it.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def make_collage(height: int, width: int, seed: int) -> np.ndarray:
    """Return a mosaic of the demo's ground truth, randomly rotated and shifted."""
    rng, size = np.random.default_rng(seed), 288
    images = [np.asarray(cv2.imread(str(path))) for path in sorted((ROOT / "examples/truth").iterdir())]

    def make_tile() -> np.ndarray:
        image = np.roll(images[rng.integers(len(images))], rng.integers(512), 1)
        return np.rot90(image[:size, :size], int(rng.integers(4)))

    rows = [np.hstack([make_tile() for _ in range(width // size + 1)]) for _ in range(height // size + 1)]
    return np.ascontiguousarray(np.vstack(rows)[:height, :width])


def time_command(command: list, directory: Path) -> tuple[float, float]:
    """Return a command's duration in seconds and its peak memory in GB."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", MEASURE, *map(str, command)], cwd=directory, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, int(done.stdout.split()[-1]) * 1024 / 1e9


def measure_seconds(function: Callable[[], torch.Tensor]) -> float:
    durations = []
    for _ in range(4):
        start = time.perf_counter()
        function().flatten()[0].item()
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure_matmul_peak(matrix: torch.Tensor) -> float:
    """Return the FLOP/s of squaring `matrix`, on its device and in its dtype."""
    return 2 * len(matrix) ** 3 / measure_seconds(lambda: matrix @ matrix)
