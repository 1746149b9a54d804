"""Running BasicSR's training loop in a `RunDirectory`, for `adapt` and `enhance`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from sodasr_plugin import distributed
from sodasr_plugin.commands.run_directory import RunDirectory
from sodasr_plugin.devices import DeviceSelection
from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import PathLike, lock_directory, resolve_path
from sodasr_plugin.launch import script
from sodasr_plugin.launch.prepare import resolve_device_options, validate_options
from sodasr_plugin.networks import pretrained
from sodasr_plugin.networks.loader import LoadedNetwork, NetworkConfig, open_network
from sodasr_plugin.networks.vgg import load_vgg
from sodasr_plugin.options_file import get_option, set_option
from sodasr_plugin.progress import print_progress
from sodasr_plugin.schema import parse_value
from sodasr_plugin.soda.model import SODAModel
from sodasr_plugin.training.loss_config import LOSS_OPTIONS
from sodasr_plugin.training.options import RunOptions
from sodasr_plugin.training.resources import RunResources


def open_networks(
    checkpoint: PathLike,
    fast: bool,
    student: PathLike | None,
    strength: float | None,
    network: NetworkConfig,
    arch: PathLike | None,
    progress: bool,
    key: str | None = None,
) -> list[LoadedNetwork]:
    """Return the network to train and, with `fast`, the teacher after it."""
    if strength is not None and fast:
        raise SodaError("--strength cannot interpolate between the source and the distilled network of --fast")
    if student and not fast:
        raise SodaError("--student names the network that --fast starts from, and needs --fast")
    source = open_network(checkpoint, network, arch, progress, key)
    if not fast:
        return [source]
    student_network = open_network(student or pretrained.STUDENT, None, arch, progress)
    if (student_scale := student_network.properties.scale) != source.properties.scale:
        raise SodaError(
            f"--fast: the student upscales {student_scale} times and the source {source.properties.scale}; "
            "name another with --student"
        )
    return [student_network, source]


def prepare_vgg_weights(options: dict[str, Any], file: PathLike | None, progress: bool = False) -> None:
    """Point every config that needs VGG to `file`, if given, and fail now if the weights are unavailable."""
    losses = [(options["train"].get(key), option.default_type) for key, option in LOSS_OPTIONS.items()]
    metrics = [(get_option(options, f"val.metrics.{name}"), None) for name in ("lpips", "dists")]
    needed = set()
    for config, default_type in losses + metrics:
        if isinstance(config, dict) and config.get("loss_weight", 1) and (kind := _get_vgg_type(config, default_type)):
            config |= {"weights": str(resolve_path(file))} if file else {}
            needed.add((kind, resolve_path(config["weights"]) if config.get("weights") else None))
    for kind, weights in needed:
        load_vgg(kind, weights, progress)


def _get_vgg_type(config: dict[str, Any], default_type: str | None) -> Any:
    name = config.get("type", default_type)
    if name == "VGGPerceptualLoss":
        return "vgg16" if config.get("vgg_type") == "vgg16" else "vgg19"
    return "vgg16" if name in ("LPIPSLoss", "DISTSLoss", "calculate_lpips", "calculate_dists") else None


@contextmanager
def run_training(
    directory: RunDirectory,
    planned: dict[str, Any],
    overrides: Collection[str],
    networks: list[LoadedNetwork],
    overwrite: bool,
    progress: bool,
    selection: DeviceSelection | None = None,
) -> Iterator[SODAModel]:
    """Start or resume the run, and yield the trained model while the directory is still locked."""
    resolve_device_options(validate_options(planned))
    options, resume = distributed.broadcast_from_rank_zero(
        lambda: directory.resolve_options(planned, overrides, overwrite)
    )
    resources = RunResources(parse_value(RunOptions, validate_options(options)), *networks)
    resources.load_all()
    with lock_directory(directory.root) if distributed.is_rank_zero() else nullcontext():
        distributed.broadcast_from_rank_zero(lambda: directory.begin_run(options, overwrite))
        print_progress(progress and bool(selection) and distributed.is_rank_zero(), f"Using {selection}.")
        # Not written to the options file, so that running that file does not modify this run.
        set_option(options, "path.experiments_root", str(directory.root))
        set_option(options, "name", directory.run.name)
        set_option(options, "logger.console", "bar" if progress else "quiet")
        yield script.run_training_script(options, directory.options, resources, resume)
