"""Training on the bundled sharp photos, and the choice between that and pseudo-labels."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fake_cuda import is_on_gpu, use_fake_cuda
from PIL import Image, ImageDraw
from support import (
    LQ_DIRECTORY,
    build_soda_model,
    get_batch,
    get_trained_network,
    make_arch_config,
    make_options,
    run_steps,
    save_checkpoint,
    save_nearest_neighbor_network,
)
from torch.nn import functional as F

from sodasr_plugin.analysis.matching import AdaptationProfile
from sodasr_plugin.commands.enhance_pipelines import PipelineFactory
from sodasr_plugin.commands.presets import build_preset_options
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import ASSETS
from sodasr_plugin.image_ops import compute_psnr, downsample_bicubic
from sodasr_plugin.losses.texture import GridLoss, TextureLoss
from sodasr_plugin.media.reader import ImageFile
from sodasr_plugin.networks.loader import load_network
from sodasr_plugin.training.color_augmentation import augment_colors
from sodasr_plugin.training.strategies import SHARP_PHOTO_DIRECTORY, PseudoLabelDistillation

SHARP_PHOTOS = {
    "train.teacher": {"scenes": "auto", "weights": "source"},
    "train.texture_opt": {},
    "train.grid_opt": {"loss_weight": 0},
    "train.sharp_photo_weights": {"cross_scale_opt": 5, "texture_opt": 3, "grid_opt": 30},
}


def test_degraded_photos_train_on_sharp_pairs_with_only_the_listed_losses(tmp_path):
    model = build_soda_model(make_options(tmp_path, **SHARP_PHOTOS))
    model.feed_data(get_batch(model, 1))
    model.begin_step(1)
    targets = model.strategy.build_targets(model.batch)
    with torch.no_grad():
        output = model.source.network(targets.lq)
    run_steps(model, [1])
    expected = {
        "l_pair": 5 * F.l1_loss(output, targets.pseudo_hr).item(),
        "l_texture": TextureLoss(3)(output, targets.pseudo_hr).item(),
        "l_grid": GridLoss(30)(output, targets.pseudo_hr).item(),
    }
    assert model.get_current_log() == pytest.approx(expected, rel=1e-3) and not model.uses_teacher
    assert targets.lq.shape == model.lq.shape
    assert 20 < compute_psnr(targets.lq, downsample_bicubic(targets.pseudo_hr, 4)) < 45


def test_sharp_pairs_are_built_on_the_training_device(tmp_path):
    options = make_options(tmp_path, num_gpu=1, **SHARP_PHOTOS)
    with use_fake_cuda():
        model = build_soda_model(options)
        run_steps(model, [1])
        assert is_on_gpu(model.strategy.build_targets(model.batch).pseudo_hr)


@pytest.mark.parametrize(("arch_name", "expected_weight"), [("SRVGGNetCompact", 30), ("RRDBNet", None)])
def test_crisp_preset_penalizes_a_grid_only_after_pixel_shuffle(tmp_path, monkeypatch, arch_name, expected_weight):
    source = load_network(save_checkpoint(get_trained_network(make_arch_config(arch_name)), tmp_path / "source.pth"))
    monkeypatch.setattr(type(source), "synthesizes_texture", True)
    train = build_preset_options(source, None, LQ_DIRECTORY, "crisp", torch.device("cpu"))["train"]
    assert train["sharp_photo_weights"].get("grid_opt") == expected_weight
    assert not train.get("grid_opt", {}).get("loss_weight")


def test_color_augmentation_saturates_a_quarter_and_recolors_a_quarter():
    hr = 0.3 + 0.2 * torch.rand(8, 3, 16, 16)
    lq = torch.tensor([0.5, 0.05, 0.05]).view(1, 3, 1, 1).expand(8, -1, 4, 4)
    augmented = augment_colors(hr, lq, np.random.default_rng(0))
    assert (augmented[:2].std(1) > 3 * hr[:2].std(1)).float().mean() > 0.9
    torch.testing.assert_close(augmented[2:4].mean((2, 3)), lq[2:4].mean((2, 3)), atol=0.01, rtol=0)
    assert torch.equal(augmented[4:], hr[4:])


@pytest.mark.parametrize("batch_size", [1, 2, 5])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_color_augmentation_keeps_the_shape_and_the_range(batch_size, channel_count):
    hr = torch.rand(batch_size, channel_count, 8, 8)
    augmented = augment_colors(hr, torch.rand(batch_size, channel_count, 2, 2), np.random.default_rng(0))
    assert augmented.shape == hr.shape and 0 <= augmented.min() <= augmented.max() <= 1


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_small_batches_are_saturated_a_quarter_of_the_time(batch_size):
    hr = 0.3 + 0.2 * torch.rand(batch_size, 3, 8, 8)
    rng = SimpleNamespace(random=iter((np.arange(20) + 0.5) / 20).__next__)  # Covers [0, 1) uniformly.
    augmented = torch.stack([augment_colors(hr, hr, rng) for _ in range(20)])
    is_saturated = augmented.std(2).mean((2, 3)) > 2 * hr.std(1).mean((1, 2))
    assert is_saturated.float().mean() == pytest.approx(0.25)


def draw_text_page():
    page = Image.new("RGB", (200, 200), "white")
    for row in range(12):
        ImageDraw.Draw(page).text((4, 16 * row), "Sphinx of black quartz, judge my vow"[row:], "black")
    return page


@pytest.mark.parametrize("is_trained_on_sharp_photos", [False, True])
def test_text_among_photos_gets_the_source_only_after_sharp_photo_training(tmp_path, is_trained_on_sharp_photos):
    draw_text_page().save(page_path := tmp_path / "page.png")
    source = load_network(save_nearest_neighbor_network(tmp_path / "nearest.pth"))
    selector = SimpleNamespace(get_method=lambda _: SimpleNamespace(networks=[source]))
    profile = AdaptationProfile(Degradation(), 0.05, is_trained_on_sharp_photos=is_trained_on_sharp_photos)
    cache = SimpleNamespace(record=SimpleNamespace(profile=profile, members=["a", "b"]), weights_path=tmp_path)
    factory, assignment = PipelineFactory(selector, "cpu", "fp32", None, 0), SimpleNamespace(cache=cache, method_key="")
    files = map(ImageFile.from_path, (page_path, LQ_DIRECTORY / "chelsea.png"))
    assert [factory.is_mismatched(assignment, file, file.decode_image()) for file in files] == [
        is_trained_on_sharp_photos,
        False,
    ]


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_text_keeps_training_on_pseudo_labels(tmp_path, suffix):
    draw_text_page().save(path := tmp_path / f"page.{suffix}")
    model = build_soda_model(make_options(tmp_path, **SHARP_PHOTOS, **{"datasets.train.dataroot_lq": str(path)}))
    assert isinstance(model.strategy, PseudoLabelDistillation) and "grid_opt" not in model.loss_configs


def test_weights_of_only_disabled_losses_are_rejected(tmp_path):
    with pytest.raises(SodaError, match="sharp_photo_weights"):
        build_soda_model(
            make_options(tmp_path, **SHARP_PHOTOS | {"train.sharp_photo_weights": {"pair_perceptual_opt": 1}})
        )


def test_every_bundled_photo_is_credited():
    credits = (ASSETS / "sharp_photos_credits.txt").read_text()
    names = [path.name for path in SHARP_PHOTO_DIRECTORY.iterdir()]
    assert names and all(name in credits for name in names)
