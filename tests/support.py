"""Shared test helpers: small trained networks, options, and ways to run them."""

import copy
import os
import subprocess
import sys
from functools import cache
from html.parser import HTMLParser
from pathlib import Path

import torch
from basicsr.archs import build_network
from basicsr.data import build_dataset
from basicsr.models import build_model
from torch.utils.data import default_collate

from sodasr_plugin.data.datasets import SampleKey
from sodasr_plugin.files import ASSETS
from sodasr_plugin.launch import script
from sodasr_plugin.launch.prepare import prepare_options
from sodasr_plugin.media.image import DecodedImage, to_pixels, to_tensor
from sodasr_plugin.media.reader import ImageFile
from sodasr_plugin.media.writer import write_image
from sodasr_plugin.networks.modes import make_trainable
from sodasr_plugin.networks.properties import detect_network_properties, get_reference_pair
from sodasr_plugin.options_file import dump_options, read_options, set_option

ROOT = Path(__file__).parents[1]
LQ_DIRECTORY, GT_DIRECTORY = ROOT / "examples/photos", ROOT / "examples/truth"
STARTER = ROOT / "examples/starter_rcan_x4.pth"
BENCH = ROOT.parent / "shared/bench"
SODASR = [sys.executable, "-m", "sodasr_plugin"]

DEFAULT_PRESET = {
    f"train.{key}": value for key, value in read_options(ASSETS / "preset_default.yml")["train"].items()
} | {"train.low_freq_opt": None}
PAPER_PARTS = {
    "network_wat": {"type": "WATArch"},
    "train.teacher": {"views": 2, "uncertainty": "auto", "passes": 2},
    "train.high_freq_opt": {"loss_weight": 0.005},
}


def make_arch_config(name, scale=4, channels=3, **changes):
    """Return the `network_g` config of a very small network."""
    ends = {"num_in_ch": channels, "num_out_ch": channels}
    if name.startswith("SwinIR"):
        block = {
            "in_chans": channels,
            "img_size": 16,
            "embed_dim": 12,
            "depths": [2],
            "num_heads": [2],
            "window_size": 4,
        }
        block |= {"mlp_ratio": 2, "upscale": scale, "upsampler": name.partition(" ")[2]}
    else:
        block = (
            ends
            | {
                "EDSR": {"num_feat": 8, "num_block": 2, "upscale": scale},
                "RCAN": {"num_feat": 8, "num_group": 2, "num_block": 1, "squeeze_factor": 4, "upscale": scale},
                "RRDBNet": {"num_feat": 8, "num_block": 1, "num_grow_ch": 4, "scale": scale},
                "MSRResNet": {"num_feat": 8, "num_block": 1, "upscale": scale},
                "SRVGGNetCompact": {"num_feat": 8, "num_conv": 1, "upscale": scale},
                "ECBSR": {"num_block": 1, "num_channel": 8, "with_idt": False, "act_type": "prelu", "scale": scale},
            }[name]
        )
    return {"type": name.partition(" ")[0], **block, **changes}


def train_network(network, steps=120, lr=5e-3):
    """Train just long enough that the network upscales the reference image."""
    properties = detect_network_properties(network.eval())
    make_trainable(network, properties)
    lq, gt = get_reference_pair(properties)
    lq, gt = lq[..., :24, :24], gt[..., : 24 * properties.scale, : 24 * properties.scale]
    optimizer = torch.optim.Adam(network.parameters(), lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        (network(lq.clone()) - gt).abs().mean().backward()
        optimizer.step()
        schedule.step()
    return network.eval()


def build_seeded_network(block):
    torch.manual_seed(0)
    return build_network(block).eval()


@cache
def _train_cached_network(frozen):
    return train_network(build_seeded_network(dict(frozen)))


def get_trained_network(block):
    frozen = tuple((key, tuple(value) if isinstance(value, list) else value) for key, value in block.items())
    return copy.deepcopy(_train_cached_network(frozen))


def save_checkpoint(network, path):
    torch.save({"params": network.state_dict()}, path)
    return path


def save_nearest_neighbor_network(path):
    """SRVGGNetCompact adds its output to a nearest-neighbor upsampling, here x2."""
    network = build_seeded_network(make_arch_config("SRVGGNetCompact", scale=2))
    torch.nn.init.zeros_(network.body[-1].weight)
    torch.nn.init.zeros_(network.body[-1].bias)
    return save_checkpoint(network, path)


def make_options(directory, block=None, network=None, **changes):
    """A run of a few steps with the default losses. `changes` are by dotted key."""
    block = block or make_arch_config("RCAN")
    network = network or get_trained_network(block)
    opt = {
        "name": "run",
        "model_type": "SODAModel",
        "scale": block.get("upscale", block.get("scale")),
        "num_gpu": 0,
        "manual_seed": 0,
        "precision": "fp32",
        "datasets": {
            "train": {
                "type": "UnlabeledImageDataset",
                "dataroot_lq": str(LQ_DIRECTORY),
                "lq_size": 16,
                "batch_size_per_gpu": 4,
            }
        },
        "network_g": block,
        "path": {
            "pretrain_network_g": str(save_checkpoint(network, directory / "source.pth")),
            "experiments_root": str(directory),
        },
        "train": {
            "total_iter": 4,
            "camera": {"known": {"blur": 0.6, "noise": 2}, "strength": 1, "doubt": 0.5},
            "teacher": {"views": 2},
            "pixel_opt": {},
            "low_freq_opt": {},
            "cross_scale_opt": {},
        },
        "logger": {"print_freq": 1, "save_checkpoint_freq": 1000, "use_tb_logger": False},
    }
    for key, value in copy.deepcopy(changes).items():
        set_option(opt, key, value)
    return opt


def write_options(opt, path):
    path.write_bytes(dump_options(opt))
    return path


def run_training(opt, directory, *arguments):
    """BasicSR's loop, in this process."""
    script.run_script(["-opt", str(write_options(opt, directory / "run.yml")), *arguments], is_train=True)


def build_soda_model(opt):
    return build_model(prepare_options(copy.deepcopy(opt), True, "none", False))


def get_batch(model, step):
    dataset = build_dataset(model.opt["datasets"]["train"])
    size = dataset.options.batch_size_per_gpu
    return default_collate([dataset[SampleKey(0, step * size + index)] for index in range(size)])


def run_steps(model, steps):
    for step in steps:
        model.update_learning_rate(step)
        model.feed_data(get_batch(model, step))
        model.optimize_parameters(step)


def make_environment(**extra):
    return {**os.environ, "OMP_NUM_THREADS": "1", **extra}


def run_command(command, cwd, check=True, **env):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=make_environment(**env), capture_output=True, text=True, timeout=300
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def load_gt_images():
    return {
        path.name: to_tensor(ImageFile.from_path(path).decode_image().pixels)[None]
        for path in sorted(GT_DIRECTORY.iterdir())
    }


def write_degraded_images(directory, degradation, scale=4, images=None):
    """Write the demo's ground truth, or other `images` by name, after `degradation`."""
    for name, hr in (images or load_gt_images()).items():
        write_image(directory / name, DecodedImage(to_pixels(degradation.apply_degradation(hr, scale)[0])))
    return directory


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def load_state_networks(directory, step):
    return torch.load(directory / f"run/training_states/{step}.state")["networks"]
