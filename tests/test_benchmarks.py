"""The benchmarks, run as their users would."""

import csv
import importlib
import json
import re
import runpy
import sys
from statistics import fmean

import pytest
import torch
from PIL import Image
from support import BENCH, GT_DIRECTORY, LQ_DIRECTORY, ROOT, STARTER, make_arch_config, run_command, write_options

import sodasr_plugin
from sodasr_plugin.evaluation.scoring import average_scores
from sodasr_plugin.image_ops import compute_psnr, downsample_bicubic
from sodasr_plugin.media.image import to_tensor
from sodasr_plugin.media.reader import ImageFile
from sodasr_plugin.options_file import read_options


def test_other_cameras_writes_aligned_pairs(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/other_cameras.py", STARTER, GT_DIRECTORY / "chelsea.png", "shots"]
    run_command(command, tmp_path)
    gt = to_tensor(ImageFile.from_path(tmp_path / "shots/truth/0000.png").decode_image().pixels)[None]
    tasks = [task for group in read_options(tmp_path / "shots/tasks.yml")["groups"].values() for task in group]
    images = [
        to_tensor(ImageFile.from_path(tmp_path / "shots" / task["lr"] / "0000.png").decode_image().pixels)
        for task in tasks
    ]
    assert len({lq.numpy().tobytes() for lq in images}) == len(tasks) > 10
    for lq in images:
        errors = [
            (lq - downsample_bicubic(gt, 4).roll(shift, (2, 3))).square().mean() for shift in ((0, 0), (1, 1), (-1, -1))
        ]
        assert errors[0] == min(errors)
        assert (lq - downsample_bicubic(gt, 4)).mean((2, 3)).abs().max() < 0.02


def test_gain_benchmark_runs_a_tasks_file(tmp_path):
    task = {
        "source": str(STARTER),
        "lr": str(LQ_DIRECTORY),
        "hr": str(GT_DIRECTORY),
        "train_lr": str(LQ_DIRECTORY / "coffee.png"),
    }
    tasks = write_options({"groups": {"my_camera": [task]}}, tmp_path / "tasks.yml")
    done = run_command(
        [
            sys.executable,
            ROOT / "benchmarks/gain.py",
            tasks,
            "--iters",
            12,
            "--no-lpips",
            "--baselines",
            "bicubic",
            "--out",
            "table.md",
        ],
        tmp_path,
    )
    ((before, after),) = (row["psnr"] for row in json.loads((tmp_path / "table.json").read_text()))
    assert f"| **my camera** | {before:.2f} | {after - before:+.2f} |" in done.stdout
    assert done.stdout == (tmp_path / "table.md").read_text()
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    means = {
        m: fmean(float(row["psnr"]) for row in rows if row["method"] == m) for m in ("source", "adapted", "bicubic")
    }
    assert len(rows) == 12 and means == pytest.approx({"source": before, "adapted": after, "bicubic": 26.95}, abs=0.01)


def test_zssr_and_supervised_baselines_improve_psnr(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import baselines
    from tasks import Task, build_upscale_function, load_paired_dataset

    monkeypatch.setattr(baselines, "TUNING_STEPS", 20)
    task, dataset = (
        Task(source=STARTER, lr=LQ_DIRECTORY, hr=GT_DIRECTORY),
        load_paired_dataset(LQ_DIRECTORY, GT_DIRECTORY, 4),
    )
    source, item = task.load_checkpoint(), dataset[2]
    tuned = baselines.build_supervised_baseline(task, source, dataset)
    assert (
        compute_psnr(tuned(item["lq"]), item["gt"])
        > compute_psnr(build_upscale_function(source)(item["lq"]), item["gt"]) + 0.2
    )
    gt = item["gt"][:, 100:260, 200:360]
    lq = downsample_bicubic(gt[None], 4)[0]
    own, plain = (
        baselines.build_zssr_baseline(task, source, dataset, steps=40, crop=32),
        baselines.build_bicubic_baseline(task, source, dataset),
    )
    assert compute_psnr(own(lq), gt) > compute_psnr(plain(lq), gt)


def test_center_crop_protocol_matches_reference_scores(monkeypatch, vgg16):
    if not BENCH.exists():
        pytest.skip("needs the camera benchmark")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # The reference script loads legacy files.
    import tasks

    script = runpy.run_path(str(BENCH / "texture.py"))
    reference, script["crops"].__globals__["COUNT"] = script["score"], 2
    monkeypatch.setattr(tasks, "_CENTER_CROP_COUNT", 2)
    task = tasks.Task(
        source="sources/realesr_animevideov3.pth", lr="photos/canon/lr", hr="photos/canon/hr"
    ).resolve_paths(BENCH)
    names = ["psnr", "lpips", "dists", "texture"]
    scores = average_scores(
        tasks.score_function(
            tasks.build_upscale_function(task.load_checkpoint()),
            tasks.load_paired_dataset(task.lr, task.hr, 4),
            4,
            names,
            "centres",
        )
    )
    scores["texture"] /= scores.pop("true_texture")
    assert scores == pytest.approx(reference(task.source, task.lr, task.hr), abs=1e-3)


def test_drealsr_benchmark_prints_tables_and_resumes(tmp_path):
    gt = Image.open(GT_DIRECTORY / "astronaut.png")
    for split, directory in (("train", "Train_x4"), ("test", "Test_x4")):
        for index, name in enumerate(["panasonic_7", "P1140090", "sony_3", "DSC_0988", "IMG_100"]):
            hr = gt.crop((60 * index, 90 * (split == "test"), 60 * index + 128, 90 * (split == "test") + 128))
            for kind, ending, image in (("HR", "x4", hr), ("LR", "x1", hr.reduce(4))):
                (path := tmp_path / "DRealSR" / directory / f"{split}_{kind}").mkdir(parents=True, exist_ok=True)
                image.save(path / f"{name}_{ending}.png")
    command = [
        sys.executable,
        ROOT / "benchmarks/drealsr.py",
        "DRealSR",
        "-o",
        "work",
        "--source-iters",
        3,
        "--iters",
        2,
    ]
    command += [
        "--network",
        json.dumps(make_arch_config("MSRResNet")),
        "--patch",
        16,
        "--batch",
        2,
        "--no-lpips",
        "--zssr-iters",
        2,
    ]
    first = run_command(command, tmp_path).stdout
    for name, published in (("panasonic_on_sony", "31.32 / 0.841"), ("panasonic_to_sony", "32.24 / 0.851")):
        measured = json.loads((tmp_path / f"work/scores/{name}.json").read_text())
        assert (
            15 < measured["psnr"] < 60 and f"| {measured['psnr']:.2f} / {measured['ssim']:.3f} | {published}" in first
        )
    assert first.count("| bicubic to ") == 3 and re.search(r"\| olympus \|.* 30.06 / 0.794 / 0.455 ", first)
    assert [
        len(list(tmp_path.glob(f"work/data/{degradation}/test_LR/*")))
        for degradation in ("panasonic", "sony", "olympus")
    ] == [1, 1, 1]
    (tmp_path / "work/scores/sony_to_olympus.json").unlink()
    (tmp_path / "work/sources/bicubic/models/net_g_latest.pth").unlink()
    made = {path: path.stat().st_mtime_ns for path in tmp_path.glob("work/**/*.pth")}
    again = run_command(command, tmp_path)
    assert again.stdout == first and "Resuming training from epoch: 0, iter: 2" in again.stderr
    assert made == {path: path.stat().st_mtime_ns for path in made}


def test_gain_benchmark_scores_the_written_checkpoint_at_strength_zero(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    gain, adapt = importlib.import_module("gain"), sodasr_plugin.adapt

    def adapt_and_corrupt(*args, **keywords):
        result = adapt(*args, **keywords)
        weights = torch.load(result.weights)
        next(iter(weights.values()))["conv_last.bias"] += 3
        torch.save(weights, result.weights)
        return result

    monkeypatch.setattr(sodasr_plugin, "adapt", adapt_and_corrupt, raising=False)
    task = gain.Task(source=STARTER, lr=LQ_DIRECTORY, hr=GT_DIRECTORY)
    row, _ = gain.run_task(task, tmp_path / "out", ["psnr"], iters=1, strength=0)
    assert row["strength"] == 0 and row["psnr"][1] < row["psnr"][0] - 0.05


def test_enhance_and_gpu_benchmarks_print_measurements(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/enhance_quality.py", "out", "--pair", LQ_DIRECTORY, GT_DIRECTORY]
    table = run_command([*command, "--model", "starter", "--iters", "20", "--metrics", "psnr"], tmp_path).stdout
    enhanced, source = (float(line.split("|")[3]) for line in table.splitlines()[-2:])
    assert enhanced > source + 0.2
    command = [sys.executable, ROOT / "benchmarks/speed_gpu.py", STARTER, "--photos", "1", "--size", "40x24"]
    assert "x the plain script" in run_command([*command, "--device", "cpu"], tmp_path).stdout
