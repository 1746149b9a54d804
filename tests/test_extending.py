"""The examples of docs/extending.md, from the command line and from `basicsr/train.py`."""

import sys
from pathlib import Path

import basicsr
import pytest
from support import LQ_DIRECTORY, ROOT, SODASR, make_options, run_command, write_options

EXAMPLES = {
    "custom_loss.py": ("train.extra_losses.color={type: ColorShiftLoss, loss_weight: 2}", "l_color: extra_losses"),
    "custom_degradation.py": ("train.camera.known={type: BinningDegradation}", "Degradation: BinningDegradation"),
}


@pytest.mark.parametrize("file_name", EXAMPLES)
def test_example_runs_from_both_entry_points(tmp_path, file_name):
    path, (override, expected_log_text) = ROOT / "examples" / file_name, EXAMPLES[file_name]
    assert len(path.read_text().splitlines()) < 30 and override in (ROOT / "docs/extending.md").read_text()
    command = [*SODASR, "adapt", "starter", LQ_DIRECTORY, "-o", "out", "--iters", 3, "--arch", path, "--set", override]
    run_command(command, tmp_path)
    assert expected_log_text in next(tmp_path.glob("out/run/*.log")).read_text()
    options_path = write_options(make_options(tmp_path, arch=str(path)), tmp_path / "run.yml")
    train_script = Path(basicsr.__file__).with_name("train.py")
    process = run_command([sys.executable, train_script, "-opt", options_path, "--force_yml", override], tmp_path)
    assert expected_log_text in process.stderr and (tmp_path / "run/models/net_g_latest.pth").exists()
