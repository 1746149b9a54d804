"""Files that release 0.2.0 stored: an interrupted `enhance` directory, with its state and options file."""

import shutil

import pytest
import torch
from support import ROOT

import sodasr_plugin
from sodasr_plugin.analysis.target_domain import TargetDomainAnalysis
from sodasr_plugin.launch import script
from sodasr_plugin.media.manifest import OutputManifest
from sodasr_plugin.training.options_io import read_run_options
from sodasr_plugin.training.state import read_state


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(ROOT / "tests/stored/format_2", tmp_path, dirs_exist_ok=True)
    shutil.copy(ROOT / "tests/stored/format_1/source.pth", tmp_path)
    for path in (*tmp_path.rglob("*.yml"), *tmp_path.rglob("group.json")):
        path.write_text(path.read_text().replace("STORED_ROOT", str(tmp_path)))
    return tmp_path


def test_interrupted_enhance_directory_continues(stored, capsys):
    finished_output = (stored / "out/rocket.jpg").read_bytes()
    result = sodasr_plugin.enhance(
        "photos", "out", model="source.pth", iters=12, precision="fp32", device="cpu", scale=1.5, progress=True
    )
    assert (result.written, len(result.outputs)) == (1, 3) and (
        stored / "out/rocket.jpg"
    ).read_bytes() == finished_output
    assert "Adapting: 50%, 6/12" in capsys.readouterr().err


def test_format_2_state_and_options_resume(stored):
    (state_path,) = stored.rglob("6.state")
    options_path = state_path.parents[2] / "options.yml"
    assert read_run_options(options_path)["train"]["pixel_opt"]["loss_weight"] == "auto"
    before = read_state(state_path)
    script.run_script(["-opt", str(options_path), "--force_yml", f"path.resume_state={state_path}"], is_train=True)
    after = read_state(stored / "experiments/adapted/training_states/12.state")
    assert TargetDomainAnalysis.from_dict(after["analysis"]) == TargetDomainAnalysis.from_dict(before["analysis"])
    assert (
        after["history"][:6] == torch.load(state_path)["history"] and after["optimizers"][0]["state"][0]["step"] == 11
    )


def test_version_1_manifest_is_migrated_and_its_outputs_stay_current(stored):
    settings = {"model": "source.pth", "iters": 12, "precision": "fp32", "device": "cpu", "scale": 1.5}
    sodasr_plugin.enhance("photos", "out", **settings)
    entries = OutputManifest(stored / "out").entries
    assert {history[-1].format_version for history in entries.values()} == {2}
    assert sodasr_plugin.enhance("photos", "out", **settings).written == 0
