"""Differences between file systems, launchers and callers."""

import errno
import os
import random
import socket
import sys

import filelock
import lmdb
import numpy as np
import pytest
import safetensors.torch
import torch
from basicsr.utils import FileClient
from support import LQ_DIRECTORY, STARTER, make_options, run_command, run_training, write_options

import sodasr_plugin
from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import lock_directory
from sodasr_plugin.media.index import index_images
from sodasr_plugin.networks.checkpoint import load_file


def test_directory_lock_works_without_flock(tmp_path, monkeypatch):
    def raise_no_locks(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock, "FileLock", raise_no_locks)
    with lock_directory(tmp_path), pytest.raises(SodaError, match="another run"), lock_directory(tmp_path):
        pass


def test_lmdb_is_shared_with_basicsr_file_client(tmp_path):
    content = (LQ_DIRECTORY / "coffee.png").read_bytes()
    with lmdb.open(str(tmp_path / "a.lmdb")) as database, database.begin(write=True) as transaction:
        transaction.put(b"coffee", content)
    index = index_images(tmp_path / "a.lmdb")
    assert FileClient("lmdb", db_paths=[tmp_path / "a.lmdb"], client_keys=["lq"]).get("coffee", "lq") == content
    assert index.files[0].decode_image().pixels.ndim == 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs arbitrary bytes in file names")
def test_safetensors_path_need_not_be_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"r\xe9seau.safetensors")
    path.write_bytes(safetensors.torch.save({"weight": torch.ones(2)}))
    assert load_file(path)["weight"].tolist() == [1, 1]


def test_adapt_restores_the_callers_global_state(monkeypatch):
    def draw_random_numbers():
        return random.random(), np.random.random(), float(torch.rand(()))

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    draws = []
    for should_adapt in (False, True):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        if should_adapt:
            sodasr_plugin.adapt(STARTER, LQ_DIRECTORY, "out", iters=2)
        draws.append(draw_random_numbers())
    assert draws[0] == draws[1] and not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(("key", "value"), [("persistent_workers", True), ("prefetch_mode", "cuda")])
def test_unusable_loader_option_is_named(tmp_path, key, value):
    with pytest.raises(SodaError, match=f"datasets.train.{key}"):
        run_training(make_options(tmp_path, **{f"datasets.train.{key}": value}), tmp_path)


def test_slurm_launcher_works_without_a_gpu(tmp_path, unused_port):
    (scontrol := tmp_path / "scontrol").write_text("#!/bin/sh\necho 127.0.0.1\n")
    scontrol.chmod(0o755)
    path = write_options(make_options(tmp_path, dist_params={"port": unused_port}), tmp_path / "run.yml")
    slurm = {"SLURM_PROCID": "0", "SLURM_NTASKS": "1", "SLURM_NODELIST": "node"}
    command = [sys.executable, "-m", "sodasr_plugin", "train", "-opt", path, "--launcher", "slurm"]
    run_command(command, tmp_path, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}", **slurm)
    assert (tmp_path / "run/training_states/4.state").exists()


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
