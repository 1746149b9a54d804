"""Repeated runs on a changing library: outputs are current, and no user's bytes are lost."""

import os
import sys
import tempfile
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from support import (
    LQ_DIRECTORY,
    SODASR,
    STARTER,
    load_gt_images,
    run_command,
    save_nearest_neighbor_network,
    write_degraded_images,
)

import sodasr_plugin
from sodasr_plugin.commands import upscale_files
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.errors import SodaError
from sodasr_plugin.media.manifest import OutputManifest
from sodasr_plugin.networks.loader import load_network


@pytest.fixture(scope="module")
def upscale(tmp_path_factory):
    network = load_network(save_nearest_neighbor_network(tmp_path_factory.mktemp("network") / "nearest.pth"))

    def run_upscale(*args, **keywords):
        with patch("sodasr_plugin.commands.upscale.open_network", return_value=network):
            return sodasr_plugin.upscale("", *args, **{"precision": "fp32"} | keywords)

    return run_upscale


def write_noise(path, seed, size=32):
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (size, size, 3), np.uint8)).save(path)


def draw_bar(path, row):
    pixels = np.array(Image.open(path))
    pixels[row, :8] += 100
    Image.fromarray(pixels).save(path)


def is_output_of(output, source, scale):
    pixels, expected = np.array(Image.open(output)), np.array(Image.open(source))
    return pixels.shape[0] == scale * len(expected) and np.array_equal(pixels[1::scale, 1::scale], expected)


ACTIONS = (
    "replace_input",
    "retouch_input",
    "delete_input",
    "edit_output",
    "delete_output",
    "change_setting",
    "interrupt",
    "overwrite",
)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 2)), min_size=4, max_size=10))
def test_no_sequence_of_changes_loses_an_edit_or_leaves_a_stale_output(upscale, actions):
    with tempfile.TemporaryDirectory() as directory:
        inputs, out, edits, scale = Path(directory, "in"), Path(directory, "out"), {}, 2
        for index in (0, 1, 9):
            write_noise(inputs / f"{index}.png", index)
        upscale(inputs, out)
        for step, (action, index) in enumerate(actions):
            source, output = inputs / f"{index}.png", out / f"{index}.png"
            if action in ("replace_input", "interrupt"):
                write_noise(source, 100 + step)
            elif action == "retouch_input" and source.exists():
                draw_bar(source, step)
            elif action == "delete_input":
                source.unlink(missing_ok=True)
            elif action == "edit_output" and output.exists():
                edits.pop(output.read_bytes(), None)
                draw_bar(output, 2 * step)
                edits[output.read_bytes()] = True
            elif action == "delete_output" and output.exists():
                edits.pop(output.read_bytes(), None)
                output.unlink()
            scale = 6 - scale if action == "change_setting" else scale
            replace_file = nullcontext()
            if action == "interrupt":
                replace_file = patch.object(Path, "replace", side_effect=KeyboardInterrupt)
            try:
                with replace_file:
                    result = upscale(inputs, out, scale=scale, overwrite=action == "overwrite")
            except KeyboardInterrupt:
                result = None
            except SodaError as error:
                assert "other settings" in str(error)
                result = None
            assert edits.keys() <= {path.read_bytes() for path in out.glob("*.png")}
            for path in inputs.iterdir() if result else ():
                if path not in result.outputs:
                    assert any(str(path) in line for line in result.skipped)
                elif not is_output_of(result.outputs[path], path, scale):
                    assert any(str(result.outputs[path]) in line and "edited" in line for line in result.notes)


def test_edit_that_keeps_size_and_mtime_is_detected(tmp_path, upscale):
    write_noise("in/a.bmp", 0, size=256)
    upscale("in", "out")
    status = os.stat("in/a.bmp")
    draw_bar("in/a.bmp", 64)
    os.utime("in/a.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert upscale("in", "out").written == 1 and is_output_of("out/a.png", "in/a.bmp", 2)


def test_edited_output_is_kept_and_backed_up_by_overwrite(tmp_path, upscale):
    write_noise("in/a.png", 0)
    upscale("in", "out")
    draw_bar("out/a.png", 3)
    edited = Path("out/a.png").read_bytes()
    write_noise("in/b.png", 1)
    result = upscale("in", "out")
    assert result.written == 1 and "a.png: edited" in result.notes[0] and Path("out/a.png").read_bytes() == edited
    upscale("in", "out", overwrite=True)
    assert Path("out/a.backup.png").read_bytes() == edited and is_output_of("out/a.png", "in/a.png", 2)
    assert not Path("out/b.backup.png").exists()


def test_equal_names_from_separate_cards_get_separate_outputs(upscale):
    for index, name in enumerate(["first/a.png", "second/a.png", "third/a.bmp"]):
        write_noise(name, index, size=512)
        upscale(Path(name).parent, "out", overwrite=True)
    for output, source in (("a.png", "first/a.png"), ("a_2.png", "second/a.png"), ("a.bmp.png", "third/a.bmp")):
        assert is_output_of(f"out/{output}", source, 2) and upscale(Path(source).parent, "out").written == 0


@pytest.mark.parametrize("change", [{"precision": "bf16"}, {"tile": 64}, {"width": 40}, {"quality": 50}])
def test_changed_setting_is_detected(upscale, change):
    write_noise("in/a.png", 0)
    upscale("in", "out")
    with pytest.raises(SodaError, match="other settings"):
        upscale("in", "out", **change)


def test_cli_names_every_file_and_exits_with_3_after_a_skip(tmp_path):
    write_noise("in/valid.jpg", 0, size=64)
    Path("in/truncated.jpg").write_bytes(Path("in/valid.jpg").read_bytes()[:1500])
    Path("in/texture.tga").write_bytes(bytes(64))
    Path("in/notes.txt").write_text("text")
    done = run_command([*SODASR, "upscale", "starter", "in", "-o", "out"], tmp_path, check=False)
    assert done.returncode == 3 and Path("out/valid.png").exists()
    assert all(name in done.stdout for name in ("truncated.jpg", "texture.tga", "notes.txt"))


def test_out_of_memory_skips_only_that_file(upscale, monkeypatch):
    write_noise("in/a.png", 0, size=48)
    write_noise("in/b.png", 1)

    def fail_on_large_image(image):
        if len(image.pixels) == 48:
            raise MemoryError("Unable to allocate 2.6 GiB")
        return image

    monkeypatch.setattr(upscale_files, "fill_transparent_pixels", fail_on_large_image)
    result = upscale("in", "out")
    assert result.written == 1 and result.skipped[0].endswith("a.png: out of memory (Unable to allocate 2.6 GiB)")


def test_size_limit_applies_to_the_written_output(tmp_path):
    Image.new("L", (9000, 7200)).save("large.png")
    assert sodasr_plugin.upscale(STARTER, "large.png", "out", scale=2, dry_run=True).planned
    with pytest.raises(SodaError, match="limit of 1000 megapixels"):
        sodasr_plugin.upscale(STARTER, "large.png", "out", dry_run=True)


def test_dry_run_writes_nothing_and_preview_is_reused(tmp_path, monkeypatch):
    command = [
        *SODASR,
        "enhance",
        LQ_DIRECTORY,
        "-o",
        "out",
        "--model",
        "starter",
        "--iters",
        "4",
        "--width",
        "200",
        "--keep-noise",
        "0.5",
    ]
    text = run_command([*command, "--dry-run"], tmp_path).stdout
    assert all(part in text for part in ("1 group", "starter_rcan_x4.pth", "coffee.png", "MB of disk", "minute"))
    assert not list(tmp_path.iterdir())
    assert "leaked" not in run_command([*command, "--preview"], tmp_path).stderr
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [".sodasr", "report.html"]
    monkeypatch.setattr("sodasr_plugin.commands.network_cache.run_training", None)
    result = sodasr_plugin.enhance(LQ_DIRECTORY, "out", model="starter", iters=4, width=200)
    assert result.written == 4 and result.groups[0].weights and Image.open("out/coffee.png").width == 200


def test_network_for_blurred_photos_is_not_applied_to_sharp_ones(tmp_path):
    images = load_gt_images()
    write_degraded_images(tmp_path / "in", Degradation.create_gaussian(blur=0.9), 2, images)
    (blurred_group,) = sodasr_plugin.enhance("in", "out", model="starter", iters=20, scale=1).groups
    write_degraded_images(tmp_path / "in/sharp", Degradation(), 4, images)
    result = sodasr_plugin.enhance("in", "out", model="starter", iters=20, scale=1)
    assert blurred_group.weights and [len(group.photos) for group in result.groups] == [4, 4]
    for source, expected in sodasr_plugin.upscale(STARTER, "in/sharp", "expected", scale=1).outputs.items():
        assert result.outputs[source].read_bytes() == expected.read_bytes()


def test_one_sharp_photo_among_blurred_ones_gets_the_source_network(tmp_path):
    images = load_gt_images()
    for flipped in (images, {f"flipped_{name}": image.flip(3) for name, image in images.items()}):
        write_degraded_images(tmp_path / "in", Degradation.create_gaussian(blur=0.9), 2, flipped)
    write_degraded_images(tmp_path / "in", Degradation(), 4, {"sharp.png": images["astronaut.png"]})
    result = sodasr_plugin.enhance("in", "out", model="starter", iters=20, scale=1)
    assert result.groups[0].weights
    assert [note.partition(": upscaled with the source")[0] for note in result.notes] == [
        str(tmp_path / "in/sharp.png")
    ]


def test_two_ranks_write_the_same_files_as_one_process(tmp_path):
    (tmp_path / "in").mkdir()
    for path, camera in product(LQ_DIRECTORY.iterdir(), "AB"):
        (exif := Image.Exif())[ExifTags.Base.Model] = camera
        Image.open(path).save(f"in/{camera}_{path.name}", exif=exif)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        "2",
        "-m",
        "sodasr_plugin",
    ]
    done = run_command([*torchrun, "enhance", "in", "-o", "parallel", "--model", "starter", "--iters", "3"], tmp_path)
    expected = sodasr_plugin.enhance("in", "serial", model="starter", iters=3)
    assert len(expected.groups) == 2 and done.stdout.count("Wrote 8 photos") == 1
    assert len(OutputManifest(tmp_path / "parallel").entries) == 8 and Path("parallel/report.html").exists()
    for path in expected.outputs.values():
        assert path.read_bytes() == (tmp_path / "parallel" / path.relative_to(expected.out)).read_bytes()
