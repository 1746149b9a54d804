"""Time one training step against the published procedure: `python benchmarks/speed_step.py [NETWORK ...]`.

All implementations use the same batch shape, and are interleaved so that timing noise affects them equally.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import torch
from basicsr.archs import build_network
from basicsr.models import build_model
from published import PublishedStep

from sodasr_plugin.commands.presets import Recipe, build_preset_options
from sodasr_plugin.devices import disable_heap_trimming
from sodasr_plugin.launch.loaders import build_loaders
from sodasr_plugin.launch.prepare import prepare_options
from sodasr_plugin.networks.loader import load_network
from sodasr_plugin.options_file import read_options, set_option

ROOT = Path(__file__).parents[1]
NETWORKS = {  # The options file that describes it, the patch and the batch.
    "small-rcan": ("soda_rcan.yml", 24, 4),
    "edsr-baseline": ("soda_edsr.yml", 48, 4),
    "swinir-light": ("soda_swinir.yml", 48, 4),
    "rcan": ("paper/soda_rcan.yml", 48, 4),
    "swinir": ("paper/soda_swinir.yml", 48, 4),
}
Step = Callable[[], None]


def make_step_function(model: Any, batches: Callable[[], dict]) -> Step:
    steps = count(1)

    def step() -> None:
        model.feed_data(batches())
        model.optimize_parameters(next(steps))

    return step


def make_plugin_step(
    checkpoint: Path, block: dict | None, lq: Path, recipe: Recipe, device: torch.device, changes: dict
) -> Step:
    """Return a step of `sodasr adapt`, including data loading."""
    options = build_preset_options(load_network(checkpoint, block), None, lq, recipe, device)
    for key, value in {"train.total_iter": 10**5, "train.camera.strength": 0.9, **changes}.items():
        set_option(options, key, value)
    opt = prepare_options(options, True, "none", False)
    model = build_model(opt)
    return make_step_function(model, iter(build_loaders(opt, model.resources, 0)[0]).__next__)


def make_supervised_step(block: dict, device: torch.device, batch: dict) -> Step:
    train = {"optim_g": {"type": "Adam", "lr": 1e-4}, "pixel_opt": {"type": "L1Loss"}, "ema_decay": 0.999}
    train["scheduler"] = {"type": "MultiStepLR", "milestones": []}
    opt = {"model_type": "SRModel", "num_gpu": int(device.type == "cuda"), "is_train": True, "dist": False}
    return make_step_function(build_model(opt | {"network_g": block, "path": {}, "train": train}), lambda: batch)


def time_interleaved(steps: dict[str, Step], rounds: int, seconds: float = 1) -> dict[str, float]:
    """Return each median step time over `rounds` rounds of at least `seconds`, after a warm-up round."""

    def time_round(step: Step) -> float:
        start, done = time.perf_counter(), 0
        while not done or time.perf_counter() - start < seconds:
            step()
            done += 1
            if torch.cuda.is_available():
                torch.cuda.synchronize()
        return (time.perf_counter() - start) / done

    turns = [{name: time_round(step) for name, step in steps.items()} for _ in range(rounds + 1)][1:]
    return {name: median(times[name] for times in turns) for name in steps}


def measure_network(name: str, device: torch.device, rounds: int, paper: bool) -> str:
    file, patch, size = NETWORKS[name]
    block = read_options(ROOT / "options" / file)["network_g"]
    paper = paper and block["type"] != "EDSR"  # It has nothing for Gumbel noise to act on, so 8 passes would do.
    batch = {
        "lq": torch.rand(size, 3, patch, patch, device=device),
        "gt": torch.rand(size, 3, 4 * patch, 4 * patch, device=device),
    }
    shape = {"datasets.train.lq_size": patch, "datasets.train.batch_size_per_gpu": size}
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = ROOT / "examples/starter_rcan_x4.pth"
        if name != "small-rcan":  # Untrained weights cost the same to run.
            torch.save(build_network(block).state_dict(), checkpoint := Path(directory, "untrained.pth"))
        step_arguments = (checkpoint, block, ROOT / "examples/photos")
        core = PublishedStep(block, device, every_part=False)
        steps = {
            "core": lambda: core(batch["lq"]),
            "default": make_plugin_step(*step_arguments, "default", device, shape),
        }
        steps["supervised"] = make_supervised_step(block, device, batch)
        if paper:
            whole = PublishedStep(block, device, every_part=True)
            steps |= {
                "whole": lambda: whole(batch["lq"]),
                "paper": make_plugin_step(*step_arguments, "paper", device, shape | {"train.teacher.passes": 5}),
            }
        ms = {key: 1000 * value for key, value in time_interleaved(steps, rounds).items()}
    cells = [f"{name}, {size} x {patch} px", f"{ms['supervised']:.0f}", f"{ms['core']:.0f}", f"{ms['default']:.0f}"]
    cells += (
        [f"{ms['whole']:.0f}", f"{ms['paper']:.0f}", f"**{ms['whole'] / ms['paper']:.1f}x**"] if paper else [""] * 3
    )
    return f"| {' | '.join(cells)} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "networks",
        nargs="*",
        metavar="NETWORK",
        help=f"of {', '.join(NETWORKS)}; the last two on a GPU only by default",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--no-paper", dest="paper", action="store_false", help="skip the paper's recipe, which needs VGG-16"
    )
    args = parser.parse_args(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.benchmark = True  # As BasicSR's script sets it.
    disable_heap_trimming()  # As the command line does.
    logging.getLogger("basicsr").disabled = True
    print("| ms a step | SRModel | Published, core | Default | Published, whole | Paper's | Speed-up |")
    print("|---" + "|--:" * 6 + "|")
    for name in args.networks or list(NETWORKS)[: None if device.type == "cuda" else 3]:
        print(measure_network(name, device, args.rounds, args.paper), flush=True)


if __name__ == "__main__":
    main()
