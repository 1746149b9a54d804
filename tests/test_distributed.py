"""Two gloo ranks on loopback, started by torchrun."""

import shutil
import socket
import subprocess
import sys

import torch
from support import (
    LQ_DIRECTORY,
    PAPER_PARTS,
    STARTER,
    assert_same,
    load_state_networks,
    make_environment,
    make_options,
    run_command,
    write_options,
)

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]

# Runs `sodasr train`, poisons rank 1's third step, and records what each rank saw.
WATCHED = """
import copy, os, sys, torch
from sodasr_plugin.cli.main import main
from sodasr_plugin.soda.model import SODAModel
rank, step, seen = int(os.environ["RANK"]), SODAModel.optimize_parameters, {}
def record_step(model, number):
    photos = model.lq.clone()
    if (rank, number) == (1, 3):
        model.lq[0] = torch.nan
    step(model, number)
    weights = {name: copy.deepcopy(part.state_dict()) for name, part in model.trained_networks.items()}
    used = next(model.net_wat.parameters()).grad is not None
    seen[number] = {"photos": photos, "weights": weights, "wat": used, "target": model.analysis.to_dict()}
SODAModel.optimize_parameters = record_step
code = main(sys.argv[1:])
torch.save(seen, f"rank{rank}.pt")
sys.exit(code)
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_two_ranks_agree_and_resume_across_nodes(tmp_path):
    changes = {"train.total_iter": 12, "logger.save_checkpoint_freq": 6, "train.camera.known": None}
    path = write_options(
        make_options(tmp_path, **PAPER_PARTS, **changes, **{"path.experiments_root": "."}), tmp_path / "run.yml"
    )
    (watcher := tmp_path / "watched.py").write_text(WATCHED)
    run_command(
        [*TORCHRUN, "--master-port", find_free_port(), "--nproc-per-node", 2, watcher, "train", "-opt", path], tmp_path
    )
    first, second = torch.load("rank0.pt"), torch.load("rank1.pt")
    for step in range(1, 13):
        assert not torch.equal(first[step]["photos"], second[step]["photos"])
        assert_same(first[step]["weights"], second[step]["weights"])
    assert first[12]["target"] == second[12]["target"]
    assert {record["wat"] for record in first.values()} == {True, False}
    assert_same(first[3]["weights"], first[2]["weights"])
    uninterrupted = load_state_networks(tmp_path, 12)

    # Two launchers as two nodes, of which only the first has the saved state on its disk.
    (tmp_path / "run/training_states/12.state").unlink()
    (elsewhere := tmp_path / "node1").mkdir()
    command = [*TORCHRUN, "--master-port", find_free_port(), "--nnodes", "2", "--node-rank"]
    resume = [watcher, "train", "-opt", path, "--auto_resume", "--launcher", "pytorch", "--local-rank", "0"]
    with subprocess.Popen([*command, "1", *resume], cwd=elsewhere, env=make_environment()) as other:
        try:
            run_command([*command, "0", *resume], tmp_path)
            assert other.wait(60) == 0
        finally:
            other.terminate()
    assert min(torch.load(elsewhere / "rank1.pt")) == 7
    assert_same(load_state_networks(tmp_path, 12), uninterrupted)


def test_adapt_under_torchrun_writes_one_result(tmp_path):
    shutil.copy(STARTER, "net.pth")
    launcher = [*TORCHRUN, "--master-port", find_free_port(), "--nproc-per-node", 2, "-m", "sodasr_plugin"]
    done = run_command(
        [*launcher, "adapt", "net.pth", LQ_DIRECTORY, "-o", "out", "--iters", 3, "--device", "cpu"], tmp_path
    )
    assert done.stdout.count("report.html") == 1
    assert (tmp_path / "out/adapted.pth").exists()
