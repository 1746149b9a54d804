"""`sodasr adapt` and the command line."""

import re
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from PIL import Image
from support import (
    GT_DIRECTORY,
    LQ_DIRECTORY,
    ROOT,
    SODASR,
    STARTER,
    ParsedPage,
    assert_same,
    make_environment,
    run_command,
)

import sodasr_plugin
from sodasr_plugin.cli.main import main
from sodasr_plugin.commands import training_run
from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import lock_directory
from sodasr_plugin.launch import script
from sodasr_plugin.media.reader import ImageFile

OWN_ARCH = """
import torch
from basicsr.utils.registry import ARCH_REGISTRY

@ARCH_REGISTRY.register()
class BicubicAndMix(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        return torch.nn.functional.interpolate(x + self.mix(x), scale_factor=2, mode="bicubic")
"""
SMALL_BATCH = {"datasets.train.lq_size": 12, "datasets.train.batch_size_per_gpu": 2}


def adapt(out, photos=LQ_DIRECTORY, **keywords):
    return sodasr_plugin.adapt(
        STARTER, photos, out, **{"iters": 5, "overrides": SMALL_BATCH, "device": "cpu", **keywords}
    )


def test_demo_gains_psnr_and_adapted_weights_upscale(tmp_path, capsys):
    assert (
        main(
            [
                "adapt",
                str(STARTER),
                str(LQ_DIRECTORY),
                "-o",
                "out",
                "--iters",
                "50",
                "--test-pairs",
                str(LQ_DIRECTORY),
                str(GT_DIRECTORY),
            ]
        )
        == 0
    )
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"PSNR: ([\d.]+) dB before, ([\d.]+) dB after", printed).groups())
    assert after > before + 0.5
    assert printed.splitlines()[-1].endswith("report.html")
    assert f"{after:.2f} dB" in ParsedPage(tmp_path / "out/report.html").text
    assert main(["upscale", "out/adapted.pth", str(LQ_DIRECTORY), "-o", "big"]) == 0
    assert sorted(path.name for path in tmp_path.glob("big/[!.]*")) == sorted(
        path.name for path in LQ_DIRECTORY.iterdir()
    )


def test_test_pairs_do_not_affect_training_and_options_file_reproduces_it(tmp_path):
    plain, scored = adapt("plain"), adapt("scored", test_pairs=(LQ_DIRECTORY, GT_DIRECTORY))
    assert_same(torch.load(plain.weights), torch.load(scored.weights))
    script.run_script(["-opt", str(plain.options)], is_train=True)
    assert_same(
        torch.load("experiments/adapted/models/net_g_latest.pth")["params"], torch.load(plain.weights)["params"]
    )
    assert not torch.equal(
        torch.load(adapt("other", seed=1).weights)["params"]["conv_last.weight"],
        torch.load(plain.weights)["params"]["conv_last.weight"],
    )


def test_report_is_self_contained_and_escapes_file_names(tmp_path):
    (images := tmp_path / "a: b #1 =x").mkdir()
    shutil.copy(LQ_DIRECTORY / "coffee.png", images / "<script>alert(1)<img src=x>.png")
    (images / "<b>{{7*7}}.jpg").touch()
    result = adapt("o ut=1", images)
    page = ParsedPage(result.report)
    assert "<script>alert(1)<img src=x>.png" in page.text and "<b>{{7*7}}.jpg" in page.text
    assert [tag for tag, _ in page.tags if tag in ("script", "b", "link")] == ["script"]  # Its own, for zooming.
    assert str(tmp_path) not in result.report.read_text(encoding="utf-8")
    assert all(attributes["src"].startswith("data:") for tag, attributes in page.tags if tag == "img")
    assert ("input", "range") in [(tag, attributes.get("type")) for tag, attributes in page.tags]
    assert "No gain was measured" in page.text and "dB" not in page.text + result.summary()


def test_rerun_resumes_extends_or_is_rejected(tmp_path):
    command = [*SODASR, "adapt", STARTER, LQ_DIRECTORY, "-o", "out", "--iters", "30", "--device", "cpu"]
    command += [f"--set={key}={value}" for key, value in SMALL_BATCH.items()]
    with subprocess.Popen(command, env=make_environment(), stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Adapting" in line)
        process.send_signal(signal.SIGINT)
        assert "Stopped and saved" in process.stderr.read()
    assert process.returncode == 130
    assert not (tmp_path / "out/adapted.pth").exists()
    with pytest.raises(SodaError, match="manual_seed: 0, not 1"):
        adapt("out", seed=1)
    continued = adapt("out", iters=None)
    assert_same(torch.load(continued.weights), torch.load(adapt("unbroken", iters=30).weights))
    with pytest.raises(SodaError, match=r"finished run of 30 iterations.*--iters.*--overwrite"):
        adapt("out", iters=None)
    assert adapt("out", iters=33).steps == 33
    assert len(list(tmp_path.glob("out/run/train_*.log"))) == 3
    assert adapt("out", overwrite=True).steps == 5
    assert len(list(tmp_path.glob("out/earlier_*/adapted.pth"))) == 1


def test_existing_files_and_locked_directories_are_protected(tmp_path):
    (tmp_path / "out").mkdir()
    shutil.copy(STARTER, "out/adapted.pth")
    with pytest.raises(SodaError, match=r"adapted\.pth exists already"):
        adapt("out")
    with pytest.raises(SodaError, match="is an input"):
        sodasr_plugin.adapt("out/adapted.pth", LQ_DIRECTORY, "out", overwrite=True)
    assert (tmp_path / "out/adapted.pth").read_bytes() == STARTER.read_bytes()
    with lock_directory(tmp_path / "busy"), pytest.raises(SodaError, match="another run"):
        adapt("busy")


def test_paper_preset_logs_every_loss(tmp_path, vgg16):
    result = adapt("out", recipe="paper", iters=2, overrides=SMALL_BATCH | {"logger.print_freq": 1})
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tags = EventAccumulator(str(tmp_path / "out/run/tb_logger/run")).Reload().Tags()["scalars"]
    assert {"confidence", *(f"losses/l_{name}" for name in ("rec", "percep", "low", "high_g", "high_d"))} <= set(tags)
    assert result.calibration is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["adapt", "gone.pth", LQ_DIRECTORY, "-o", "out"], "gone.pth"),
        (["adapt", LQ_DIRECTORY, STARTER, "-o", "out"], "starter_rcan_x4.pth"),
        (["adapt", STARTER, "gone", "-o", "out"], "gone"),
        (["adapt", STARTER, ".", "-o", "out"], "no photo in"),
        (["adapt", STARTER, LQ_DIRECTORY, "-o", STARTER / "out"], "is a file"),
        (["adapt", STARTER, LQ_DIRECTORY, "-o", "out", "--iters", 0], "total_iter"),
        (["adapt", STARTER, LQ_DIRECTORY, "-o", "out", "--set", "lr"], "should look like"),
        (["adapt", STARTER, LQ_DIRECTORY, "-o", "out", "--set", "train.optim_g.rl=1"], "did you mean 'lr'"),
        (["adapt", STARTER, LQ_DIRECTORY, "-o", "out", "--test-pairs", GT_DIRECTORY, LQ_DIRECTORY], "is not 4 times"),
        (["adapt", STARTER, LQ_DIRECTORY, "-o", "out", "--lpips"], "--test-pairs"),
        (["upscale", STARTER, LQ_DIRECTORY, "-o", "out", "--tile", -1], "--tile"),
        (["upscale", STARTER, LQ_DIRECTORY, "-o", "out", "--network", "RCAN"], "--network"),
        (["upscale", STARTER, LQ_DIRECTORY, "-o", "out", "--network", "{type: RCAN}"], "num_in_ch"),
        (["upscale", STARTER, LQ_DIRECTORY, "-o", "out", "--scale", 0.5], "--scale"),
        (["upscale", STARTER, LQ_DIRECTORY, "-o", "out", "--format", "gif"], "--format"),
        (["upscale", STARTER, LQ_DIRECTORY, "-o", "out", "--quality", 0], "--quality"),
        (["upscale", STARTER, LQ_DIRECTORY, "-o", "one.jpg"], "names one file"),
        (["upscale", STARTER, LQ_DIRECTORY / "coffee.png", "-o", "one.heic"], ".heic files cannot be written"),
        (["upscale", "RealESRGAN_x4", LQ_DIRECTORY, "-o", "out"], "did you mean 'RealESRGAN_x4plus'"),
        (["upscale", STARTER, LQ_DIRECTORY, "-o", "out", "--arch", "gone.py"], "gone.py"),
        (["adapt", STARTER, LQ_DIRECTORY, "-o", "out", "--strength", 2], "--strength"),
        (["adapt", STARTER, LQ_DIRECTORY, "-o", "out", "--look", "crisp", "--vgg", "gone.pth"], "gone.pth"),
        (["adapt", STARTER, LQ_DIRECTORY, "-o", "out", "--look", "crisp", "--recipe", "paper"], "--look"),
        (["enhance", LQ_DIRECTORY, "-o", "out", "--model", "starter", "--iters", 0], "total_iter"),
        (["enhance", "gone", "-o", "out"], "gone"),
        (["export", STARTER, "--to", "ncnn", "-o", "net.onnx"], "contradicts"),
        (["train", "-opt", "gone.yml"], "gone.yml"),
        (["test", "-opt", STARTER], "starter_rcan_x4.pth"),
    ],
)
def test_invalid_argument_prints_one_line_and_writes_nothing(tmp_path, capsys, arguments, message):
    assert main(list(map(str, arguments))) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [[], ["adapt"], ["train"]])
def test_help_does_not_import_torch(tmp_path, command):
    done = run_command([sys.executable, "-X", "importtime", *SODASR[1:], *command, "--help"], tmp_path)
    assert "usage: sodasr" in done.stdout
    assert "torch" not in done.stderr


def test_image_decode_count(tmp_path, monkeypatch):
    reads, read = [], ImageFile.decode_image
    monkeypatch.setattr(ImageFile, "decode_image", lambda file: reads.append(file.path) or read(file))
    sodasr_plugin.adapt(STARTER, LQ_DIRECTORY, tmp_path / "out", iters=1, test_pairs=(LQ_DIRECTORY, GT_DIRECTORY))
    assert reads.count(GT_DIRECTORY / "rocket.png") == 5  # For damage, bicubic, the source, the result and the report.


def load_weights(result):
    return torch.load(result.weights)["params"]


def test_strength_interpolates_a_finished_run_without_training(tmp_path, monkeypatch):
    source, whole = torch.load(STARTER)["params"], load_weights(adapt("out"))
    monkeypatch.setattr("sodasr_plugin.soda.model.SODAModel.optimize_parameters", None)
    monkeypatch.setattr("sodasr_plugin.analysis.target_domain.estimate_degradation", None)
    for strength in (0.3, 0, 1):
        blend = {name: source[name].lerp(value, strength) for name, value in whole.items()}
        torch.testing.assert_close(load_weights(adapt("out", iters=None, strength=strength)), blend, atol=1e-6, rtol=0)


def test_degradation_strength_scales_the_weight_change():
    source = torch.load(STARTER)["params"]["conv_last.weight"]
    little, all_of_it = (
        load_weights(adapt(str(strength), overrides=SMALL_BATCH | {"train.camera.strength": strength}))[
            "conv_last.weight"
        ]
        - source
        for strength in (0.1, 1)
    )
    torch.testing.assert_close(10 * little, all_of_it, atol=1e-6, rtol=0)
    assert all_of_it.abs().max() > 1e-4


@pytest.mark.parametrize("again", [{"overwrite": True}, {"iters": 25}])
def test_diverged_run_does_not_replace_earlier_result(tmp_path, again):
    good = adapt("out").weights.read_bytes()
    with pytest.raises(SodaError, match=r"diverged.*No result was written or replaced"):
        adapt("out", **{"iters": 12, **again}, overrides=SMALL_BATCH | {"train.optim_g.lr": 0.05})
    assert (tmp_path / "out/adapted.pth").read_bytes() == good


def test_psnr_decrease_is_reported_as_a_loss():
    wrong = {"train.camera.known": {"sharpen": 1}}
    result = adapt("out", iters=20, overrides=SMALL_BATCH | wrong, test_pairs=(LQ_DIRECTORY, GT_DIRECTORY))
    assert re.search(r"PSNR: .*\(-[\d.]+ dB, a loss\); bicubic scores 26.9\d dB", result.summary())
    assert "less contrast" in result.summary() and "a loss" in ParsedPage(result.report).text


def test_file_names_and_order_do_not_affect_weights(tmp_path):
    (renamed := tmp_path / "renamed").mkdir()
    for name, path in zip("zyxw", sorted(LQ_DIRECTORY.iterdir()), strict=True):
        shutil.copy(path, renamed / f"{name}.png")
    assert_same(load_weights(adapt("a")), load_weights(adapt("b", renamed)))


def test_extended_run_analyzes_added_images(tmp_path):
    (images := tmp_path / "photos").mkdir()
    Image.open(LQ_DIRECTORY / "coffee.png").crop((40, 30, 72, 62)).save(images / "tiny.png")
    assert "add more" in adapt("out", images).summary()
    shutil.copytree(LQ_DIRECTORY, images, dirs_exist_ok=True)
    result = adapt("out", images, iters=20)
    assert "blur of 0." in result.summary() and result.outcome.interpolation_weight > 0.5


def test_custom_arch_adapts_and_gets_a_report(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_ARCH)
    torch.save({"mix.weight": torch.zeros(3, 3, 3, 3), "mix.bias": torch.zeros(3)}, "mine.pth")
    with pytest.raises(SodaError, match="not a network that can be identified"):
        sodasr_plugin.upscale("mine.pth", LQ_DIRECTORY, "big")
    result = sodasr_plugin.adapt("mine.pth", LQ_DIRECTORY, "out", iters=12, arch="mine.py")
    assert "Adapted BicubicAndMix x2" in ParsedPage(result.report).text
    run_command(
        [*SODASR, "upscale", result.weights, LQ_DIRECTORY / "coffee.png", "-o", "big.png", "--arch", "mine.py"],
        tmp_path,
    )
    assert Image.open("big.png").size == (288, 192)
    assert f"arch: {tmp_path / 'mine.py'}" in result.options.read_text()


def test_format_1_run_resumes(tmp_path):
    stored = ROOT / "tests/stored/format_1"
    shutil.copytree(stored / "run", "out/run")
    text = (stored / "options.yml").read_text()
    for key, path in (("dataroot_lq", LQ_DIRECTORY), ("pretrain_network_g", stored / "source.pth")):
        text = re.sub(rf"{key}: .*", f"{key}: {path}", text)
    (tmp_path / "out/options.yml").write_text(text)
    before = torch.load("out/run/training_states/20.state")
    assert before["format_version"] == 1
    result = sodasr_plugin.adapt(stored / "source.pth", LQ_DIRECTORY, "out", iters=23, device="cpu")
    after = torch.load("out/run/training_states/23.state")
    assert after["history"][:20] == before["history"] and after["optimizers"][0]["state"][0]["step"] == 23
    old, new = (state["networks"]["student"]["body.0.weight"] for state in (before, after))
    assert (
        0 < (new - old).abs().max() < (old - torch.load(stored / "source.pth")["params"]["body.0.weight"]).abs().max()
    )
    assert result.outcome.interpolation_weight > 0


def test_loss_config_without_type_loads_vgg_of_default_type(monkeypatch):
    overrides = []
    monkeypatch.setattr(training_run, "load_vgg", lambda kind, *_: overrides.append(kind))
    training_run.prepare_vgg_weights({"train": {"pair_perceptual_opt": {}, "perceptual_opt": {"type": "L1Loss"}}}, None)
    training_run.prepare_vgg_weights({"train": {"perceptual_opt": {}}}, None)
    assert overrides == ["vgg16", "vgg19"]


def test_crisp_look_adds_texture_to_psnr_trained_network(vgg16):
    small = SMALL_BATCH | {"datasets.train.lq_size": 16, "datasets.train.batch_size_per_gpu": 2}
    crisp, faithful = (adapt(look, look=look, iters=20, overrides=small).outcome for look in ("crisp", "faithful"))
    assert crisp.after.texture > faithful.after.texture
