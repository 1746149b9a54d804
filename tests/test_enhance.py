"""`sodasr enhance`, the groups that it finds, and networks by name."""

import hashlib
import shutil
import signal
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import ExifTags, Image
from support import (
    LQ_DIRECTORY,
    ROOT,
    SODASR,
    STARTER,
    ParsedPage,
    get_trained_network,
    load_gt_images,
    make_arch_config,
    make_environment,
    save_checkpoint,
    write_degraded_images,
)

import sodasr_plugin
from sodasr_plugin.data.groups import group_images
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import lock_directory
from sodasr_plugin.media.index import index_images
from sodasr_plugin.networks import pretrained
from sodasr_plugin.options_file import read_options


def make_exif(model, iso=100):
    tags = Image.Exif()
    tags[ExifTags.Base.Model] = model
    tags[ExifTags.IFD.Exif], tags[ExifTags.IFD.GPSInfo] = {ExifTags.Base.ISOSpeedRatings: iso}, {18: "Secret place"}
    return tags


@pytest.fixture
def library(tmp_path):
    """Two cameras with enough photos to measure, one with a single small one, and a damaged file."""
    for directory in ("DCIM/100", "DCIM/101"):
        (tmp_path / "card" / directory).mkdir(parents=True)
    for path in LQ_DIRECTORY.iterdir():
        Image.open(path).save(tmp_path / f"card/DCIM/100/{path.stem}.JPG", quality=98, exif=make_exif("Soft"))
    for path in write_degraded_images(tmp_path / "plain", Degradation()).iterdir():
        Image.open(path).save(tmp_path / "card/DCIM/101" / path.name, exif=make_exif("Plain"))
    small = Image.open(LQ_DIRECTORY / "coffee.png").crop((0, 0, 32, 24))
    pillow_heif.from_pillow(small).save(tmp_path / "card/tiny.heic", exif=make_exif("Phone").tobytes())
    (tmp_path / "card/broken.jpg").write_bytes(b"\xff\xd8 and no more")
    return tmp_path / "card"


def enhance(library, out, **keywords):
    return sodasr_plugin.enhance(library, out, **{"model": "starter", "iters": 12, "device": "cpu", **keywords})


def read_outputs(directory):
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.glob("[!.]*/*/*")}


def test_gan_trained_network_gets_texture_preset_by_default(monkeypatch, capsys, vgg16):
    monkeypatch.setattr("sodasr_plugin.networks.loader.is_texture_network", lambda *_: True)
    (group,) = enhance(LQ_DIRECTORY, "out", iters=3, progress=True).groups
    assert "This will take about" in capsys.readouterr().err
    train = read_options(group.weights.with_name("options.yml"))["train"]
    assert train["learning_share"] == "auto" and train["texture_opt"]["loss_weight"] > 0


def test_second_run_processes_only_new_files(library, tmp_path, monkeypatch, capsys):
    result = enhance(library, library / "big", progress=True)
    log = capsys.readouterr().err
    assert log.startswith("Found 9 photos in 3 groups") and "Using the CPU" in log and "about 1 minute" in log
    assert {path.relative_to(library / "big").as_posix() for path in result.outputs.values()} == {
        *(f"DCIM/100/{path.stem}.JPG" for path in LQ_DIRECTORY.iterdir()),
        *(f"DCIM/101/{path.name}" for path in LQ_DIRECTORY.iterdir()),
        "tiny.jpg",
    }
    assert {g.name: bool(g.weights) for g in result.groups} == {
        "Soft, ISO 100": True,
        "Plain, ISO 100": False,
        "Phone, ISO 100": False,
    }
    soft = next(group for group in result.groups if group.weights)
    sodasr_plugin.upscale(STARTER, library / "DCIM/101/coffee.png", "source.png")
    assert Path("source.png").read_bytes() == (library / "big/DCIM/101/coffee.png").read_bytes()
    sodasr_plugin.upscale(soft.weights, library / "DCIM/100/coffee.JPG", "adapted.jpg")
    without_stage, output = (
        np.array(Image.open(path), float) for path in ("adapted.jpg", library / "big/DCIM/100/coffee.JPG")
    )
    assert 0 < np.abs(output - without_stage).mean() < 2
    page = result.report.read_text(encoding="utf-8")
    assert "broken.jpg" in ParsedPage(result.report).text and str(tmp_path) not in page and "Secret" not in page

    monkeypatch.setattr("sodasr_plugin.commands.network_cache.run_training", None)
    assert enhance(library, library / "big").written == 0
    Image.open(LQ_DIRECTORY / "rocket.png").rotate(180).save(
        library / "new.jpg", quality=98, exif=make_exif("Soft", 200)
    )
    again = enhance(library, library / "big")
    assert (again.written, len(again.outputs), again.groups[0].weights) == (1, 10, soft.weights)
    with lock_directory(library / "big", ".sodasr/lock"), pytest.raises(SodaError, match="another run"):
        enhance(library, library / "big", overwrite=True)


def test_rerun_after_sigkill_gives_identical_files(library, tmp_path):
    command = [*SODASR, "enhance", library, "-o", "killed", "--model", "starter", "--iters", "12", "--device", "cpu"]
    for phase in ("Adapting", "Upscaling"):
        with subprocess.Popen(command, env=make_environment(), stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if phase in line)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert enhance(library, "killed").report.exists()
    enhance(library, "uninterrupted")
    assert (
        read_outputs(tmp_path / "killed") == read_outputs(tmp_path / "uninterrupted")
        and len(read_outputs(tmp_path / "killed")) == 8
    )


def test_single_image_to_single_file(tmp_path):
    result = enhance(LQ_DIRECTORY / "astronaut.png", "big.webp", iters=2, scale=3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["big.report.html", "big.webp"]
    assert Image.open("big.webp").size == (384, 384) and "big.webp" in result.summary()


def test_input_directory_is_rejected_as_output(library):
    with pytest.raises(SodaError, match="is one of the inputs"):
        enhance(library, library, overwrite=True)


def test_exif_groups_by_camera_and_iso(tmp_path):
    for index, (model, iso) in enumerate([("A", 100), ("A", 640), ("A", 6400), ("B", 100)]):
        Image.open(sorted(LQ_DIRECTORY.iterdir())[index]).save(tmp_path / f"{index}.png", exif=make_exif(model, iso))
    names = ["A, ISO 100 to 640", "A, ISO 6400", "B, ISO 100"]
    assert [group.name for group in group_images(index_images(tmp_path).files)] == names
    summary = sodasr_plugin.adapt(STARTER, tmp_path, "out", iters=3).summary()
    assert "3 groups" in summary and all(name in summary for name in names)


def test_images_without_exif_are_clustered_by_degradation(tmp_path):
    degradations = {
        "plain": Degradation(),
        "soft": Degradation.create_gaussian(blur=0.8),
        "noisy": Degradation.create_gaussian(noise=12 / 255),
    }
    for name, degradation in degradations.items():
        write_degraded_images(tmp_path / name, degradation, 2, load_gt_images())
        assert len(group_images(index_images(tmp_path / name).files)) == 1
    groups = group_images(index_images(tmp_path).files)
    assert sorted(sorted({file.path.parent.name for file in group.files}) for group in groups) == [
        ["noisy"],
        ["plain"],
        ["soft"],
    ]


def test_distillation_trains_compact_student(tmp_path, vgg16):
    student = save_checkpoint(get_trained_network(make_arch_config("SRVGGNetCompact")), tmp_path / "student.pth")
    changes = {"train.teacher.bank": 8, "datasets.train.batch_size_per_gpu": 2}
    result = sodasr_plugin.adapt(STARTER, LQ_DIRECTORY, "out", fast=True, student=student, iters=40, overrides=changes)
    assert torch.load(result.weights)["params"].keys() == torch.load(student)["params"].keys()
    assert "distilled from RCAN" in result.summary()
    assert result.outcome.after.lr_consistency_error < result.outcome.before.lr_consistency_error


@pytest.fixture
def releases(tmp_path, monkeypatch):
    """Serve the starter as the default network from a loopback server. Yields the requested paths."""
    (tmp_path / "www").mkdir()
    shutil.copy(STARTER, tmp_path / "www/net.pth")
    requested_paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requested_paths.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "www")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, digest = f"http://127.0.0.1:{server.server_port}/net.pth", hashlib.sha256(STARTER.read_bytes()).hexdigest()
        monkeypatch.setitem(pretrained.RELEASES, pretrained.DEFAULT, pretrained.Release(url, digest))
        monkeypatch.setenv("SODASR_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield requested_paths
        server.shutdown()


def test_the_default_network_is_downloaded_once(releases, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    sodasr_plugin.enhance(LQ_DIRECTORY / "rocket.png", "a.png", iters=1, fast=False, progress=True)
    assert "100%" in capsys.readouterr().err.partition("Found")[0]
    sodasr_plugin.upscale("realesrgan_x4plus", LQ_DIRECTORY / "rocket.png", "b.png")
    assert releases == ["/net.pth"]


def test_corrupt_or_missing_download_suggests_alternatives(releases, tmp_path):
    (tmp_path / "www/net.pth").write_bytes(b"something else")
    with pytest.raises(SodaError, match="not the file that its makers released"):
        pretrained.locate_checkpoint(pretrained.DEFAULT)
    assert not list((tmp_path / "cache").iterdir())
    (tmp_path / "www/net.pth").unlink()
    with pytest.raises(SodaError, match=r"cannot download.*HTTP status 404.*net\.pth another way.*starter"):
        pretrained.locate_checkpoint(pretrained.DEFAULT)


def test_the_bundled_starter_is_the_examples():
    assert pretrained.locate_checkpoint("starter").read_bytes() == (ROOT / "examples/starter_rcan_x4.pth").read_bytes()


@pytest.fixture
def default_networks(tmp_path, monkeypatch):
    """Resolve the default model to the starter and the default student to a tiny network."""
    student_path = save_checkpoint(get_trained_network(make_arch_config("SRVGGNetCompact")), tmp_path / "student.pth")
    monkeypatch.setattr(
        pretrained, "_download_release", lambda name, _: STARTER if name == pretrained.DEFAULT else student_path
    )


def get_cached_architectures(output_directory):
    paths = output_directory.glob(".sodasr/networks/*/*/options.yml")
    return sorted(read_options(path)["network_g"]["type"] for path in paths)


def test_only_groups_that_repay_distillation_use_it_on_a_cpu(tmp_path, default_networks, capsys, vgg16):
    (library := tmp_path / "library").mkdir()
    image = Image.open(LQ_DIRECTORY / "astronaut.png")
    image.save(library / "small.png", exif=make_exif("Small"))
    sodasr_plugin.enhance(library, "large_network", iters=2, device="cpu", fast=False)
    Image.fromarray(np.tile(image, (5, 5, 1))).save(library / "large.png", exif=make_exif("Large"))
    sodasr_plugin.enhance(library, "automatic", iters=2, device="cpu", progress=True)
    assert capsys.readouterr().err.startswith("Using --fast for 1 group")
    assert get_cached_architectures(tmp_path / "automatic") == ["RCAN", "SRVGGNetCompact"]

    assert sodasr_plugin.enhance(library, "large_network", iters=2, device="cpu").written == 1
    assert get_cached_architectures(tmp_path / "large_network") == ["RCAN"] * 2


def test_progress_in_a_log_is_a_few_plain_lines(capsys):
    enhance(LQ_DIRECTORY, "out", progress=True)
    log = capsys.readouterr().err
    assert "\r" not in log and "Adapting: 100%, 12/12 iterations" in log and len(log.splitlines()) < 12
