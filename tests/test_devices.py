"""What a GPU would do differently, without one."""

import numpy as np
import pytest
import torch
from fake_cuda import CUDA_DEVICE, is_on_gpu, use_fake_cuda
from PIL import Image
from spandrel.architectures.SPAN import SPAN
from support import (
    DEFAULT_PRESET,
    GT_DIRECTORY,
    LQ_DIRECTORY,
    PAPER_PARTS,
    STARTER,
    build_seeded_network,
    build_soda_model,
    get_batch,
    make_arch_config,
    make_options,
    run_steps,
)

import sodasr_plugin
from sodasr_plugin import distributed
from sodasr_plugin.commands.presets import build_preset_options
from sodasr_plugin.devices import select_device
from sodasr_plugin.errors import SodaError
from sodasr_plugin.evaluation import metrics
from sodasr_plugin.launch.prepare import resolve_device_options
from sodasr_plugin.networks.loader import load_network
from sodasr_plugin.networks.modes import make_trainable
from sodasr_plugin.networks.properties import detect_network_properties
from sodasr_plugin.training import cuda_graphs
from sodasr_plugin.training.optimizers import estimate_learning_rate

SMALL = {"datasets.train.lq_size": 12, "datasets.train.batch_size_per_gpu": 2}


def test_fake_cuda_enforces_device_placement():
    with use_fake_cuda() as gpu:
        on_gpu = torch.ones(2).to("cuda")
        assert (
            on_gpu.device == CUDA_DEVICE
            and is_on_gpu(on_gpu * 2)
            and not is_on_gpu(on_gpu.cpu())
            and gpu.synchronization_count == 2
        )
        with pytest.raises(AssertionError, match="both devices"):
            on_gpu + torch.ones(2)


def test_adapt_and_upscale_keep_tensors_on_gpu(capsys):
    one = LQ_DIRECTORY / "astronaut.png"
    with use_fake_cuda():
        result = sodasr_plugin.adapt(
            STARTER, one, "out", iters=2, overrides=SMALL, test_pairs=(one, GT_DIRECTORY), progress=True
        )
        sodasr_plugin.upscale(result.weights, one, "card.png", tile=48)
    assert "Using the GPU (Pretend 8G)" in capsys.readouterr().err and "device: cuda" in result.options.read_text()
    sodasr_plugin.upscale(result.weights, one, "host.png", tile=48, device="cpu", precision="fp32")
    assert np.abs(np.array(Image.open("card.png"), int) - Image.open("host.png")).max() <= 1


@pytest.mark.parametrize(
    "parts", [DEFAULT_PRESET, PAPER_PARTS | {"train.wat_probability": 1}], ids=["lean", "every part"]
)
def test_iteration_synchronizes_with_gpu_once(tmp_path, parts):
    opt = make_options(tmp_path, num_gpu=1, **parts)
    with use_fake_cuda() as gpu:
        model = build_soda_model(opt)
        run_steps(model, [1, 2])
        gpu.synchronization_count = 0
        run_steps(model, [3])
        assert gpu.synchronization_count == 1 and is_on_gpu(model.net_g_ema.conv_last.weight)


def test_probes_disable_tf32():
    span, source = (
        SPAN(num_in_ch=3, num_out_ch=3, feature_channels=16, upscale=2, norm=False).eval(),
        load_network(STARTER),
    )
    properties, rate = detect_network_properties(span), estimate_learning_rate(source.network, source.properties)
    lq = torch.rand(1, 3, 16, 16)
    expected = source.network(lq)
    with use_fake_cuda(tf32=True):
        assert not torch.allclose(source.network.to(CUDA_DEVICE)(lq.to(CUDA_DEVICE)).cpu(), expected, atol=1e-5)
        assert estimate_learning_rate(source.network, source.properties) == rate
        make_trainable(span.to(CUDA_DEVICE), properties)
    assert span.training and torch.backends.cudnn.conv.fp32_precision != "ieee"


def test_batch_size_follows_gpu_memory():
    source, batches = load_network(STARTER), []
    for memory in (2**33, 2**26):
        with use_fake_cuda(memory=memory):
            batches.append(
                build_preset_options(source, None, LQ_DIRECTORY, "default", CUDA_DEVICE)["datasets"]["train"][
                    "batch_size_per_gpu"
                ]
            )
    assert batches[0] == 16 and 2 <= batches[1] < 8


def test_micro_batches_give_the_same_gradient(tmp_path):
    opt = make_options(tmp_path, num_gpu=1, **{"train.cross_scale_opt": None, "train.teacher.views": 8})
    gradients = []
    for largest in (1e9, 8 * 2 * 64**2):
        with use_fake_cuda() as gpu:
            model = build_soda_model(opt)
            gpu.largest_input = largest
            run_steps(model, [1])
            gradients.append(model.net_g.conv_first.weight.grad.cpu())
    assert model.micro_batch_count > 1
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
    with use_fake_cuda() as gpu, pytest.raises(SodaError, match=r"out of memory.*batch_size_per_gpu"):
        model = build_soda_model(opt)
        gpu.largest_input = 10
        model.feed_data(get_batch(model, 1))
        model.optimize_parameters(1)


def test_tile_size_shrinks_on_out_of_memory(tmp_path):
    network = build_seeded_network(make_arch_config("SRVGGNetCompact", 2))
    torch.save(network.state_dict(), "net.pth")
    keywords = {"network": make_arch_config("SRVGGNetCompact", 2), "precision": "fp32"}
    with use_fake_cuda(largest_input=4 * 100**2):
        sodasr_plugin.upscale("net.pth", GT_DIRECTORY / "chelsea.png", "card.png", **keywords)
    sodasr_plugin.upscale("net.pth", GT_DIRECTORY / "chelsea.png", "host.png", device="cpu", **keywords)
    assert np.abs(np.array(Image.open("card.png"), int) - Image.open("host.png")).max() <= 1


def test_unusable_gpu_falls_back_to_cpu(monkeypatch):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    assert select_device("auto").device.type == "cpu" and "no kernel image" in str(select_device("auto"))
    with pytest.raises(SodaError, match=r"--device cuda: .*no kernel image"):
        select_device("cuda")


def test_mps_is_selected_when_available(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", lambda *size, device, ones=torch.ones: ones(*size))
    assert (select_device("auto").device.type, str(select_device("auto"))) == ("mps", "Apple's GPU")


def test_distributed_training_on_a_mac_uses_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", lambda *size, device, ones=torch.ones: ones(*size))
    monkeypatch.setattr(distributed, "join_process_group", lambda on_cuda: None)
    for launcher, expected in (("none", "mps"), ("pytorch", "cpu")):
        resolve_device_options(options := {"model_type": "SODAModel"}, launcher)
        assert options["device"] == expected


def test_each_rank_probes_its_own_gpu(monkeypatch):
    calls = []
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch, "ones", lambda *size, device, ones=torch.ones: calls.append(device) or ones(*size))
    assert select_device("auto").device.type == "cuda" and calls == [3, "cuda"]


def test_gloo_is_used_without_nccl(monkeypatch):
    backends = []
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend, **_: backends.append(backend))
    distributed.join_process_group(on_cuda=True)
    assert backends == ["gloo"]


def test_lpips_runs_on_training_device(tmp_path, monkeypatch):
    used = []
    monkeypatch.setattr(
        metrics,
        "_load_distance_network",
        lambda kind, weights, device: used.append(device) or (lambda a, b: a.mean()[None]),
    )
    paired = {
        "name": "v",
        "type": "PairedPhotoDataset",
        "dataroot_lq": str(LQ_DIRECTORY / "chelsea.png"),
        "dataroot_gt": str(GT_DIRECTORY),
    }
    opt = make_options(
        tmp_path,
        num_gpu=1,
        val={"metrics": {"lpips": {"type": "calculate_lpips"}}},
        **{"datasets.val": paired, "train.optim_g.lr": 1e-4},
    )
    with use_fake_cuda():
        build_soda_model(opt)
    assert used == ["cuda:0"]


@pytest.mark.parametrize("failure", ["capture", "output"])
def test_graphed_network_falls_back_to_eager(monkeypatch, failure):
    class CudaLikeTensor(torch.Tensor):
        is_cuda = True

    def capture_graph(*_, **__):
        if failure == "capture":
            raise RuntimeError("operation not permitted when stream is capturing")
        return torch.zeros_like

    monkeypatch.setattr(cuda_graphs, "_check_for_synchronization", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", capture_graph)
    network, images = torch.nn.Conv2d(3, 3, 1), torch.rand(1, 3, 4, 4).as_subclass(CudaLikeTensor)
    graphed = cuda_graphs.GraphedNetwork(network)
    assert torch.equal(graphed(images), network(images)) and not graphed.is_captured
