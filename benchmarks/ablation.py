"""Ablate the components of a preset: `python benchmarks/ablation.py TASKS.yml [--of RECIPE] --only TEXT ...`."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from gain import run_task
from tasks import select_tasks

from sodasr_plugin.options_file import parse_override, read_options

_SHIPPED = read_options(Path(__file__).parents[1] / "options/soda_rcan.yml")
_FULL = {"network_wat": _SHIPPED["network_wat"]} | {
    f"train.{key}": block for key, block in _SHIPPED["train"].items() if key != "total_iter"
}
_PERCEPTUAL = "train.perceptual_opt={loss_weight: 0.002, vgg_type: vgg16}"
_BARE = ["network_wat=null", "network_d=null", "train.high_freq_opt=null", "train.perceptual_opt=null"]
_BARE += ["train.teacher={views: 1, uncertainty: none}"]


def _parse_overrides(*overrides: str) -> dict[str, Any]:
    return dict(map(parse_override, overrides))


VARIANTS = {
    "default": {
        "As it is": {},
        "The recipe of options/soda_rcan.yml": _FULL,
        "Adam for SOAP": _parse_overrides("train.optim_g.type=Adam"),
        "No pairs from the teacher's labels": _parse_overrides("train.teacher.scenes=false"),
        "A teacher that stays the source": _parse_overrides("train.teacher.weights=source"),
    },
    "paper": {
        "As it is": {},
        "Only the EMA teacher, one view, Eq. 8 and Eq. 9": _parse_overrides(*_BARE),
        "Without Eq. 9": _parse_overrides("train.low_freq_opt=null"),
    },
    "crisp": {
        "As it is": {},
        "With Eq. 10-11 and the perceptual loss": _parse_overrides(
            "train.high_freq_opt={loss_weight: 0.005}", _PERCEPTUAL
        ),
        "With an EMA teacher, two views and Eq. 8": _parse_overrides(
            "train.teacher.weights=ema", "train.teacher.turn=true", "train.teacher.views=2", "train.pixel_opt={}"
        ),
        "With a discriminator at the output's scale": _parse_overrides("train.gan_opt={loss_weight: 0.005}"),
    },
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "default": {"metrics": ["psnr"]},
    "paper": {"metrics": ["psnr"], "recipe": "paper"},
    "crisp": {"metrics": ["psnr", "lpips", "dists", "texture"], "protocol": "centres", "look": "crisp"},
}


def format_cell(row: dict[str, Any]) -> str:
    """Return the change in PSNR, and the relative change in any other metric."""
    others = (f"{name} {row[name][1] / row[name][0] - 1:+.1%}" for name in ("lpips", "dists", "texture") if name in row)
    return ", ".join([f"{row['psnr'][1] - row['psnr'][0]:+.2f} dB", *others])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--of", choices=list(VARIANTS), default="default")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT")
    parser.add_argument("--iters", type=int)
    parser.add_argument("--variants", nargs="+", default=[""], metavar="TEXT", help="those whose name holds any")
    args = parser.parse_args()
    tasks = [task for _, task in select_tasks(args.tasks, args.only)]
    print(f"| Change | {' | '.join(task.name for task in tasks)} |\n|---{'|--:' * len(tasks)}|")
    for name, changes in VARIANTS[args.of].items():
        if any(text in name for text in args.variants):
            cells = []
            for task in tasks:
                with tempfile.TemporaryDirectory() as scratch:
                    changed = task.model_copy(update={"set": changes | (task.set or {})})
                    cells.append(
                        format_cell(run_task(changed, Path(scratch), iters=args.iters, **_SETTINGS[args.of])[0])
                    )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
