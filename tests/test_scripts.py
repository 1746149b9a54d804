"""The scripts whose real inputs are Debian's packages or thousands of photos, on small substitutes."""

import importlib
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import GT_DIRECTORY, ROOT

from sodasr_plugin.degradation.estimator_arch import DegradationEstimator
from sodasr_plugin.files import ASSETS


@pytest.fixture
def import_script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_estimator_training_writes_loadable_weights(import_script, monkeypatch):
    training, images = import_script("train_estimator"), import_script("estimator_images")
    names = ("photographs", "leaves", "clip_art", *images.GENERATORS)
    assert set(names) == set(training.CONTENT_WEIGHTS)
    library = {name: [torch.rand(1, 96, 96)] for name in names}
    monkeypatch.setattr(training, "load_training_images", lambda *_: library)
    monkeypatch.setattr(training, "INITIAL_EXAMPLE_COUNT", 8)
    start = ASSETS / "degradation_estimator_3.safetensors"
    training.main(["--jpeg", "--steps", "3", "--start", str(start), "--out", "trained.safetensors"])
    DegradationEstimator(is_for_jpeg=True).load_state_dict(weights := load_file("trained.safetensors"))
    assert all(value.isfinite().all() for value in weights.values())
    assert weights["compression.weight"].any()


def test_calibration_counts_every_set(import_script, monkeypatch, capsys):
    calibration = import_script("calibration")
    monkeypatch.setattr(calibration, "TUNED", {"demo": lambda _: [Image.open(GT_DIRECTORY / "astronaut.png")]})
    calibration.main(["--directories", "2"])
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[2:5]]
    assert sum(int(row[2]) for row in rows) == 2


def test_directory_benchmark_groups_its_three_cameras(import_script, monkeypatch, tmp_path, capsys):
    benchmark = import_script("speed_directories")
    monkeypatch.setattr(sys, "argv", ["", str(benchmark.create_linked_library(tmp_path, 6, (64, 64), exif=True))])
    exec(benchmark.GROUPING_SCRIPT)
    assert capsys.readouterr().out == "3\n"
