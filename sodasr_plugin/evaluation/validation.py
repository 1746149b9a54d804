"""Validation. The source model is scored first, so that every later score is logged with its change."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from sodasr_plugin.errors import LOG, SodaError
from sodasr_plugin.evaluation.scoring import Metric, Scores, average_scores, score_dataset
from sodasr_plugin.files import make_unique_name, write_atomically
from sodasr_plugin.inference.tiling import DEFAULT_TILE_SIZE, upscale_tensor
from sodasr_plugin.inference.wrapper import NetworkWrapper
from sodasr_plugin.media.image import DecodedImage, crop_center
from sodasr_plugin.media.writer import write_image
from sodasr_plugin.schema import ComponentConfig, Options

SCORES_FILE = "scores.json"
_TENSORBOARD_IMAGE_COUNT = 3
_TENSORBOARD_IMAGE_SIZE = 384


class ValOptions(Options):
    val_freq: PositiveInt = 10**9
    save_img: bool = False
    suffix: str | None = None
    pbar: bool = False
    tile: NonNegativeInt = Field(
        default=DEFAULT_TILE_SIZE, description="The tile size in LQ pixels; 0 disables tiling."
    )
    learners: bool = Field(default=True, description="Also scores the student and the EMA teacher.")
    metrics: dict[str, ComponentConfig] | None = Field(default=None, description="BasicSR's metrics, or the plugin's.")


class Validator:
    """Scores networks and writes `scores.json`. No score ever influences training."""

    def __init__(self, options: ValOptions, log_directory: Path | None, image_directory: Path | None) -> None:
        self.options = options
        self.metrics = {name: Metric(name, config) for name, config in (options.metrics or {}).items()}
        self.history: dict[str, dict[str, Scores]] = {}
        """Mean scores by dataset name, then by iteration or `source`."""
        self.scores_by_image: dict[str, dict[Path, Scores]] = {}
        """The latest scores of the `source` and of the `result`."""
        self._scores_path = log_directory / SCORES_FILE if log_directory else None
        self._image_directory = image_directory
        self._plotted_datasets: set[str] = set()
        self._scored_iterations: dict[str, int | str] = {}

    def load_earlier_scores(self, completed_iterations: int) -> None:
        """Keep what the resumed run had recorded up to `completed_iterations`."""
        if self._scores_path and self._scores_path.exists():
            self.history = {
                title: {key: row for key, row in rows.items() if not key.isdigit() or int(key) <= completed_iterations}
                for title, rows in json.loads(self._scores_path.read_bytes()).items()
            }

    def score_source_model(self, wrapper: NetworkWrapper, datasets: list[Any]) -> None:
        """Score every dataset. Raises `SodaError` if a metric needs ground truth and no dataset has any."""
        has_gt = any(len(dataset) and "gt" in dataset[0] for dataset in datasets)
        reference_metric = next((name for name, metric in self.metrics.items() if metric.requires_gt), None)
        if datasets and reference_metric and not has_gt:
            raise SodaError(f"val.metrics.{reference_metric} needs ground truth, and no validation set has any")
        for dataset in datasets:
            self.score_network(wrapper, dataset, "source", None, self.options.save_img)

    def has_scored(self, dataset: Any, iteration: int | str) -> bool:
        return self._scored_iterations.get(dataset.opt["name"]) == iteration

    def score_network(
        self,
        wrapper: NetworkWrapper,
        dataset: Any,
        iteration: int | str,
        tb_logger: Any,
        save_images: bool = False,
        suffix: str | None = None,
        role: str | None = None,
    ) -> Scores:
        """Score, log and record `wrapper`. `role` is `student` or `teacher`; only the adapted model has none."""
        name = dataset.opt["name"]
        file_names: set[str] = set()

        def save_output(path: Path, pixels: np.ndarray) -> None:
            file_name = make_unique_name(f"{path.stem}_{suffix or iteration}", ".png", file_names)
            if save_images and self._image_directory:
                write_image(self._image_directory / name / file_name, DecodedImage(pixels))
            if tb_logger and len(file_names) <= _TENSORBOARD_IMAGE_COUNT:
                crop = crop_center(pixels, _TENSORBOARD_IMAGE_SIZE)
                tb_logger.add_image(f"{name}/{len(file_names)}", crop, iteration, dataformats="HWC")

        by_image = score_dataset(
            lambda lq: upscale_tensor(wrapper, lq, self.options.tile),
            dataset,
            self.metrics,
            None if role else save_output,
        )
        scores, title = average_scores(by_image), f"{name}/{role}" if role else name
        self.scores_by_image["source" if iteration == "source" else role or "result"] = by_image
        self.history.setdefault(title, {})[str(iteration)] = scores
        self._scored_iterations[title] = iteration
        self._log_scores(name, title, iteration, scores, tb_logger)
        if self._scores_path:
            write_atomically(self._scores_path, json.dumps(_replace_non_finite(self.history), indent=1).encode())
        return scores

    def _log_scores(self, name: str, title: str, iteration: int | str, scores: Scores, tb_logger: Any) -> None:
        source_scores = {} if iteration == "source" else self.history.get(name, {}).get("source", {})
        if tb_logger and name not in self._plotted_datasets:
            self._plotted_datasets.add(name)
            for metric, value in source_scores.items():
                tb_logger.add_scalar(f"metrics/{name}/{metric}", value, 0)
        lines = [f"Validation {title}, {iteration if isinstance(iteration, str) else f'iteration {iteration}'}"]
        for metric, value in scores.items():
            lines.append(f"\t # {metric}: {value:.4f}")
            if metric in source_scores:
                change = value - source_scores[metric]
                lines[-1] += f"\tsource: {source_scores[metric]:.4f}\tchange: {change:+.4f}"
                if tb_logger:
                    tb_logger.add_scalar(f"metrics/{title}/{metric}", value, iteration)
                    tb_logger.add_scalar(f"change/{title}/{metric}", change, iteration)
        LOG.info("\n".join(lines))


def _replace_non_finite(value: Any) -> Any:
    """JSON has no infinity, which is the PSNR of identical images; it becomes null."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    return value if value is not None and math.isfinite(value) else None
