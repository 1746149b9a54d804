import math

import pytest
import torch

from sodasr_plugin.analysis.matching import AdaptationProfile
from sodasr_plugin.degradation.detail_balance import (
    CAMERA_DETAIL_LIMIT,
    compute_chroma_correction,
    compute_excess_detail,
    compute_excess_halo,
)
from sodasr_plugin.degradation.jpeg import JpegSettings
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.image_ops import compute_luma, crop_border, downsample_bicubic

RED_WITHOUT_LUMA = torch.tensor([1, -0.299 / 0.587, 0]).view(1, 3, 1, 1)


def make_stripes(period, amplitude):
    return amplitude * torch.cos(2 * math.pi * torch.arange(96) / period).expand(1, 3, 96, 96)


def measure_gain(change, signal):
    return float(crop_border(change * signal, 16).sum() / crop_border(signal, 16).square().sum())


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_only_strong_hairlines_are_attenuated(scale):
    def measure_attenuation(period, amplitude):
        stripes = make_stripes(period, amplitude)
        return measure_gain(compute_excess_detail(0.5 + stripes, scale, CAMERA_DETAIL_LIMIT), stripes)

    assert measure_attenuation(2, 0.1) == pytest.approx(0.5, abs=0.01)
    assert measure_attenuation(2, 0.5 / 255) == pytest.approx(0, abs=0.01)
    assert measure_attenuation(16, 0.1) == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(
    ("quality", "period", "amplitude", "expected_gain"),
    [(95, 2, 0.1, 0.3), (95, 2, 1 / 255, 1), (95, 8, 0.1, 1), (60, 2, 0.1, 1)],
)
def test_sharp_photo_stage_attenuates_strong_hairlines_except_under_jpeg(quality, period, amplitude, expected_gain):
    degradation, stripes = Degradation(jpeg=(JpegSettings.from_quality(quality),)), make_stripes(period, amplitude)
    profile = AdaptationProfile(degradation, 0.1, is_trained_on_sharp_photos=True)
    output = profile.correct_sr(0.5 + stripes, downsample_bicubic(0.5 + stripes, 4))
    assert measure_gain(output - 0.5, stripes) == pytest.approx(expected_gain, abs=0.02)


def test_faint_color_detail_is_boosted_more_than_strong_detail():
    def measure_boost(amplitude):
        stripes = make_stripes(6, amplitude) * RED_WITHOUT_LUMA
        correction = compute_chroma_correction(0.5 + stripes)
        assert compute_luma(correction).abs().max() < 1e-5 and correction.abs().max() < 6 / 255
        return measure_gain(correction, stripes)

    assert measure_boost(1 / 255) > 0.6 and measure_boost(0.3) < 0.06


def test_chroma_correction_adds_no_color_cast():
    gray = torch.rand(1, 1, 48, 48, generator=torch.Generator().manual_seed(0))
    correction = compute_chroma_correction(gray.expand(-1, 3, -1, -1))
    assert correction.abs().max() < 1e-5
    assert (
        compute_chroma_correction(torch.tensor([0.8, 0.3, 0.5]).view(1, 3, 1, 1).repeat(1, 1, 9, 9)).abs().max() < 1e-5
    )


def test_halo_band_excludes_coarse_contrast():
    halo_gain, coarse_gain = (
        measure_gain(compute_excess_halo(make_stripes(p, 0.1)), make_stripes(p, 0.1)) for p in (6, 48)
    )
    assert 0.03 < halo_gain < 0.1 and coarse_gain < 0.005
