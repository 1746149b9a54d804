"""Validating an options file, and completing it into the `opt` that BasicSR's scripts use."""

import os
import random
from pathlib import Path
from typing import Any

import torch
from basicsr.utils import set_random_seed
from basicsr.utils.dist_util import get_dist_info
from basicsr.utils.registry import ARCH_REGISTRY, DATASET_REGISTRY, MODEL_REGISTRY

from sodasr_plugin import distributed, ranks
from sodasr_plugin.data.datasets import DatasetOptions, PairedPhotoDataset, UnlabeledImageDataset
from sodasr_plugin.devices import Device, select_device
from sodasr_plugin.errors import LOG, ErrorCollector, SodaError, suggest_name
from sodasr_plugin.evaluation.scoring import Metric
from sodasr_plugin.networks.arch_loader import load_extension_file
from sodasr_plugin.networks.pretrained import locate_checkpoint
from sodasr_plugin.options_file import get_option
from sodasr_plugin.schema import find_component, parse_value, validate_arguments
from sodasr_plugin.soda.model import SODAModel
from sodasr_plugin.training.loss_config import validate_loss_configs
from sodasr_plugin.training.optimizers import build_scheduler
from sodasr_plugin.training.options import RunOptions, TrainOptions


def is_soda_config(options: dict[str, Any]) -> bool:
    name = options.get("model_type")
    model = MODEL_REGISTRY.get(name) if isinstance(name, str) and name in MODEL_REGISTRY else None
    return isinstance(model, type) and issubclass(model, SODAModel)


def validate_options(options: dict[str, Any], is_train: bool = True) -> dict[str, Any]:
    """Return SODAModel's `options` with converted types and defaults. Raises one `SodaError` with every problem."""
    if isinstance(extension_path := options.get("arch"), str | Path):
        load_extension_file(Path(extension_path).expanduser().absolute())
    datasets, checkpoints = {}, {}
    with ErrorCollector() as errors:
        with errors.collect_errors():
            run = parse_value(RunOptions, options)
        if is_train:
            with errors.collect_errors():
                _validate_training(options)
        for key in ("network_g", "network_teacher", "network_wat", "network_d"):
            if isinstance(config := options.get(key), dict) and config:
                with errors.collect_errors():
                    validate_arguments(find_component(ARCH_REGISTRY, config, key), config, key)
        for name, config in _list_configs(options, "val.metrics"):
            with errors.collect_errors():
                Metric(name, config)
        for key in ("pretrain_network_g", "pretrain_network_teacher"):
            if isinstance(name_or_path := get_option(options, f"path.{key}"), str | Path):
                with errors.collect_errors():
                    if not (path := locate_checkpoint(str(name_or_path), progress=True)).is_file():
                        raise SodaError(f"path.{key}: there is no file {name_or_path}")
                    checkpoints[key] = str(path)
        for key, config in _list_configs(options, "datasets"):
            with errors.collect_errors():
                datasets[key] = _validate_dataset(key, config, is_train)
        if is_train and not get_option(options, "datasets.train"):
            with errors.collect_errors():
                raise SodaError("datasets.train: this option is required")
    validated = _convert_to_builtin_types(run.model_dump())
    validated["path"] = {key: value for key, value in validated["path"].items() if value is not None} | checkpoints
    validated["datasets"] = datasets
    if not is_train:
        validated["val"] = validated["val"] or {"save_img": True}
    return validated


def _list_configs(options: dict[str, Any], option_path: str) -> list[tuple[str, dict[str, Any]]]:
    configs = get_option(options, option_path)
    return [(k, v) for k, v in configs.items() if isinstance(v, dict)] if isinstance(configs, dict) else []


def _validate_training(options: dict[str, Any]) -> None:
    """Validate the components under `train`. Its unknown keys, which `RunOptions` reports, do not prevent that."""
    if not isinstance(provided := options.get("train"), dict):
        raise SodaError("train: this option is required")
    train = parse_value(TrainOptions, {k: v for k, v in provided.items() if k in TrainOptions.model_fields}, "train")
    with ErrorCollector() as errors:
        with errors.collect_errors():
            validate_loss_configs(train, options.get("scale", 0))
        with errors.collect_errors():
            build_scheduler(torch.optim.SGD([torch.zeros(1)]), train)
        with errors.collect_errors():
            train.camera.build_known_degradation()


def _convert_to_builtin_types(value: Any) -> Any:
    """Convert paths to strings and tuples to lists, recursively."""
    if isinstance(value, dict):
        return {key: _convert_to_builtin_types(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_builtin_types, value))
    return str(value) if isinstance(value, Path) else value


def _validate_dataset(key: str, config: dict[str, Any], is_train: bool) -> dict[str, Any]:
    option_path = f"datasets.{key}"
    if is_train and key != "train" and key.split("_")[0] != "val":
        raise SodaError(f"{option_path}: a training run accepts only `train`, `val`, `val_2` and so on")
    dataset_class: Any = find_component(DATASET_REGISTRY, config, option_path)
    is_training_set = is_train and key == "train"
    is_unlabeled = issubclass(dataset_class, UnlabeledImageDataset)
    with ErrorCollector() as errors:
        if is_training_set and not is_unlabeled:
            with errors.collect_errors():
                raise SodaError(
                    f"{option_path}.type: use UnlabeledImageDataset; training is on LQ images, never on ground truth"
                )
        if dataset_class in (UnlabeledImageDataset, PairedPhotoDataset) or (is_training_set and not is_unlabeled):
            with errors.collect_errors():
                parsed = parse_value(DatasetOptions, {"name": key, **config}, option_path)
                config = _convert_to_builtin_types(parsed.model_dump())
                if parsed.persistent_workers and not parsed.num_worker_per_gpu:
                    raise SodaError(f"{option_path}.persistent_workers: it needs num_worker_per_gpu above 0")
                if parsed.prefetch_mode == "cuda" and not (parsed.pin_memory and torch.cuda.is_available()):
                    raise SodaError(f"{option_path}.prefetch_mode: `cuda` needs a GPU and pin_memory: true")
        for root_key in ("dataroot_lq",) if key == "train" else ("dataroot_lq", "dataroot_gt"):
            if isinstance(root := config.get(root_key), str) and not os.path.exists(os.path.expanduser(root)):
                with errors.collect_errors():
                    raise SodaError(f"{option_path}.{root_key}: there is no directory {root}")
    return {"name": key, **config}


def prepare_options(options: dict[str, Any], is_train: bool, launcher: str, auto_resume: bool) -> dict[str, Any]:
    """Do the work of BasicSR's `parse_options`, but also on a CPU, and with results under the working directory."""
    model = str(options.get("model_type"))
    if model not in MODEL_REGISTRY and f"{model}_basicsr" not in MODEL_REGISTRY:
        raise SodaError(f"model_type: unknown model '{model}'{suggest_name(model, MODEL_REGISTRY.keys())}")
    opt = validate_options(options, is_train) if is_soda_config(options) else options
    for key in ("name", "datasets", "path"):
        if not opt.get(key):
            raise SodaError(f"{key}: this option is required")
    resolve_device_options(opt, launcher)
    if opt.get("manual_seed") is None:
        opt["manual_seed"] = distributed.broadcast_from_rank_zero(lambda: random.randint(1, 10000))
    set_random_seed(opt["manual_seed"] + opt["rank"])
    opt |= {"is_train": is_train, "auto_resume": auto_resume}
    for key, dataset in opt["datasets"].items():
        dataset |= {"phase": key.split("_")[0], "scale": opt.get("scale", 1)}
    for config in (opt["path"], *opt["datasets"].values()):
        config |= {key: os.path.expanduser(value) for key, value in config.items() if isinstance(value, str)}
    own_root, default = ("experiments_root", "experiments") if is_train else ("results_root", "results")
    root = Path(opt["path"].get(own_root) or default, opt["name"]).absolute()
    opt["root_path"] = str(root if opt["path"].get(own_root) else Path.cwd())  # TensorBoard's logs go under it.
    directories = ("visualization", "models", "training_states") if is_train else ("visualization",)
    opt["path"] |= {own_root: str(root), "log": str(root)} | {name: str(root / name) for name in directories}
    if is_train and is_soda_config(opt) and not (auto_resume or opt["path"].get("resume_state")):
        _reject_inputs_under(root, opt)
    return opt


def _reject_inputs_under(root: Path, opt: dict[str, Any]) -> None:
    """Reject inputs under `root`, which BasicSR renames when a new run starts."""
    configs = {"path": opt["path"], **{f"datasets.{key}": config for key, config in opt["datasets"].items()}}
    for option_path, config in configs.items():
        for key, value in config.items():
            if (
                key.startswith(("pretrain_", "dataroot_"))
                and value
                and Path(value).resolve().is_relative_to(root.resolve())
            ):
                raise SodaError(f"{option_path}.{key}: {value} is in {root}, which a new run archives; change `name`")


def resolve_device_options(opt: dict[str, Any], launcher: str = "none") -> None:
    """Set the device and `num_gpu`, and join the process group if `torchrun` or Slurm started this process."""
    is_soda, requested = is_soda_config(opt), opt.get("num_gpu", "auto")
    device: Device = opt.get("device", "auto") if is_soda else "auto"
    if launcher == "slurm":
        distributed.export_slurm_environment((opt.get("dist_params") or {}).get("port"))
    is_distributed = launcher != "none" or ranks.should_train_collectively()
    selection = select_device("cpu" if requested == 0 and device == "auto" else device)
    if is_distributed and selection.device.type == "mps":  # gloo cannot reduce MPS tensors.
        selection = select_device("cpu")
    on_cuda = selection.device.type == "cuda"
    if requested not in ("auto", 0) and selection.device.type == "cpu" and device == "auto":
        raise SodaError(
            f"num_gpu: {requested} asks for a GPU and {selection.fallback_reason or 'there is none'}; use auto or 0"
        )
    opt["num_gpu"] = (
        int(on_cuda) if is_soda else torch.cuda.device_count() * on_cuda if requested == "auto" else requested
    )
    opt["dist"] = is_distributed
    if opt["dist"]:
        distributed.join_process_group(on_cuda)
    elif is_soda and on_cuda and requested != "auto" and requested > 1:
        LOG.warning(
            f"num_gpu: one process uses one GPU. For {requested}, start with: torchrun --nproc-per-node {requested}"
        )
    if selection.fallback_reason:
        LOG.warning(f"Using {selection}.")
    if is_soda:
        opt["device"] = selection.device.type
    opt["rank"], opt["world_size"] = get_dist_info()
