"""`sodasr adapt`: build the options, run BasicSR's training loop, and write the results."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch

from sodasr_plugin import distributed
from sodasr_plugin.commands.adapt_report import write_report
from sodasr_plugin.commands.adapt_result import AdaptResult, SavedOptions
from sodasr_plugin.commands.arguments import check_output_directory, select_requested_device, validate_flag
from sodasr_plugin.commands.presets import Look, Recipe, build_preset_options, select_preset
from sodasr_plugin.commands.run_directory import RunDirectory
from sodasr_plugin.commands.training_run import open_networks, prepare_vgg_weights, run_training
from sodasr_plugin.devices import Device, preserve_global_state
from sodasr_plugin.errors import SodaError
from sodasr_plugin.evaluation.scoring import get_standard_metrics
from sodasr_plugin.files import PathLike, resolve_path, write_atomically
from sodasr_plugin.inference.wrapper import Precision
from sodasr_plugin.launch.prepare import validate_options
from sodasr_plugin.media.index import index_images
from sodasr_plugin.networks.checkpoint import is_safetensors, save_file
from sodasr_plugin.networks.loader import NetworkConfig
from sodasr_plugin.networks.spandrel_export import export_for_spandrel
from sodasr_plugin.options_file import parse_override, set_option
from sodasr_plugin.schema import Fraction
from sodasr_plugin.soda.model import SODAModel
from sodasr_plugin.training.options_io import dump_commented_options


@preserve_global_state()
def adapt(
    checkpoint: PathLike,
    photos: PathLike,
    out: PathLike | None = None,
    *,
    iters: int | None = None,
    seed: int = 0,
    recipe: Recipe = "default",
    look: Look = "auto",
    strength: float | None = None,
    fast: bool = False,
    student: PathLike | None = None,
    recursive: bool = False,
    test_pairs: Sequence[PathLike] | None = None,
    lpips: bool = False,
    vgg: PathLike | None = None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    device: Device = "auto",
    precision: Precision = "auto",
    network: NetworkConfig = None,
    arch: PathLike | None = None,
    save_options: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Any:
    """Adapt `checkpoint` to `photos`, writing `adapted.pth`, `options.yml` and `report.html` to `out`.

    Called again, it continues an interrupted run, extends a finished one to a larger `iters`, or blends a finished
    one at another `strength`.

    Args:
        checkpoint: A file, or the name of a well-known network.
        fast: Teach a compact network, which starts as `student`, to stand in for the checkpoint.
        test_pairs: Folders of photos and of their ground truth, used for scoring only.
        save_options: Write a complete, commented options file here and return `SavedOptions`, without training.
        overrides: Options by dotted key, as a mapping or as `key=value` strings.

    Raises:
        SodaError: For bad input, before any long work; and if training diverges, leaving earlier results in place.
    """
    started, photos, directory = time.monotonic(), resolve_path(photos), RunDirectory(resolve_path(out or "."))
    requested = dict(overrides) if isinstance(overrides, Mapping) else dict(map(parse_override, overrides))
    selection = select_requested_device(device)
    recipe, look = validate_flag(Recipe, recipe, "--recipe"), validate_flag(Look, look, "--look")
    if lpips and not test_pairs:
        raise SodaError("--lpips needs --test-pairs to score on")
    provided = {
        "train.total_iter": iters,
        "train.strength": None if strength is None else validate_flag(Fraction, strength, "--strength"),
        "datasets.train.recursive": recursive or None,
        "arch": arch and str(resolve_path(arch)),
    }
    if not (out or save_options):
        raise SodaError("-o is required, unless --save-options is given")
    if not save_options:
        check_output_directory(directory.root)
    first_files = index_images(photos, recursive, max_count=8).files  # Fail before any download.
    is_video = all(file.video for file in first_files)
    networks = open_networks(
        checkpoint, fast, student, strength, network, arch, progress, requested.get("path.param_key_g")
    )
    source = networks[-1]
    directory.check_input_paths(photos, *(each.checkpoint.path for each in networks))

    options = build_preset_options(
        networks[0],
        source if fast else None,
        photos,
        select_preset(source, recipe, look, fast),
        selection.device,
        is_video,
    )
    options |= {"manual_seed": seed, "precision": precision}
    if test_pairs:
        lq, gt = (str(resolve_path(path)) for path in test_pairs)
        options["datasets"]["val"] = {
            "name": "test",
            "type": "PairedPhotoDataset",
            "dataroot_lq": lq,
            "dataroot_gt": gt,
        }
        metrics = get_standard_metrics(source.properties.scale, ["psnr", "ssim", *["lpips", "dists"] * lpips])
        options["val"] = {"learners": False, "metrics": metrics}
    requested = {key: value for key, value in provided.items() if value is not None} | requested
    for key, value in requested.items():
        set_option(options, key, value)
    if save_options:
        return _save_options(options, resolve_path(save_options), overwrite)
    prepare_vgg_weights(options, vgg, progress)
    # The options that identify a run, besides the explicit overrides.
    identity = ["path.pretrain_network_g", "path.pretrain_network_teacher", "datasets.train.dataroot_lq", "manual_seed"]
    identity += ["network_g", "train.cross_scale_opt.type", *["train.pair_perceptual_opt.type"] * (look != "auto")]
    keys = [*identity, "num_gpu", "device", "precision", "val", "datasets.val", *requested]
    with run_training(directory, options, keys, networks, overwrite, progress, selection) as model:
        return distributed.broadcast_from_rank_zero(
            lambda: _write_results(directory, model, time.monotonic() - started)
        )


def _save_options(options: dict[str, Any], path: Path, overwrite: bool) -> SavedOptions:
    if path.exists() and not overwrite:
        raise SodaError(f"{path} exists already; choose another path for --save-options, or pass --overwrite")
    validate_options(options)
    write_atomically(path, dump_commented_options(options | {"device": "auto"}))
    return SavedOptions(path)


def _write_results(directory: RunDirectory, model: SODAModel, seconds: float) -> AdaptResult:
    source, network = model.source, model.build_adapted_model().network
    content = source.build_checkpoint(network)
    export = export_for_spandrel(source, network)
    if export is None and is_safetensors(source.checkpoint.path):
        export = safetensors.torch.save({name: value.clone() for name, value in content.items()})
    save_file(directory.weights, content)
    if export:
        write_atomically(directory.export, export)
    else:
        directory.export.unlink(missing_ok=True)  # An earlier run's, which has been archived.
    result = AdaptResult.create_from(model, directory, directory.export if export else None, seconds)
    write_report(result.report, result.build_summary(), model)
    directory.mark_finished(model.iteration)
    return result
