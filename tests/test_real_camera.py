"""What a real camera adds to the linear degradation model: blur in linear light, and faint low-frequency noise."""

from dataclasses import replace

import pytest
import torch
from support import load_gt_images

from sodasr_plugin.analysis.matching import AdaptationProfile
from sodasr_plugin.analysis.response import measure_network_response
from sodasr_plugin.degradation.back_projection import compute_lr_residual, remove_blooming
from sodasr_plugin.degradation.faint_areas import denoise_faint_areas
from sodasr_plugin.degradation.model import Degradation, apply_gaussian_blur
from sodasr_plugin.image_ops import compute_psnr, crop_border, downsample_bicubic, upsample_bicubic

CAMERA = Degradation.create_gaussian(blur=0.6, sharpen=0.5, smoothing=2, gamma=2)


@pytest.fixture(scope="module")
def hr():
    return load_gt_images()["astronaut.png"]


@pytest.mark.parametrize("gamma", [1, 1.6, 2.4])
def test_unresolved_stripes_average_in_linear_light(gamma):
    stripes = torch.tensor([0.1, 0.9]).repeat(32).expand(1, 3, 64, 64)
    expected = ((0.155**gamma + 0.955**gamma) / 2) ** (1 / gamma) - 0.055
    lq = replace(CAMERA, gamma=gamma).apply_degradation(stripes, 4)
    assert (crop_border(lq, 5) - expected).abs().max() < 1 / 255


@pytest.mark.parametrize("level", [0, 0.2, 1])
def test_gamma_preserves_a_constant_image(level):
    assert (CAMERA.apply_degradation(torch.full((1, 3, 64, 64), float(level)), 4) - level).abs().max() < 1e-6


def test_removing_blooming_gives_the_lq_of_unit_gamma(hr):
    lq, expected = (degradation.apply_degradation(hr, 4) for degradation in (CAMERA, replace(CAMERA, gamma=1)))
    assert (remove_blooming(lq, hr, CAMERA) - expected).std() < 0.25 * (lq - expected).std()
    assert compute_lr_residual(hr, remove_blooming(lq, hr, CAMERA), CAMERA).mean().abs() < 0.1 / 255


def test_consistency_stage_does_not_copy_blooming_into_a_perfect_sr(hr):
    lq = CAMERA.apply_degradation(hr, 4)
    with_gamma, without_gamma = (
        compute_psnr(AdaptationProfile(degradation, 1).correct_sr(hr, lq), hr)
        for degradation in (CAMERA, replace(CAMERA, gamma=1))
    )
    assert with_gamma > without_gamma + 3


def test_neither_keeping_nor_removing_blooming_counts_as_a_color_shift(hr):
    lq = CAMERA.apply_degradation(hr, 4)

    def measure_shift(sr):
        return measure_network_response(lambda x: upsample_bicubic(x, 4), lq, sr, CAMERA).color_shift

    assert measure_shift(hr) < 0.2 and measure_shift(upsample_bicubic(lq, 4)) < 0.2 and measure_shift(hr - 0.02) > 3


def test_faint_noise_and_a_color_cast_are_removed_from_a_flat_area():
    noise = apply_gaussian_blur(torch.randn(1, 1, 64, 64), 0.7)
    lq = (0.5 + noise / noise.std() * 0.6 / 255).expand(-1, 3, -1, -1)
    sr = upsample_bicubic(lq, 4) + torch.tensor([2, 0, 0]).view(3, 1, 1) / 255
    denoised = denoise_faint_areas(sr, lq)
    assert denoised[:, 1].std() < 0.5 * sr[:, 1].std() and (denoised.mean((2, 3)) - 0.5).abs().max() < 0.2 / 255


@pytest.mark.parametrize(
    "signal",
    [
        4 / 255 * torch.cos(2 * torch.pi * torch.arange(64) / 4),
        3 / 255 * torch.cos(2 * torch.pi * torch.arange(64) / 16),
        6 / 255 * (torch.arange(64) == 32),
    ],
    ids=["fabric", "defocus", "wire"],
)
@pytest.mark.parametrize("color", [(1, 1, 1), (1.5, -0.76, 0)], ids=["gray", "constant luma"])
def test_faint_detail_above_the_noise_is_preserved(signal, color):
    lq = 0.5 + signal.expand(1, 3, 64, 64) * torch.tensor(color).view(3, 1, 1)
    sr = upsample_bicubic(lq, 4)
    before, after = (crop_border(downsample_bicubic(each, 4), 8) - 0.5 for each in (sr, denoise_faint_areas(sr, lq)))
    assert (before * after).sum() / before.square().sum() > 0.8


def test_keep_noise_and_zero_strength_disable_denoising():
    lq = 0.5 + torch.randn(1, 3, 48, 48) * 0.5 / 255
    sr, profile = upsample_bicubic(lq, 4), AdaptationProfile(CAMERA, 1)
    denoising = replace(profile, denoises_faint_areas=True)
    assert denoising.correct_sr(sr, lq).std() < 0.5 * profile.correct_sr(sr, lq).std()
    assert torch.equal(denoising.correct_sr(sr, lq, keep_noise=1), profile.correct_sr(sr, lq, keep_noise=1))
    assert torch.equal(replace(denoising, consistency_strength=0).correct_sr(sr, lq), sr)
