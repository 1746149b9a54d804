import copy
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    GT_DIRECTORY,
    LQ_DIRECTORY,
    PAPER_PARTS,
    STARTER,
    get_trained_network,
    load_state_networks,
    make_arch_config,
    make_options,
    run_command,
    run_training,
    write_options,
)

import sodasr_plugin
from sodasr_plugin.training.cuda_graphs import GraphedNetwork

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")


def assert_trained(directory, step):
    source, networks = torch.load(directory / "source.pth")["params"], load_state_networks(directory, step)
    assert all(value.isfinite().all() and value.device.type == "cpu" for value in networks["teacher"].values())
    assert not torch.equal(networks["teacher"]["conv_first.weight"], source["conv_first.weight"])


@pytest.mark.parametrize("name", ["RCAN", "SwinIR pixelshuffle"])
def test_mixed_precision_then_resuming_on_the_cpu(tmp_path, name):
    run_training(make_options(tmp_path, make_arch_config(name), num_gpu=1, precision="bf16", **PAPER_PARTS), tmp_path)
    assert_trained(tmp_path, 4)
    run_training(
        make_options(tmp_path, make_arch_config(name), **PAPER_PARTS, **{"train.total_iter": 6}),
        tmp_path,
        "--auto_resume",
    )
    assert_trained(tmp_path, 6)


def test_nccl(tmp_path):
    path = write_options(make_options(tmp_path, num_gpu="auto", **PAPER_PARTS), tmp_path / "run.yml")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", min(GPUS, 2)]
    run_command([*launcher, "-m", "sodasr_plugin", "train", "-opt", path, "--launcher", "pytorch"], tmp_path)
    assert_trained(tmp_path, 4)


def test_adapt_gains_and_upscale_agrees_with_the_cpu():
    result = sodasr_plugin.adapt(
        STARTER, LQ_DIRECTORY, "out", iters=200, device="cuda", test_pairs=(LQ_DIRECTORY, GT_DIRECTORY)
    )
    assert result.scores["psnr"][1] > result.scores["psnr"][0] + 0.5
    for device in ("cpu", "cuda"):
        sodasr_plugin.upscale(result.weights, LQ_DIRECTORY, device, device=device, tile=64)
    assert np.abs(np.array(Image.open("cpu/coffee.png"), int) - Image.open("cuda/coffee.png")).mean() < 0.6


def test_graphed_network_has_the_eager_gradients_after_weight_updates():
    network = get_trained_network(make_arch_config("RRDBNet")).cuda()
    reference, graphed = copy.deepcopy(network), GraphedNetwork(network)
    for _ in range(3):
        images = torch.rand(2, 3, 16, 16, device="cuda")
        for predict, module in ((graphed, network), (reference, reference)):
            module.zero_grad()
            for micro_batch in (images, images.flip(3)):
                predict(micro_batch).square().mean().backward()
            torch.optim.SGD(module.parameters(), 1e-3).step()
        gradients = [[parameter.grad for parameter in module.parameters()] for module in (network, reference)]
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)
    assert graphed.is_captured
