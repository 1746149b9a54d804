"""Writing a complete, commented options file, and reading the files that earlier releases generated."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sodasr_plugin.data.datasets import DatasetOptions
from sodasr_plugin.options_file import dump_options, get_option, read_options, set_option
from sodasr_plugin.schema import Options, parse_value
from sodasr_plugin.training.loss_config import LOSS_OPTIONS
from sodasr_plugin.training.options import RunOptions

GENERATED_HEADER = b"# Written by `sodasr adapt`"
OPTIONS_HEADER = GENERATED_HEADER + b" (options format 2). Run it with: python basicsr/train.py -opt FILE\n"
_FORMAT_1_HEADER = GENERATED_HEADER + b". To repeat the run"
_FORMAT_1_MIN_WEIGHT = 0.05
_REAL_LQ_LOSS_KEYS = tuple(
    key for key in LOSS_OPTIONS if "pair" not in key and key not in ("cross_scale_opt", "grid_opt")
)


def read_run_options(path: Path) -> dict[str, Any]:
    """Read an options file. One that `adapt` or `enhance` generated before 0.3.0 is migrated."""
    options = read_options(path)
    if path.expanduser().read_bytes().startswith(_FORMAT_1_HEADER):
        _migrate_loss_weights(options)
    return options


def _migrate_loss_weights(options: dict[str, Any]) -> None:
    """In format 1, losses on real LQ were scaled by a factor of at least `least_weight` if there were pair losses."""
    train = options.get("train") or {}
    min_weight = (train.get("teacher") or {}).get("least_weight", _FORMAT_1_MIN_WEIGHT)
    if train.get("cross_scale_opt") is None or min_weight == 1:
        return
    set_option(options, "train.teacher.least_weight", min_weight)
    for key in (*_REAL_LQ_LOSS_KEYS, "cross_scale_opt"):
        if train.get(key) is None:
            continue
        weight = train[key].get("loss_weight", 1)
        if key in ("pixel_opt", "cross_scale_opt") and weight == 1:
            train[key]["loss_weight"] = "auto"
        elif key != "cross_scale_opt":
            train[key]["loss_weight"] = weight * min_weight


def dump_commented_options(options: dict[str, Any]) -> bytes:
    """Return `options` as YAML, with every documented option, its default and its description."""
    return OPTIONS_HEADER + "".join(_format_fields(parse_value(RunOptions, options), options, "")).encode()


def _format_fields(model: Options, provided: Any, indent: str) -> Iterator[str]:
    for key, field in type(model).model_fields.items():
        value, provided_value = getattr(model, key), get_option(provided, key)
        if not (field.description or isinstance(value, Options) or provided_value is not None):
            continue
        for line in textwrap.wrap(field.description or "", 100):
            yield f"{indent}# {line}\n"
        if key == "io_backend":
            continue
        if isinstance(value, Options):
            yield f"{indent}{key}:\n"
            yield from _format_fields(value, provided_value, f"{indent}  ")
        elif key == "datasets":
            yield "datasets:\n"
            for name, config in value.items():
                yield f"  {name}:\n"
                yield from _format_fields(parse_value(DatasetOptions, config), config, "    ")
        else:
            yield textwrap.indent(dump_options({key: value}).decode(), indent)
