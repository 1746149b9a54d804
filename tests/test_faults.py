"""Runs that are killed, stopped, starved of disk or poisoned."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import (  # fmt: skip
    LQ_DIRECTORY,
    PAPER_PARTS,
    SODASR,
    assert_same,
    build_soda_model,
    get_batch,
    load_state_networks,
    make_arch_config,
    make_environment,
    make_options,
    run_command,
    run_steps,
    run_training,
    write_options,
)

from sodasr_plugin.errors import RunInterrupted, SodaError
from sodasr_plugin.options_file import set_option
from sodasr_plugin.report.text import describe_adaptation
from sodasr_plugin.training.monitor import SIGNALS
from sodasr_plugin.training.state import FORMAT_VERSION, find_latest_state, read_state

STEPS = 40
LONG = PAPER_PARTS | {"train.total_iter": STEPS, "train.warmup_iter": 25, "logger.save_checkpoint_freq": 10}
LONG |= {"train.camera.known": None}

DIE_WHILE_SAVING = """
import os, signal, sys
from sodasr_plugin.cli.main import main
fsync = os.fsync
def die(descriptor):
    if any(name.startswith(".20.state") for name in os.listdir("run/training_states")):
        os.ftruncate(descriptor, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(descriptor)
os.fsync = die
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def uninterrupted_state(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unbroken")
    run_training(make_options(directory, **LONG), directory)
    return read_state(directory / f"run/training_states/{STEPS}.state")


def get_learned_state(state):
    return [state["networks"], [entry["state"] for entry in state["optimizers"]]]


def assert_resumes_exactly(directory, uninterrupted_state):
    assert read_state(find_latest_state(directory / "run/training_states"))["iter"] < STEPS
    run_training(make_options(directory, **LONG), directory, "--auto_resume")
    state = read_state(directory / f"run/training_states/{STEPS}.state")
    assert state["networks"].keys() == {"student", "teacher", "wat", "discriminator"}
    assert_same(get_learned_state(state), get_learned_state(uninterrupted_state))
    assert (state["analysis"], state["history"]) == (
        uninterrupted_state["analysis"],
        uninterrupted_state["history"],
    )


@pytest.mark.parametrize(("index", "workers"), [(signal.SIGKILL, 0), (signal.SIGTERM, 0), (signal.SIGINT, 1)])
def test_signaled_run_resumes_to_identical_weights(tmp_path, uninterrupted_state, index, workers):
    path = write_options(
        make_options(tmp_path, **LONG, **{"datasets.train.num_worker_per_gpu": workers}), tmp_path / "run.yml"
    )
    with subprocess.Popen(
        [*SODASR, "train", "-opt", path],
        env=make_environment(),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        next(line for line in process.stderr if "iter:      12," in line)
        os.killpg(process.pid, index)
        rest = process.stderr.read()
    if index != signal.SIGKILL:
        assert process.returncode == 128 + index
        assert "Traceback" not in rest
        assert read_state(find_latest_state(tmp_path / "run/training_states"))["iter"] >= 12
    assert_resumes_exactly(tmp_path, uninterrupted_state)


def test_sigkill_during_save_resumes_exactly(tmp_path, uninterrupted_state):
    path = write_options(make_options(tmp_path, **LONG), tmp_path / "run.yml")
    done = run_command([sys.executable, "-c", DIE_WHILE_SAVING, "train", "-opt", path], tmp_path, check=False)
    assert done.returncode == -signal.SIGKILL
    assert find_latest_state(tmp_path / "run/training_states").name == "10.state"
    assert_resumes_exactly(tmp_path, uninterrupted_state)


@pytest.mark.parametrize("batch", [1, 8])
def test_exactly_total_iter_steps_from_one_photo(tmp_path, batch):
    changes = {
        "datasets.train.dataroot_lq": str(LQ_DIRECTORY / "rocket.png"),
        "datasets.train.batch_size_per_gpu": batch,
    }
    run_training(make_options(tmp_path, **changes, **{"train.total_iter": 7}), tmp_path)
    assert read_state(tmp_path / "run/training_states/7.state")["optimizers"][0]["state"][0]["step"] == 7


def test_a_finished_run_can_be_extended(tmp_path):
    constant = {"train.scheduler": {"type": "MultiStepLR", "milestones": [3], "gamma": 0.5}}
    (other := tmp_path / "other").mkdir()
    run_training(make_options(other, **constant, **{"train.total_iter": 7}), other)
    run_training(make_options(tmp_path, **constant), tmp_path)
    resume = {"path.resume_state": "run/training_states/4.state", "train.total_iter": 7}
    run_training(make_options(tmp_path, **constant, **resume), tmp_path)
    assert_same(load_state_networks(tmp_path, 7), load_state_networks(other, 7))


def test_incompatible_state_is_rejected(tmp_path):
    run_training(make_options(tmp_path), tmp_path)
    with pytest.raises(SodaError, match="had other parts enabled"):
        run_training(make_options(tmp_path, **PAPER_PARTS), tmp_path, "--auto_resume")
    opt = make_options(tmp_path)
    weights = torch.load("source.pth")
    weights["params"]["conv_last.bias"] += 1
    torch.save(weights, "source.pth")
    with pytest.raises(SodaError, match="another source"):
        run_training(opt, tmp_path, "--auto_resume")
    torch.save({"format_version": FORMAT_VERSION + 1}, "run/training_states/5.state")
    with pytest.raises(SodaError, match="from a newer sodasr"):
        run_training(opt, tmp_path, "--auto_resume")


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    fsync = os.fsync

    def fill_up(descriptor):
        if (tmp_path / "run/training_states/2.state").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(SodaError, match=r"cannot write .*net_g_4\.pth: No space left"):
        run_training(make_options(tmp_path, **{"logger.save_checkpoint_freq": 2}), tmp_path)
    assert os.listdir("run/models") == ["net_g_2.pth"]
    assert load_state_networks(tmp_path, 2)["student"]


def test_write_failure_prints_one_line(tmp_path):
    run_training(make_options(tmp_path), tmp_path)
    before = (tmp_path / "run/models/net_g_latest.pth").read_bytes()
    command = [*SODASR, "train", "-opt", "run.yml", "--auto_resume", "--force_yml", "train.total_iter=6"]
    done = run_command(["sh", "-c", 'ulimit -f 64; exec "$@"', "sh", *command], tmp_path, check=False)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: cannot write")
    assert (tmp_path / "run/models/net_g_latest.pth").read_bytes() == before
    assert find_latest_state(tmp_path / "run/training_states").name == "4.state"


def test_unwritable_directory_is_reported(tmp_path):
    with pytest.raises(SodaError, match=r"cannot write to .*source\.pth"):
        run_training(make_options(tmp_path, **{"path.experiments_root": "source.pth/runs"}), tmp_path)


def test_non_finite_loss_skips_step_then_stops_run(tmp_path):
    model = build_soda_model(make_options(tmp_path, **PAPER_PARTS, **{"train.max_bad_steps": 3}))
    run_steps(model, [1])
    model.save(0, 1)
    poisoned = get_batch(model, 2)
    poisoned["hr_patch"][-1, 0, 0, 0] = torch.inf
    model.feed_data(poisoned)
    for step in (2, 3):
        model.optimize_parameters(step)
    with pytest.raises(SodaError, match="not finite for 3 steps in a row"):
        model.optimize_parameters(4)
    model.save(0, 4)
    before, after = (read_state(tmp_path / f"run/training_states/{step}.state") for step in (1, 4))
    assert_same(get_learned_state(after), get_learned_state(before))


def test_run_without_domain_gap_stops_on_signal(tmp_path, monkeypatch):
    model = build_soda_model(make_options(tmp_path))
    model.analysis = replace(model.analysis, interpolation_weight=0)
    run_steps(model, [1])
    monkeypatch.setattr(SIGNALS, "received", signal.SIGTERM)
    with pytest.raises(RunInterrupted):
        run_steps(model, [2])
    assert find_latest_state(tmp_path / "run/training_states").name == "2.state"


@pytest.mark.parametrize("key", ["path.pretrain_network_g", "datasets.train.dataroot_lq"])
def test_inputs_under_archived_directory_are_rejected(tmp_path, key):
    opt = make_options(tmp_path)
    (tmp_path / "run").mkdir()
    kept = shutil.copy("source.pth" if key.startswith("path") else LQ_DIRECTORY / "coffee.png", tmp_path / "run")
    set_option(opt, key, kept)
    with pytest.raises(SodaError, match=f"{key}: .*archives"):
        run_training(opt, tmp_path)
    assert os.path.exists(kept)


def test_inconsistent_result_backs_off_interpolation_weight(tmp_path):
    def finish_run(shift):
        model = build_soda_model(make_options(tmp_path, make_arch_config("MSRResNet"), **{"train.ema_decay": 0}))
        model.net_g.conv_last.bias.data += shift / 255
        model.save(-1, -1)
        return model.consistency, torch.load("run/models/net_g_latest.pth")["params"]["conv_last.bias"]

    outcome, bias = finish_run(0)
    level = outcome.before.lr_consistency_error
    assert outcome.accepted_fraction == 1
    outcome, drawn_back = finish_run(level + 1)
    assert outcome.accepted_fraction in (0.25, 0.5) and outcome.after.lr_consistency_error < 1.5 * level + 0.5
    torch.testing.assert_close(drawn_back, bias + outcome.accepted_fraction * (level + 1) / 255)
    assert "of the change passed" in " ".join(describe_adaptation(outcome, None))
    with pytest.raises(SodaError, match="diverged"):
        finish_run(100)
    assert_same(torch.load("run/models/net_g_latest.pth")["params"]["conv_last.bias"], drawn_back)


def test_adam_state_of_other_parameters_is_rejected(tmp_path):
    run_training(make_options(tmp_path, **{"train.learning_share": 0.5}), tmp_path)
    with pytest.raises(SodaError, match=r"train\.learning_share"):
        run_training(make_options(tmp_path, **{"train.total_iter": 6}), tmp_path, "--auto_resume")
