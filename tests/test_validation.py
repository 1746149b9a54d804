import json

import numpy as np
import pytest
import safetensors.torch
import torch
from basicsr.metrics import calculate_metric
from PIL import Image
from support import GT_DIRECTORY, LQ_DIRECTORY, make_options, run_training, write_options
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchvision.models import vgg

from sodasr_plugin.errors import SodaError
from sodasr_plugin.evaluation.scoring import Metric, get_standard_metrics
from sodasr_plugin.launch import script
from sodasr_plugin.soda.losses import VGGPerceptualLoss

UNLABELED = {"name": "plain", "type": "UnlabeledImageDataset", "dataroot_lq": str(LQ_DIRECTORY)}
PAIRED = {
    "name": "pairs",
    "type": "PairedImageDataset",
    "dataroot_lq": str(LQ_DIRECTORY),
    "dataroot_gt": str(GT_DIRECTORY),
    "io_backend": {"type": "disk"},
}
METRICS = get_standard_metrics(4) | {"color": {"type": "calculate_consistency"}}


def test_source_is_scored_first_and_scored_weights_are_saved(tmp_path):
    val = {"val_freq": 2, "save_img": True, "metrics": METRICS}
    opt = make_options(tmp_path, val=val, **{"datasets.val_1": PAIRED, "datasets.val_2": UNLABELED})
    run_training(opt, tmp_path)
    scores = json.loads((tmp_path / "run/scores.json").read_text())
    assert list(scores["pairs"]) == list(scores["plain"]) == ["source", "2", "4"]
    assert scores["plain"]["4"] == {"color": pytest.approx(scores["pairs"]["4"]["color"])}
    assert Image.open("run/visualization/plain/coffee_4.png").size == Image.open(GT_DIRECTORY / "coffee.png").size
    for checkpoint, step in (("source.pth", "source"), ("run/models/net_g_latest.pth", "4")):
        test = opt | {
            "name": "test",
            "train": None,
            "datasets": {"test": PAIRED},
            "path": {"pretrain_network_g": checkpoint},
        }
        script.run_script(["-opt", str(write_options(test, tmp_path / "test.yml"))], is_train=False)
        assert json.loads((tmp_path / "results/test/scores.json").read_text())["pairs"]["test"] == pytest.approx(
            scores["pairs"][step]
        )


def test_psnr_without_gt_is_rejected_at_start(tmp_path):
    with pytest.raises(SodaError, match=r"val.metrics.psnr needs ground truth"):
        run_training(make_options(tmp_path, val={"metrics": METRICS}, **{"datasets.val": UNLABELED}), tmp_path)
    assert not list(tmp_path.glob("run/models/*"))


def test_lpips_increases_with_blur(vgg16):
    image = Image.open(GT_DIRECTORY / "chelsea.png").crop((150, 80, 246, 176))
    versions = [np.array(image.reduce(factor).resize(image.size))[..., ::-1] for factor in (1, 2, 8)]
    same, soft, softer = (
        calculate_metric({"img": v, "img2": versions[0]}, {"type": "calculate_lpips"}) for v in versions
    )
    assert same == 0 and 0.05 < soft < softer < 0.9


def test_perceptual_loss_matches_vgg16_slices(vgg16):
    output, pseudo_label = torch.rand(2, 1, 3, 32, 32)
    mean, std = (
        torch.tensor([0.485, 0.456, 0.406])[:, None, None],
        torch.tensor([0.229, 0.224, 0.225])[:, None, None],
    )
    expected = sum(
        weight * (vgg16[:end]((output - mean) / std) - vgg16[:end]((pseudo_label - mean) / std)).abs().mean()
        for end, weight in {3: 0.1, 8: 0.1, 15: 1, 22: 1, 29: 1}.items()
    )
    torch.testing.assert_close(VGGPerceptualLoss(0.01, "vgg16")(output, pseudo_label), 0.01 * expected)


def test_vgg19_from_a_chosen_file_uses_the_published_layers(tmp_path):
    weights = {f"features.{name}": value for name, value in vgg.make_layers(vgg.cfgs["E"]).state_dict().items()}
    safetensors.torch.save_file(weights, "vgg.safetensors")
    assert VGGPerceptualLoss(weights=tmp_path / "vgg.safetensors").layer_weights == {
        2: 0.1,
        7: 0.1,
        16: 1,
        25: 1,
        34: 1,
    }
    with pytest.raises(SodaError, match=r"train.perceptual_opt: `weights`: vgg.safetensors is not a vgg16"):
        run_training(
            make_options(tmp_path, **{"train.perceptual_opt": {"vgg_type": "vgg16", "weights": "vgg.safetensors"}}),
            tmp_path,
        )


def test_a_failed_download_names_the_option(tmp_path, monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.utils.http_stream_backoff", raise_connection_error)
    monkeypatch.setenv("SODASR_CACHE", str(tmp_path))
    with pytest.raises(SodaError, match=r"train.perceptual_opt: cannot download.*set `weights`"):
        run_training(make_options(tmp_path, **{"train.perceptual_opt": {}}), tmp_path)


def test_student_and_teacher_are_scored_in_iteration_order(tmp_path):
    changes = {"datasets.val": PAIRED, "logger.use_tb_logger": True}
    run_training(
        make_options(tmp_path, val={"val_freq": 2, "metrics": get_standard_metrics(4, ["psnr"])}, **changes), tmp_path
    )
    scores = json.loads((tmp_path / "run/scores.json").read_text())
    assert len({scores[name]["4"]["psnr"] for name in ("pairs", "pairs/student", "pairs/teacher")}) == 3
    events = EventAccumulator(str(tmp_path / "run/tb_logger/run")).Reload()
    steps = [event.step for event in events.Scalars("metrics/pairs/psnr")]
    assert steps == sorted(steps) and steps.count(0) == 1
    assert len(events.Scalars("lr")) == 4 and events.Tags()["images"]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"crop_border": 4, "test_y_chanel": True}, "test_y_chanel: unknown option; did you mean 'test_y_channel'"),
        ({"crop_border": 400}, "crop_border: 400 leaves too little"),
    ],
)
def test_invalid_metric_option_is_rejected_by_name(tmp_path, block, message):
    opt = make_options(
        tmp_path, val={"metrics": {"psnr": {"type": "calculate_psnr", **block}}}, **{"datasets.val": PAIRED}
    )
    with pytest.raises(SodaError, match=f"val.metrics.psnr.{message}"):
        run_training(opt, tmp_path)


def test_dists_prefers_resampled_noise_to_none(vgg16):
    rng = np.random.default_rng(0)
    noise, other = ((128 + rng.normal(0, 12, (64, 64, 1))).repeat(3, 2).astype(np.uint8) for _ in range(2))
    same, regrained, smoothed = (
        calculate_metric({"img": image, "img2": noise}, {"type": "calculate_dists"})
        for image in (noise, other, np.full_like(noise, 128))
    )
    assert same == pytest.approx(0, abs=1e-5) and 0.01 < regrained < smoothed


def test_resuming_keeps_earlier_scores_and_last_iteration_is_scored_once(tmp_path):
    val = {"val_freq": 2, "learners": False, "metrics": get_standard_metrics(4, ["psnr"])}
    for total_iterations in (2, 4):
        changes = {"datasets.val": PAIRED, "train.total_iter": total_iterations}
        run_training(make_options(tmp_path, val=val, **changes), tmp_path, "--auto_resume")
    assert list(json.loads((tmp_path / "run/scores.json").read_text())["pairs"]) == ["source", "2", "4"]
    log = "".join(path.read_text() for path in tmp_path.glob("run/*.log"))
    assert log.count("Validation pairs, iteration 2") == log.count("Validation pairs, iteration 4") == 1


def test_lpips_names_its_option_for_a_small_image():
    pixels = np.zeros((15, 40, 3), np.uint8)
    with pytest.raises(SodaError, match=r"val\.metrics\.perceptual: LPIPS needs 16 pixels per side, not 40x15"):
        Metric("perceptual", {"type": "calculate_lpips"})({"img": pixels, "img2": pixels, "device": "cpu"})
