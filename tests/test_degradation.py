"""The camera model, on simulated cameras with known settings and images that the estimator never saw."""

import io
from itertools import permutations

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from support import GT_DIRECTORY, LQ_DIRECTORY, ROOT, STARTER, assert_same, load_gt_images, write_degraded_images

import sodasr_plugin
from sodasr_plugin.analysis.target_domain import ESTIMATION_PATCH_COUNT
from sodasr_plugin.data.image_cache import ImageCache, RegionSampler
from sodasr_plugin.degradation import jpeg
from sodasr_plugin.degradation.back_projection import (
    apply_wiener_filter,
    back_project_pseudo_labels,
    correct_low_frequencies,
)
from sodasr_plugin.degradation.estimation import SAMPLE_SIZE, estimate_degradation
from sodasr_plugin.degradation.estimator_arch import DegradationType, compute_response_error
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.degradation.noise import FlatRegionNoiseEstimator
from sodasr_plugin.degradation.synthesis import synthesize_lq
from sodasr_plugin.image_ops import (
    apply_frequency_filter,
    compute_luma,
    crop_border,
    downsample_bicubic,
    extract_high_frequencies,
    measure_texture,
    quantize_to_8bit,
    upsample_bicubic,
)
from sodasr_plugin.losses.texture import GridLoss, TextureLoss
from sodasr_plugin.media.image import to_pixels, to_tensor
from sodasr_plugin.media.index import index_images
from sodasr_plugin.networks.loader import load_network
from sodasr_plugin.networks.texture import detect_texture_synthesis
from sodasr_plugin.report.text import describe_degradation

GT_IMAGES = load_gt_images()
FY, FX = torch.linspace(-0.3, 0.3, 7)[:, None], torch.linspace(0, 0.3, 4)


def estimate_hypotheses(directory):
    return estimate_degradation(ImageCache(index_images(directory), 10).sample_patches(192, SAMPLE_SIZE)[1])


def estimate_from_simulation(directory, degradation, scale=4, names=GT_IMAGES):
    return estimate_hypotheses(
        write_degraded_images(directory, degradation, scale, {name: GT_IMAGES[name] for name in names})
    )[0].degradation


@pytest.fixture
def simulation(monkeypatch):
    """The benchmarks' cameras, which share no code with the model or with the estimator's training."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return __import__("simulation")


def draw_text_page(seed):
    """Print, in a font that the estimator was not trained on."""
    page, rng = Image.new("RGB", (512, 512), "white"), np.random.default_rng(seed)
    words = (ROOT / "LICENSE").read_text().split()
    lines = (" ".join(rng.choice(words, 9)) for _ in range(14))
    ImageDraw.Draw(page).multiline_text((8, 8), "\n".join(lines), "black", font_size=24 + 4 * seed, spacing=12)
    return np.array(page)


def test_default_degradation_is_bicubic():
    hr = GT_IMAGES["coffee.png"]
    assert (
        Degradation().apply_degradation(hr, 3) - quantize_to_8bit(downsample_bicubic(hr, 3))
    ).abs().max() < 1.01 / 255


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_sinusoid_contrast_matches_frequency_response(scale):
    degradation = Degradation.create_gaussian(
        blur=0.9, across=0.3, angle=30, sharpen=0.7, sharpen_radius=1.3, smoothing=2
    )
    axis = torch.arange(72.0 * scale) / scale
    grating = 0.5 + 0.2 * torch.sin(2 * torch.pi * (0.125 * axis[:, None] + 0.1875 * axis))[None, None]
    ratio = (
        crop_border(degradation.apply_degradation(grating, scale), 12).std()
        / crop_border(downsample_bicubic(grating, scale), 12).std()
    )
    assert ratio == pytest.approx(
        float(degradation.compute_frequency_response(torch.tensor(0.125), torch.tensor(0.1875))), abs=0.01
    )


@pytest.mark.parametrize(
    ("degradation", "covers"),
    [
        (Degradation.create_gaussian(blur=0.6, kernel_shape=0.75), lambda y, x: torch.hypot(y, x) < 1.2),
        (
            Degradation.create_gaussian(blur=3 / 12**0.5, across=0, kernel_shape=1),
            lambda y, x: (y == 0) & (x.abs() < 1.5),
        ),
    ],
    ids=["disc", "streak"],
)
def test_uniform_kernel_response_matches_its_fourier_transform(degradation, covers):
    axis = torch.arange(-200, 201) / 100
    y, x = axis[covers(axis[:, None], axis).nonzero()].T
    fy, fx = 5 / 3 * FY, 5 / 3 * FX
    summed = torch.cos(2 * torch.pi * (fy[..., None] * y + fx[..., None] * x)).mean(-1)
    assert (degradation.compute_blur_response(fy, fx) - summed).abs().max() < 0.03


def test_noise_std_depends_on_intensity():
    degradation = Degradation(noise_dark=0.01, noise_bright=0.05)
    for level in (0.2, 0.8):
        std = compute_luma(degradation.apply_degradation(torch.full((1, 3, 256, 256), level), 2)).std()
        assert std == pytest.approx((0.01**2 + level * (0.05**2 - 0.01**2)) ** 0.5, rel=0.05)


def test_wiener_filter_inverts_response_and_uncertainty_adds_variation():
    degradation, hr = Degradation.create_gaussian(blur=0.5, sharpen=1.5), GT_IMAGES["chelsea.png"]
    lq, ideal = degradation.apply_degradation(hr, 4), downsample_bicubic(hr, 4)
    assert (apply_wiener_filter(lq, degradation, 0) - ideal).std() < (lq - ideal).std() / 3
    assert_same(synthesize_lq(hr, degradation, 4, uncertainty=0), lq)
    assert 0 < (synthesize_lq(hr, degradation, 4, uncertainty=1) - lq).std() < 0.05


@pytest.mark.parametrize(
    ("degradation", "scale"),
    [
        (Degradation(), 4),
        (Degradation.create_gaussian(blur=0.7), 2),
        (Degradation.create_gaussian(blur=0.7), 3),
        (Degradation.create_gaussian(blur=0.7), 4),
        (Degradation.create_gaussian(sharpen=1), 4),
        (Degradation.create_gaussian(blur=0.55, sharpen=0.6, sharpen_radius=1.5, smoothing=2.2, noise=2 / 255), 4),
    ],
)
def test_estimator_recovers_frequency_response(tmp_path, degradation, scale):
    gt = degradation.compute_frequency_response(FY, FX)
    error = (estimate_from_simulation(tmp_path, degradation, scale).compute_frequency_response(FY, FX) - gt) / gt.clamp(
        min=1
    )
    assert error.abs().mean() < (0.03 if degradation == Degradation() else 0.13)


@pytest.mark.parametrize("angle", [0, 35, 120])
def test_estimator_recovers_blur_direction(tmp_path, angle):
    found = estimate_from_simulation(tmp_path, Degradation.create_gaussian(blur=0.9, across=0.25, angle=angle))
    along, across, direction = found.get_blur_axes()
    assert (along, across) == (pytest.approx(0.9, abs=0.15), pytest.approx(0.25, abs=0.15))
    assert (direction - angle + 90) % 180 - 90 == pytest.approx(0, abs=8)
    assert "degrees" in describe_degradation(found)


@pytest.mark.parametrize("evenness", [0, 1])
def test_estimator_distinguishes_motion_blur_from_gaussian(tmp_path, evenness):
    found = estimate_from_simulation(
        tmp_path, Degradation.create_gaussian(blur=0.95, across=0.15, angle=60, kernel_shape=evenness)
    )
    assert round(found.kernel_shape) == evenness
    assert ("shake" in describe_degradation(found)) == bool(evenness)


@pytest.mark.parametrize(
    ("take", "degradation"),
    [
        (
            lambda pipeline: pipeline.apply_uniform_kernel(lambda y, x: np.hypot(y, x) < 1.4).downsample_image(),
            Degradation.create_gaussian(0.7, kernel_shape=0.75),
        ),
        (lambda pipeline: pipeline.apply_blur(0.7).downsample_image().add_noise(2), Degradation.create_gaussian(0.7)),
    ],
    ids=["disc", "gaussian"],
)
def test_estimate_of_external_blur_is_within_expected_error(tmp_path, simulation, take, degradation):
    simulation.write_degraded_dataset((to_pixels(hr[0]) for hr in GT_IMAGES.values()), {"photos": take}, 4, tmp_path)
    # The pool's order decides which crops are read, and follows the files' bytes, which differ between encoders.
    regions = sorted(ImageCache(index_images(tmp_path / "photos"), 10).regions, key=lambda tile: tile.file.path)
    orders = list(permutations(regions))[::3]
    estimates = [
        estimate_degradation(RegionSampler(order).sample_patches(ESTIMATION_PATCH_COUNT, SAMPLE_SIZE)[1])[0]
        for order in orders
    ]
    assert np.mean([found.probability for found in estimates]) > 0.8
    for found in estimates:
        assert found.type == DegradationType.BLURRED
        assert found.degradation.get_blur_axes()[:2] == pytest.approx((0.7, 0.7), abs=0.1)
        assert compute_response_error(found.degradation, degradation) < 2 * found.error < 0.15


def test_sharp_text_is_unchanged_and_blurred_text_gains(tmp_path, simulation):
    degradations = {
        "ideal": lambda pipeline: pipeline.downsample_image(),
        "soft": lambda pipeline: pipeline.apply_blur(0.6).downsample_image(),
    }
    simulation.write_degraded_dataset(map(draw_text_page, range(4)), degradations, 4, tmp_path)
    assert_same(torch.load(sodasr_plugin.adapt(STARTER, "ideal", "a", iters=5).weights), torch.load(STARTER))
    before, after = sodasr_plugin.adapt(STARTER, "soft", "b", iters=40, test_pairs=("soft", "truth")).scores["psnr"]
    assert after > before + 1


def test_noise_estimate_is_bounded_by_flattest_regions(tmp_path):
    speckled = torch.full((8, 3, 64, 64), 0.5)
    speckled[..., :48, :] += torch.randn(8, 1, 48, 64) / 20
    assert all(
        255 * each.degradation.compute_noise_std(torch.tensor(0.5)) < 0.5 for each in estimate_degradation(speckled)
    )


def test_low_frequency_correction_keeps_texture_and_restores_color():
    gt = GT_IMAGES["chelsea.png"][..., :128, :128]
    corrected = correct_low_frequencies(0.9 * gt + 0.08, downsample_bicubic(gt, 4))
    assert (downsample_bicubic(corrected - gt, 16)).abs().max() < 0.004
    torch.testing.assert_close(
        extract_high_frequencies(corrected), 0.9 * extract_high_frequencies(gt), atol=0.004, rtol=0
    )


def test_back_projection_restores_contrast_without_noise():
    gt, soft = GT_IMAGES["chelsea.png"][..., :192, :192], Degradation.create_gaussian(blur=0.6)
    attenuate_strong_edges = (
        gt
        + 0.5 * (gt - apply_frequency_filter(gt, Degradation.create_gaussian(blur=6).compute_frequency_response))
        + 0.03
    ).clamp(0, 1)
    corrected = back_project_pseudo_labels(attenuate_strong_edges, soft.apply_seeded_degradation(gt, 4), soft, 0.1)
    assert (
        crop_border(downsample_bicubic(corrected - gt, 4), 4).std()
        < 0.35 * crop_border(downsample_bicubic(attenuate_strong_edges - gt, 4), 4).std()
    )
    assert measure_texture(corrected) == pytest.approx(measure_texture(attenuate_strong_edges), rel=0.05)
    noisy = Degradation.create_gaussian(blur=0.6, noise=6 / 255)
    lq = noisy.apply_seeded_degradation(gt, 4)
    assert (back_project_pseudo_labels(gt, lq, noisy, 0.1) - gt).std() < 0.25 * (
        lq - soft.apply_seeded_degradation(gt, 4)
    ).std()


def test_texture_loss_attenuates_only_strong_edges():
    noise, attenuate_strong_edges = torch.randn(1, 1, 64, 64) / 255, True
    loss, faint, strong = TextureLoss(), 0.5 + noise, 0.5 + 40 * noise
    assert loss(faint, faint, attenuate_strong_edges) == loss(strong, strong, False) == 0
    assert (
        loss(0.5 + 0.55 * 40 * noise, strong, attenuate_strong_edges)
        < 1e-6
        < loss(strong, strong, attenuate_strong_edges)
    )
    checkerboard = 0.5 + measure_texture(faint) * torch.tensor([[1.0, -1], [-1, 1]]).repeat(1, 1, 32, 32)
    assert loss(faint.flip(3), faint) < loss(checkerboard, faint) / 3
    assert loss(faint.flip(3).roll(1, 3), faint) < loss(0.5 + 0.7 * noise, faint)


@pytest.mark.parametrize("period", [2, 3, 4])
def test_grid_loss_measures_periodic_error_only(period):
    gt, cell = torch.rand(2, 3, 24 * period, 24 * period), torch.randn(period, period)
    loss, cell = GridLoss(period=period), cell - cell.mean()
    assert loss(gt + 0.1 + cell.repeat(24, 24), gt).item() == pytest.approx(cell.abs().mean().item(), rel=1e-4)
    assert loss(gt + torch.randn_like(gt), gt) < 0.11


def test_texture_synthesis_detection():
    network, hr = load_network(STARTER).network, GT_IMAGES["chelsea.png"][..., 60:220, 130:290]
    assert not detect_texture_synthesis(network, hr, 4) and not detect_texture_synthesis(
        lambda x: upsample_bicubic(x, 4), hr, 4
    )
    assert not detect_texture_synthesis(lambda x: network(x) + torch.randn(4, 4).repeat(40, 40) / 100, hr, 4)
    assert detect_texture_synthesis(lambda x: network(x) + torch.randn(160, 160) / 100, hr, 4)


def test_estimator_recovers_noise(tmp_path):
    found = estimate_from_simulation(tmp_path, Degradation.create_gaussian(noise=8 / 255))
    assert 255 * found.compute_noise_std(torch.tensor(0.4)) == pytest.approx(8 * 0.669, rel=0.2)
    assert 255 * found.noise_color == pytest.approx(8, rel=0.15)
    rising = Degradation(noise_dark=2 / 255, noise_bright=10 / 255)
    levels = torch.tensor([0.15, 0.7])
    assert estimate_from_simulation(tmp_path / "rising", rising).compute_noise_std(levels).tolist() == pytest.approx(
        rising.compute_noise_std(levels).tolist(), rel=0.25
    )


def test_estimator_works_on_one_image(tmp_path):
    found = estimate_from_simulation(tmp_path, Degradation.create_gaussian(blur=0.8), names=["astronaut.png"])
    assert found.get_blur_axes()[:2] == pytest.approx((0.8, 0.8), abs=0.2)


def compress_jpeg(image, **settings):
    image.save(file := io.BytesIO(), "JPEG", **settings)
    return Image.open(file)


@pytest.mark.parametrize("quality", [30, 60, 85, None])
@pytest.mark.parametrize(
    "change", [lambda x: x, lambda x: x[3:, 5:], lambda x: np.rot90(x[:-3, :-2])], ids=["whole", "cropped", "turned"]
)
def test_jpeg_quality_is_detected_from_pixels(quality, change):
    image = Image.open(LQ_DIRECTORY / "astronaut.png")
    found = jpeg.detect_jpeg_settings(
        to_tensor(change(np.array(compress_jpeg(image, quality=quality) if quality else image)))
    )
    assert (found and found.quality) == (pytest.approx(quality, abs=3) if quality else None)


@pytest.mark.parametrize("quality", [60, 92, None])
def test_jpeg_is_detected_in_clipped_text(quality):
    image = Image.new("RGB", (96, 96), "white")
    for row in range(8):
        ImageDraw.Draw(image).text((row - 8, 12 * row), "Sphinx of black quartz, judge my vow"[row:], "black")
    found = jpeg.detect_jpeg_settings(to_tensor(np.array(compress_jpeg(image, quality=quality) if quality else image)))
    assert (found and found.quality) == (pytest.approx(quality, abs=4) if quality else None)


def test_jpeg_with_other_tables_is_detected_from_pixels():
    image = compress_jpeg(Image.open(LQ_DIRECTORY / "astronaut.png"), qtables=[[13] * 64] * 2)
    assert 40 < jpeg.detect_jpeg_settings(to_tensor(np.array(image))).quality < 75


def test_header_tables_are_used_unless_pixels_show_coarser_ones():
    image = Image.open(LQ_DIRECTORY / "astronaut.png")
    file = compress_jpeg(image, quality="medium")
    file = compress_jpeg(image, qtables=file.quantization, subsampling=1)
    header, pixels = jpeg.JpegSettings.from_header(file), to_tensor(np.array(file))
    assert jpeg.detect_jpeg_settings(pixels, header) == header and header.subsampling == 1
    original = to_tensor(np.array(image))[None]
    assert (header.compress_images(original) - original).std() == pytest.approx(
        float((pixels - original).std()), rel=0.1
    )
    again = compress_jpeg(compress_jpeg(image, quality=50), quality=97)
    assert jpeg.detect_jpeg_settings(
        to_tensor(np.array(again)), jpeg.JpegSettings.from_header(again)
    ).quality == pytest.approx(50, abs=4)


def test_summary_reports_quality_range_of_rotated_jpegs(tmp_path):
    exif = Image.Exif()
    exif[0x0112], exif[0x0110] = 6, "Camera"
    for quality, path in zip((70, 80, 85, 90), sorted(LQ_DIRECTORY.iterdir()), strict=True):
        Image.open(path).crop((0, 0, 107, 69)).save(tmp_path / f"{quality}.jpg", quality=quality, exif=exif)
    assert "JPEG at quality 70 to 90" in sodasr_plugin.adapt(STARTER, tmp_path, "out", iters=1).summary()


@pytest.mark.parametrize("level", [0, 128, 255])
def test_constant_images_give_finite_estimates(level):
    for found in estimate_degradation(torch.full((16, 3, SAMPLE_SIZE, SAMPLE_SIZE), level / 255)):
        assert np.isfinite([value for value in vars(found.degradation).values() if value not in ((), None)]).all()


def test_source_without_domain_gap_is_unchanged(tmp_path):
    result = sodasr_plugin.adapt(STARTER, write_degraded_images(tmp_path / "ideal", Degradation()), "out", iters=30)
    assert_same(torch.load(result.weights), torch.load(STARTER))
    assert "already matches" in result.summary() and "already matches" in result.report.read_text(encoding="utf-8")


def test_images_without_detail_leave_source_unchanged(tmp_path):
    Image.linear_gradient("L").point(lambda level: 90 + level // 4).save(tmp_path / "sky.png")
    result = sodasr_plugin.adapt(STARTER, tmp_path, "out", iters=30)
    assert result.outcome.interpolation_weight == 0
    assert "too little detail" in result.summary()


def test_adaptation_gains_on_noisy_jpegs(tmp_path):
    for name, hr in GT_IMAGES.items():
        Image.fromarray(to_pixels(Degradation.create_gaussian(noise=10 / 255).apply_degradation(hr, 4)[0])).save(
            tmp_path / f"{name[:-4]}.jpg", quality=85
        )
    result = sodasr_plugin.adapt(STARTER, tmp_path, "out", iters=60, test_pairs=(tmp_path, GT_DIRECTORY))
    assert result.calibration.groups[0].plan.degradation.jpeg[0].quality == 85
    assert result.scores["psnr"][1] > result.scores["psnr"][0] + 0.5


@pytest.mark.parametrize(("rgb_noise", "quality"), [(0, 60), (0, 92), (5, 60), (10, 75)])
def test_noise_is_estimated_under_jpeg(tmp_path, simulation, rgb_noise, quality):
    pipelines = {"lq": lambda lq: lq.apply_blur(0.45).downsample_image().add_noise(rgb_noise).compress_jpeg(quality)}
    simulation.write_degraded_dataset((to_pixels(hr[0]) for hr in GT_IMAGES.values()), pipelines, 4, tmp_path)
    patches = ImageCache(index_images(tmp_path / "lq"), 10).sample_patches(192, SAMPLE_SIZE)[1]
    estimate = estimate_degradation(patches, (jpeg.JpegSettings.from_quality(quality),))[0].degradation
    expected = Degradation.create_gaussian(noise=rgb_noise).noise_dark
    assert 255 * estimate.compute_noise_std(patches.mean()) == pytest.approx(expected, abs=1, rel=0.3)


def test_dense_texture_is_not_estimated_as_noise():
    texture = 0.5 + 0.03 * torch.randn(40, 3, 32, 32)
    texture[:8, :, :16, :16] = 0.5
    assumed = Degradation(noise_dark=4 / 255, noise_bright=4 / 255)
    assert FlatRegionNoiseEstimator(texture[8:]).refine_noise(assumed).noise_std > 4 / 255
    assert FlatRegionNoiseEstimator(texture).refine_noise(assumed).noise_std < 1 / 255


def test_texture_in_highlights_does_not_raise_the_noise_estimate():
    scene = torch.linspace(0.2, 0.8, 60).view(-1, 1, 1, 1).repeat(1, 1, 32, 32)
    scene[30:, :, 6:] += 0.08 * torch.randn(30, 1, 26, 32)
    assumed = Degradation(noise_dark=12 / 255, noise_bright=12 / 255)
    estimate = FlatRegionNoiseEstimator(scene + 7 / 255 * torch.randn_like(scene)).refine_noise(assumed)
    assert estimate.noise_std < 9 / 255
