"""Run adaptation tasks through `sodasr adapt` and tabulate what each gains.

    python benchmarks/gain.py TASKS.yml [--recipe paper] [--set KEY=VALUE ...] [--out table.md]

docs/research.md describes the tasks file. Adaptation never receives the ground truth path.
"""

import argparse
import csv
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from baselines import BASELINES
from tasks import Protocol, Task, build_upscale_function, load_paired_dataset, score_function, select_tasks

import sodasr_plugin
from sodasr_plugin.errors import SodaError
from sodasr_plugin.evaluation.scoring import Scores, average_scores
from sodasr_plugin.options_file import parse_override

DIGITS = {"psnr": 2, "ssim": 4, "lpips": 4, "dists": 4, "texture": 2, "dino": 4}
ScoresByImage = dict[Path, Scores]


def run_task(
    task: Task,
    out: Path,
    metrics: list[str],
    protocol: Protocol = "whole",
    baselines: tuple[str, ...] = (),
    **settings: Any,
) -> tuple[dict[str, Any], dict[str, ScoresByImage]]:
    """Return the task's table row, and each method's scores by image. `settings` are for `adapt`."""
    source = task.load_checkpoint()
    scale, dataset = source.properties.scale, load_paired_dataset(task.lr, task.hr, source.properties.scale)

    def score_method(upscale: Callable) -> ScoresByImage:
        return score_function(upscale, dataset, scale, metrics, protocol)

    methods = {"source": score_method(build_upscale_function(source))}
    before = _compute_means(methods["source"])
    if task.source_psnr and protocol == "whole" and abs(before["psnr"] - task.source_psnr) > 0.02:
        raise SodaError(
            f"{task.name}: the source scores {before['psnr']:.2f} dB, and the tasks file says {task.source_psnr}"
        )
    overrides = dict(map(parse_override, settings.pop("overrides", ()))) | (task.set or {})
    started = time.monotonic()
    result = sodasr_plugin.adapt(
        task.source,
        task.train_lr or task.lr,
        out,
        network=task.network,
        arch=task.arch,
        overrides=overrides,
        **settings,
    )
    row = {
        "task": task.name,
        "steps": result.steps,
        "seconds": time.monotonic() - started,
        "strength": result.outcome.interpolation_weight,
    }
    adapted = task.model_copy(update={"network": None}) if settings.get("fast") else task
    methods["adapted"] = score_method(build_upscale_function(adapted.load_checkpoint(result.weights)))
    row |= {metric: (before[metric], value) for metric, value in _compute_means(methods["adapted"]).items()}
    for name in baselines:
        started = time.monotonic()
        methods[name] = score_method(BASELINES[name](task, source, dataset))
        row[name] = (average_scores(methods[name])["psnr"] - before["psnr"], time.monotonic() - started)
    return row, methods


def _compute_means(scores: ScoresByImage) -> Scores:
    """Texture is divided by the ground truth's."""
    means = average_scores(scores)
    if "texture" in means:
        means["texture"] /= means.pop("true_texture")
    return means


def format_table(rows: list[dict[str, Any]]) -> Iterator[str]:
    """Markdown: each task's source score and change, then each group's means."""
    metrics, baselines = ([name for name in names if name in rows[0]] for names in (DIGITS, BASELINES))

    def format_line(name: str, members: list[dict[str, Any]]) -> str:
        cells = [name]
        for metric in metrics:
            before, after = (fmean(row[metric][index] for row in members) for index in (0, 1))
            cells += [f"{before:.{DIGITS[metric]}f}", f"{after - before:+.{DIGITS[metric]}f}"]
        cells.append(f"{fmean(row['seconds'] for row in members):.0f}")
        for baseline in baselines:
            gain, seconds = (fmean(row[baseline][index] for row in members) for index in (0, 1))
            cells += [f"{gain:+.2f}", f"{seconds:.0f}"]
        return f"| {' | '.join(cells)} |"

    heads = [*(f"{metric.upper()} | change" for metric in metrics), "Seconds", *(f"{b} | seconds" for b in baselines)]
    yield f"| Task | {' | '.join(heads)} |"
    yield "|---" + "|--:" * (2 * len(metrics + baselines) + 1) + "|"
    for group in dict.fromkeys(row["group"] for row in rows):
        members = [row for row in rows if row["group"] == group]
        yield from (format_line(row["task"], [row]) for row in members)
        yield format_line(f"**{group.replace('_', ' ')}**", members)


def list_image_rows(group: str, task: Task, methods: dict[str, ScoresByImage]) -> list[dict[str, Any]]:
    return [
        {"group": group, "task": task.name, "method": method, "photo": path.name, **scores}
        for method, images in methods.items()
        for path, scores in images.items()
    ]


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    """Prefix an apostrophe to a name that a spreadsheet would parse as a formula."""
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for row in rows:
            writer.writerow({k: f"'{v}" if isinstance(v, str) and v[:1] in "=+-@" else v for k, v in row.items()})


def parse_arguments(argv: list[str] | None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--recipe", choices=["default", "paper"], default="default")
    parser.add_argument("--look", choices=["auto", "faithful", "crisp"], default="auto")
    parser.add_argument("--fast", action="store_true")
    parser.add_argument("--student", metavar="NAME_OR_FILE")
    parser.add_argument("--iters", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--arch", type=lambda text: Path(text).absolute(), metavar="FILE.py")
    parser.add_argument(
        "--metrics", nargs="+", choices=list(DIGITS), default=[name for name in DIGITS if name != "dino"]
    )
    parser.add_argument("--no-lpips", action="store_true", help="skip LPIPS and DISTS, and their download")
    parser.add_argument(
        "--protocol", choices=["whole", "centres"], default="whole", help="what of the photos is scored"
    )
    parser.add_argument("--baselines", nargs="+", choices=list(BASELINES), default=[], help="also run these")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="tasks whose group or name holds any of these"
    )
    parser.add_argument("--keep", type=Path, help="keep each task's directory, with its report, under this one")
    parser.add_argument(
        "--out", type=Path, help="also write the table here, with a .json and each photo's scores in a .csv"
    )
    settings = vars(parser.parse_args(argv))
    skipped = ("lpips", "dists") if settings.pop("no_lpips") else ()
    return settings | {
        "metrics": [name for name in DIGITS if name in ("psnr", *settings["metrics"]) and name not in skipped]
    }


def main(argv: list[str] | None = None) -> None:
    settings = parse_arguments(argv)
    path, only, arch, keep_directory, out = (settings.pop(name) for name in ("tasks", "only", "arch", "keep", "out"))
    rows, image_rows = [], []
    for index, (group, task) in enumerate(select_tasks(path, only, arch)):
        with tempfile.TemporaryDirectory() as scratch:
            row, methods = run_task(task, (keep_directory or Path(scratch)) / f"{index}_{group}", **settings)
        rows.append({"group": group, **row})
        image_rows += list_image_rows(group, task, methods)
        gain = row["psnr"][1] - row["psnr"][0]
        print(f"{task.name}: {gain:+.2f} dB at strength {row['strength']:.2f}", file=sys.stderr, flush=True)
        if out:
            out.write_text("\n".join(format_table(rows)) + "\n", encoding="utf-8")
            out.with_suffix(".json").write_text(json.dumps(rows, indent=1))
            write_csv(out.with_suffix(".csv"), image_rows)
    print("\n".join(format_table(rows)))


if __name__ == "__main__":
    try:
        main()
    except SodaError as error:
        sys.exit(f"error: {error}")
