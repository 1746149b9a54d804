"""`Upscaler`, output sizes, and the LR-consistency stage."""

import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import LQ_DIRECTORY, ROOT, load_gt_images, save_nearest_neighbor_network

import sodasr_plugin
from sodasr_plugin.analysis.matching import AdaptationProfile
from sodasr_plugin.degradation.back_projection import compute_lr_residual, enforce_lr_consistency
from sodasr_plugin.degradation.jpeg import JpegSettings
from sodasr_plugin.degradation.model import Degradation, apply_gaussian_blur
from sodasr_plugin.image_ops import compute_luma, compute_psnr, upsample_bicubic


@pytest.fixture(scope="module")
def upscaler():
    return sodasr_plugin.Upscaler("starter", device="cpu", precision="fp32")


@pytest.fixture
def pixels():
    return np.array(Image.open(LQ_DIRECTORY / "astronaut.png").convert("RGB"))[40:80, 30:90]


def test_every_image_type_gives_the_pixels_of_the_command(upscaler, pixels):
    Image.fromarray(pixels).save("a.png")
    sodasr_plugin.upscale("starter", "a.png", "b.png", precision="fp32")
    expected = np.array(Image.open("b.png"))
    assert np.array_equal(upscaler.upscale_image(pixels), expected)
    assert np.array_equal(np.array(upscaler.upscale_image(Image.fromarray(pixels))), expected)
    for dtype, max_value in ((np.uint16, 65535), (np.float32, 1), (np.float64, 1)):
        output = upscaler.upscale_image((pixels / 255 * max_value).astype(dtype))
        assert output.dtype == dtype and np.abs(output * (255 / max_value) - expected).max() < 0.6
    batch = upscaler.upscale_image(torch.from_numpy(pixels).permute(2, 0, 1).expand(2, -1, -1, -1) / 255)
    assert batch.shape == (2, 3, 160, 240) and np.abs(batch[1].permute(1, 2, 0).numpy() * 255 - expected).max() < 0.6


@pytest.mark.parametrize(
    "image",
    [
        "a.png",
        None,
        np.zeros((3, 8, 8)),
        np.zeros((8, 8, 3), np.int32),
        np.full((8, 8, 3), 255.0),
        torch.zeros(3, 8, 8),
        torch.full((1, 3, 8, 8), torch.nan),
        np.zeros((0, 8, 3), np.uint8),
    ],
)
def test_invalid_image_raises_soda_error(upscaler, image):
    with pytest.raises(sodasr_plugin.SodaError):
        upscaler.upscale_image(image)


@pytest.mark.parametrize(
    ("size", "expected_shape"),
    [
        ({"width": 90}, (60, 90)),
        ({"height": 100}, (100, 150)),
        ({"width": 90, "height": 100}, (60, 90)),
        ({"scale": 8}, (320, 480)),
        ({"width": 30}, (20, 30)),
    ],
)
def test_output_size_keeps_aspect_ratio_and_content(upscaler, pixels, size, expected_shape):
    output = upscaler.upscale_image(pixels, **size)
    resized = np.array(Image.fromarray(upscaler.upscale_image(pixels)).resize(expected_shape[::-1], Image.LANCZOS))
    assert output.shape[:2] == expected_shape and np.abs(output.astype(int) - resized).mean() < 2


@pytest.mark.parametrize(
    "flags", [(), ("balances_chroma", "balances_luma"), ("is_trained_on_sharp_photos",), ("denoises_faint_areas",)]
)
def test_tiled_resampling_and_consistency_stage_have_no_seams(tmp_path, flags):
    checkpoint = save_nearest_neighbor_network(tmp_path / "nearest.pth")
    pixels = torch.from_numpy(np.array(Image.open(LQ_DIRECTORY / "astronaut.png").convert("RGB")))
    degradation = Degradation.create_gaussian(blur=0.5, gamma=1.6)
    stage = AdaptationProfile(degradation, 0.5, **dict.fromkeys(flags, True)).correct_sr
    whole, tiled = (
        sodasr_plugin.Upscaler(checkpoint, precision="fp32", tile=tile).upscale_pixels(pixels, (199, 199), stage).int()
        for tile in (0, 32)
    )
    assert (whole - tiled).abs().max() <= 2


def test_consistency_stage_restores_color_and_detail_but_not_noise():
    hr = load_gt_images()["astronaut.png"]
    sr = apply_gaussian_blur(hr, 4) + torch.tensor([0.03, 0, 0.02]).view(3, 1, 1)
    restored = enforce_lr_consistency(sr, Degradation().apply_degradation(hr, 4), Degradation(), 0.05)
    assert (restored.clamp(0, 1) - hr).mean((2, 3)).abs().max() < 0.006
    assert compute_psnr(restored, hr) > compute_psnr(apply_gaussian_blur(hr, 4), hr) + 1

    flat, noisy = torch.full((1, 3, 256, 256), 0.5), Degradation.create_gaussian(noise=8 / 255)
    lq = noisy.apply_degradation(flat, 4)
    stds = [float(enforce_lr_consistency(flat, lq, noisy, 0.05, keep_noise).std()) for keep_noise in (0, 0.5, 1)]
    assert stds[0] < 0.3 * stds[2] and stds[0] < stds[1] < stds[2] == pytest.approx(
        float(upsample_bicubic(lq, 4).std()), rel=0.05
    )


def test_consistency_stage_does_not_amplify_faint_noise_under_strong_blur():
    flat, degradation = torch.full((1, 3, 256, 256), 0.5), Degradation.create_gaussian(blur=0.8, noise=1 / 255)
    lq = degradation.apply_seeded_degradation(flat, 4)
    assert enforce_lr_consistency(flat, lq, degradation, 0.1).std() < 0.5 * upsample_bicubic(lq, 4).std()


@pytest.mark.parametrize("quality", [40, 86])
def test_consistency_stage_does_not_restore_jpeg_color_blotches(quality):
    hr, degradation = load_gt_images()["astronaut.png"], Degradation(jpeg=(JpegSettings.from_quality(quality),))
    lq = degradation.apply_seeded_degradation(hr, 4)
    added, available = enforce_lr_consistency(hr, lq, degradation, 0.1) - hr, compute_lr_residual(hr, lq, degradation)
    added_std, blotch_std = ((x - compute_luma(x)).std() for x in (added, apply_gaussian_blur(available, 2)))
    assert added_std < 0.6 * blotch_std


def test_consistency_stage_keeps_the_fills_of_compressed_graphics_flat():
    hr = (0.9 - 0.9 * (torch.arange(256) % 60 < 4)).expand(1, 3, 256, 256)
    degradation = Degradation.create_gaussian(noise=5 / 255, jpeg=(JpegSettings.from_quality(60),))
    lq = degradation.apply_seeded_degradation(hr, 4)
    as_photo, as_graphics = (
        (AdaptationProfile(degradation, 0.1, is_graphics=flag).correct_sr(hr, lq) - hr).std() for flag in (False, True)
    )
    assert as_graphics < 0.5 * as_photo


def test_non_finite_output_is_an_error_and_writes_no_file(tmp_path, monkeypatch, pixels):
    Image.fromarray(pixels).save("a.png")
    monkeypatch.setattr(
        "sodasr_plugin.inference.tiling.predict_with_input_channels", lambda wrapper, lq: wrapper(lq) * torch.nan
    )
    with pytest.raises(sodasr_plugin.SodaError, match=r"a\.png.*not finite"):
        sodasr_plugin.upscale("starter", "a.png", "b.png")
    assert not (tmp_path / "b.png").exists()


def test_examples_in_api_page_run(tmp_path):
    shutil.copytree(LQ_DIRECTORY, "photos")
    exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)), {})
    assert len(list(tmp_path.glob("upscaled/*.png"))) == 4 and list(tmp_path.glob("models/*.onnx"))


def test_consistency_stage_keeps_color_edges_that_chroma_subsampling_blurred():
    hr = (
        torch.tensor([[0.4, 0.4, 0.4], [0.85, 0.2, 0.25]])[torch.arange(256) // 36 % 2]
        .T[None, :, None]
        .repeat(1, 1, 64, 1)
    )
    degradation = Degradation(jpeg=(JpegSettings.from_quality(90),))
    lq = degradation.apply_degradation(hr, 4)
    with_model, without_model = (
        compute_psnr(enforce_lr_consistency(hr, lq, each, 0.05), hr) for each in (degradation, Degradation())
    )
    assert with_model > without_model + 3
