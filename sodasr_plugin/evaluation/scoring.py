"""Scoring an upscaling function on a dataset."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from basicsr.utils.registry import METRIC_REGISTRY
from torch import Tensor

from sodasr_plugin.errors import SodaError
from sodasr_plugin.media.image import to_pixels
from sodasr_plugin.schema import find_component, validate_arguments

Scores = dict[str, float]
UpscaleFunction = Callable[[Tensor], Tensor]
"""Upscales one (C, H, W) image."""

_MIN_SCORED_SIZE = 11
"""SSIM's window."""
_MIN_LPIPS_SIZE = 16


def get_standard_metrics(scale: int, names: Iterable[str] = ("psnr", "ssim")) -> dict[str, dict[str, Any]]:
    """Return the usual configs: PSNR and SSIM on the Y channel, with a border of `scale` pixels cropped."""
    on_y = {"crop_border": scale, "test_y_channel": True}
    settings = {"psnr": on_y, "ssim": on_y, "lpips": {"better": "lower"}, "dists": {"better": "lower"}, "texture": {}}
    return {name: {"type": f"calculate_{name}", **settings[name]} for name in names}  # type: ignore[dict-item]


class Metric:
    """One validated entry of `val.metrics`."""

    def __init__(self, name: str, config: Mapping[str, Any]) -> None:
        self.option_path = f"val.metrics.{name}"
        self.function = find_component(METRIC_REGISTRY, config, self.option_path)
        provided = {key: value for key, value in config.items() if key != "better"}
        # BasicSR's own take any keyword, so a misspelt one would silently change what is measured.
        self.arguments = validate_arguments(
            self.function, provided, self.option_path, self.function.__module__.startswith("basicsr.")
        )
        self.inputs = {"img", "img2", "lq", "device"} & inspect.signature(self.function).parameters.keys()
        self.requires_gt = "img2" in self.inputs

    def __call__(self, inputs: Mapping[str, Any]) -> float:
        border, (height, width) = self.arguments.get("crop_border", 0), inputs["img"].shape[:2]
        if not isinstance(border, int) or border < 0 or (border and min(height, width) - 2 * border < _MIN_SCORED_SIZE):
            raise SodaError(
                f"{self.option_path}.crop_border: {border} leaves too little of an image of {width}x{height}"
            )
        if self.function.__name__ == "calculate_lpips" and min(height, width) - 2 * border < _MIN_LPIPS_SIZE:
            raise SodaError(f"{self.option_path}: LPIPS needs {_MIN_LPIPS_SIZE} pixels per side, not {width}x{height}")
        return float(self.function(**{name: inputs[name] for name in self.inputs} | self.arguments))


def score_dataset(
    upscale: UpscaleFunction,
    dataset: Any,
    metrics: Mapping[str, Metric],
    on_output: Callable[[Path, np.ndarray], None] | None = None,
) -> dict[Path, Scores]:
    """Return each image's scores. `on_output` is called with every output."""
    scores = {}
    for index in range(len(dataset)):
        item = dataset[index]
        output, path = upscale(item["lq"]), Path(item["lq_path"])
        rgb = {"img": to_pixels(output), "lq": to_pixels(item["lq"])}
        rgb |= {"img2": to_pixels(item["gt"])} if "gt" in item else {}
        if on_output:
            on_output(path, rgb["img"])
        inputs = {name: np.ascontiguousarray(pixels[..., ::-1]) for name, pixels in rgb.items()}
        allowed = {name: metric for name, metric in metrics.items() if "gt" in item or not metric.requires_gt}
        scores[path] = {name: metric(inputs | {"device": str(output.device)}) for name, metric in allowed.items()}
    return scores


def average_scores(scores: Mapping[Path, Scores]) -> Scores:
    return {name: float(np.mean([each[name] for each in scores.values()])) for name in next(iter(scores.values()), {})}
