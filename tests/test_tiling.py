from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BENCH, GT_DIRECTORY, LQ_DIRECTORY, STARTER, build_seeded_network, make_arch_config

from sodasr_plugin.data.datasets import PairedPhotoDataset
from sodasr_plugin.evaluation.scoring import Metric, average_scores, get_standard_metrics, score_dataset
from sodasr_plugin.image_ops import compute_psnr
from sodasr_plugin.inference.tiling import iterate_output_tiles, upscale_tensor
from sodasr_plugin.inference.wrapper import NetworkWrapper
from sodasr_plugin.media.image import to_tensor
from sodasr_plugin.media.reader import ImageFile
from sodasr_plugin.networks.loader import load_network
from sodasr_plugin.networks.properties import detect_network_properties


def wrap_checkpoint(path):
    source = load_network(path)
    return NetworkWrapper(source.network, source.properties, "fp32")


@pytest.mark.parametrize(
    "block",
    [make_arch_config("MSRResNet", 3), make_arch_config("SwinIR pixelshuffledirect", 2, window_size=3, img_size=12)],
)
def test_tiled_output_matches_whole_image(block):
    network = build_seeded_network(block)
    wrapper = NetworkWrapper(network, detect_network_properties(network), "fp32")

    @given(st.integers(1, 130), st.integers(1, 130), st.integers(1, 60))
    def check_property(height, width, tile):
        image = torch.rand(3, height, width)
        tiled = upscale_tensor(wrapper, image, tile)
        assert tiled.shape == (3, height * block["upscale"], width * block["upscale"])
        torch.testing.assert_close(tiled, upscale_tensor(wrapper, image, 0), atol=1e-4, rtol=0)

    check_property()


def test_odd_sizes_on_a_network_that_unshuffles():
    network = build_seeded_network(make_arch_config("RRDBNet", 2))
    assert upscale_tensor(
        NetworkWrapper(network, detect_network_properties(network)), torch.rand(3, 71, 33), 32
    ).shape == (3, 142, 66)


def test_tiles_share_their_global_averages():
    wrapper, image = (
        wrap_checkpoint(STARTER),
        to_tensor(ImageFile.from_path(GT_DIRECTORY / "astronaut.png").decode_image().pixels),
    )
    whole = upscale_tensor(wrapper, image[:, :200, :200], 0)
    assert compute_psnr(upscale_tensor(wrapper, image[:, :200, :200], 64), whole) > 75
    assert (
        compute_psnr(
            upscale_tensor(wrapper, image[:, :300, :300], 128), upscale_tensor(wrapper, image[:, :300, :300], 0)
        )
        > 55
    )
    assert torch.equal(upscale_tensor(wrapper, image[:, :200, :200], 0), whole)


@pytest.mark.parametrize(
    ("checkpoint", "lq", "gt"),
    [
        (STARTER, LQ_DIRECTORY, GT_DIRECTORY),
        *(
            (BENCH / f"sources/{name}_panasonic.pth", BENCH / "photos/sony/lr", BENCH / "photos/sony/hr")
            for name in ("rcan", "swinir")
        ),
    ],
)
def test_tiling_costs_under_two_hundredths_of_a_decibel(checkpoint, lq, gt):
    if not checkpoint.exists():
        pytest.skip("needs the camera benchmark")
    pairs = PairedPhotoDataset({"dataroot_lq": lq, "dataroot_gt": gt, "scale": 4})
    metrics = {"psnr": Metric("psnr", get_standard_metrics(4)["psnr"])}
    whole, tiled = (
        average_scores(
            score_dataset(partial(upscale_tensor, wrap_checkpoint(checkpoint), tile_size=tile), pairs, metrics)
        )["psnr"]
        for tile in (0, 64)
    )
    assert tiled == pytest.approx(whole, abs=0.02)
    assert lq == LQ_DIRECTORY or checkpoint.stem != "rcan_panasonic" or whole == pytest.approx(32.24, abs=0.02)


def test_wrapping_and_tiling_change_nothing_in_the_network():
    source = load_network(STARTER)

    def capture_state():
        return [weight.stride() for weight in source.network.parameters()], [
            set(vars(m)) for m in source.network.modules()
        ]

    before, image = capture_state(), torch.rand(3, 90, 90)
    for _ in iterate_output_tiles(
        NetworkWrapper(source.network, source.properties),
        lambda r, c: image[:, r, c],
        lambda r, c: torch.zeros(3, 360, 360)[:, r, c],
        (90, 90),
        32,
    ):
        assert capture_state() == before


def test_panorama_tiles_are_bounded_in_width():
    network, image = build_seeded_network(make_arch_config("SRVGGNetCompact", 2)), torch.rand(3, 40, 3000)
    output = torch.zeros(3, 80, 6000)
    made = iterate_output_tiles(
        NetworkWrapper(network, detect_network_properties(network)),
        lambda r, c: image[:, r, c],
        lambda r, c: output[:, r, c],
        (40, 3000),
        100,
    )
    assert max(output_tile.pixels.shape[2] for output_tile in made) <= 2 * (100 + 32)
