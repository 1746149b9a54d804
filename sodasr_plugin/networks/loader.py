"""Loading a checkpoint, with or without a `network_g` config, into a complete and verified network."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sodasr_plugin import compat
from sodasr_plugin.errors import LOG, SodaError
from sodasr_plugin.files import PathLike, resolve_path
from sodasr_plugin.networks import arch_detection, layouts, spandrel_arch
from sodasr_plugin.networks.arch_detection import ArchConfig
from sodasr_plugin.networks.arch_loader import get_arch_registry, load_extension_file
from sodasr_plugin.networks.checkpoint import Checkpoint, Weights, copy_state_dict
from sodasr_plugin.networks.pretrained import locate_checkpoint
from sodasr_plugin.networks.properties import (
    MIN_REFERENCE_PSNR,
    NetworkProperties,
    detect_network_properties,
    is_texture_network,
    measure_checkerboard_artifacts,
    measure_reference_psnr,
)
from sodasr_plugin.options_file import parse_yaml
from sodasr_plugin.schema import build_component, find_component, parse_value, validate_arguments

NetworkConfig = str | dict[str, Any] | None

SPANDREL = "SpandrelArch"
_MIN_IMPROVEMENT_DB = 2.0


@dataclass(frozen=True)
class LoadedNetwork:
    """A network in eval mode, and its relation to its checkpoint."""

    network: nn.Module
    config: ArchConfig
    properties: NetworkProperties
    reference_psnr: float
    checkpoint: Checkpoint
    names: dict[str, str]
    """The checkpoint's key for each of the network's keys."""

    @cached_property
    def selection_score(self) -> float:
        """In dB, for choosing between candidate configs of one checkpoint."""
        return (self.reference_psnr + measure_checkerboard_artifacts(self.network, self.properties)) / 2

    @cached_property
    def synthesizes_texture(self) -> bool:
        return is_texture_network(self.network, self.properties)

    def to_checkpoint_keys(self, weights: Weights) -> Weights:
        """Return the checkpoint's weights, updated from `weights`, which has the network's keys."""
        return self.checkpoint.weights | {
            checkpoint_key: weights[network_key] for network_key, checkpoint_key in self.names.items()
        }

    def build_checkpoint(self, network: nn.Module) -> dict[str, Any]:
        """Return the content of a checkpoint in this one's layout, for an adapted copy of its network."""
        return self.checkpoint.wrap_weights(self.to_checkpoint_keys(copy_state_dict(network)))


def open_network(
    checkpoint: PathLike, network: NetworkConfig, arch: PathLike | None, progress: bool = False, key: str | None = None
) -> LoadedNetwork:
    """Load a checkpoint by path or name. `network` and `arch` describe an architecture that cannot be detected."""
    config = parse_yaml(network, "--network") if isinstance(network, str) else network
    config = None if network is None else parse_value(dict[str, Any], config, "--network")
    return load_network(locate_checkpoint(checkpoint, progress), config, key, resolve_path(arch) if arch else None)


def load_network(
    path: Path, config: ArchConfig | None = None, key: str | None = None, arch: Path | None = None
) -> LoadedNetwork:
    """Load the network that `config` describes or, without one, the detected architecture.

    `arch` is a user's file that registers networks. Without a `config`, each is tried with its default arguments.
    """
    registered_names = load_extension_file(arch) if arch else ()
    checkpoint = Checkpoint.from_file(path, key)
    with torch.random.fork_rng(devices=[]):
        if config is not None:
            return _load_configured_network(checkpoint, config)
        load_errors = []
        for name in registered_names:
            try:
                return _load_configured_network(checkpoint, {"type": name})
            except SodaError as error:
                load_errors.append(
                    f"{error} (tried as {name} from --arch, with no arguments; give those with --network)"
                )
        try:
            return _load_detected_network(checkpoint)
        except SodaError:
            if load_errors:
                raise SodaError(load_errors[0]) from None
            raise


def _load_detected_network(checkpoint: Checkpoint) -> LoadedNetwork:
    configs = arch_detection.detect_arch_configs(checkpoint.weights)
    try:
        source = _select_best_network(checkpoint, configs or [{"type": SPANDREL}])
    except SodaError as load_error:
        try:  # HAT and others share names with BasicSR's archs.
            source = _build_loaded_network(checkpoint, {"type": SPANDREL})
        except SodaError:
            raise load_error from None
    if source.reference_psnr < MIN_REFERENCE_PSNR:
        raise SodaError(
            f"{checkpoint.path} loads as {type(source.network).__name__} but does not upscale a reference image "
            f"({source.reference_psnr:.0f} dB); if it is trained, give its arguments with --network or network_g"
        )
    return source


def _load_configured_network(checkpoint: Checkpoint, config: ArchConfig) -> LoadedNetwork:
    config = config | validate_arguments(
        find_component(get_arch_registry(config), config, "network_g"), config, "network_g"
    )
    source = _build_loaded_network(checkpoint, config)
    best = _select_best_network(checkpoint, arch_detection.list_config_variants(config)[1:], source)
    if best is not source and best.reference_psnr >= MIN_REFERENCE_PSNR:
        changes = " and ".join(f"network_g.{k}: {v}" for k, v in best.config.items() if config.get(k) != v)
        raise SodaError(
            f"{checkpoint.path} needs {changes}: it gets {best.selection_score:.1f} dB on a reference image with that, "
            f"and {source.selection_score:.1f} dB as given"
        )
    if source.reference_psnr < MIN_REFERENCE_PSNR:
        LOG.warning(
            f"{checkpoint.path} scores only {source.reference_psnr:.0f} dB on a reference image: is it trained?"
        )
    return source


def _select_best_network(
    checkpoint: Checkpoint, configs: list[ArchConfig], best: LoadedNetwork | None = None
) -> LoadedNetwork:
    """Return the first of `configs`, unless a later one scores clearly higher.

    A lower `res_scale` needs a larger margin: without its residuals, a network that sharpens for a real camera scores
    higher on the clean reference image.
    """
    for config in configs:
        source = _build_loaded_network(checkpoint, config, best.properties if best else None)
        has_lower_res_scale = best is not None and config.get("res_scale", 1) < best.config.get("res_scale", 1)
        if best is None or source.selection_score > best.selection_score + _MIN_IMPROVEMENT_DB * (
            4 if has_lower_res_scale else 1
        ):
            best = source
    assert best is not None
    return best


def _build_loaded_network(
    checkpoint: Checkpoint, config: ArchConfig, properties: NetworkProperties | None = None
) -> LoadedNetwork:
    weights = checkpoint.weights
    if config.get("type") == SPANDREL and "checkpoint" not in config:
        network = spandrel_arch.build_spandrel_network(weights, str(checkpoint.path))
        names = _match_keys_by_value(network, weights)
    else:
        network = build_component(get_arch_registry(config), config, "network_g")
        names = _load_strict_state_dict(network, checkpoint)
    compat.cache_attention_masks(network.eval())
    properties = properties or detect_network_properties(network)
    return LoadedNetwork(network, config, properties, measure_reference_psnr(network, properties), checkpoint, names)


def _load_strict_state_dict(network: nn.Module, checkpoint: Checkpoint) -> dict[str, str]:
    """Load every weight or raise `SodaError`. SwinIR's attention masks depend only on `img_size`, and are rebuilt."""
    expected = {name: value for name, value in network.state_dict().items() if not name.endswith("attn_mask")}
    provided = {name: value for name, value in checkpoint.weights.items() if not name.endswith("attn_mask")}
    names = {name: name for name in expected}
    if layouts.is_original_layout(provided) and not layouts.is_original_layout(expected):
        names = layouts.map_to_original_keys(list(expected))
        provided = {name: value for name, value in provided.items() if not name.startswith(layouts.MEAN_SHIFTS)}
    problems = [f"{checkpoint_key} is missing" for checkpoint_key in names.values() if checkpoint_key not in provided]
    problems += [f"{checkpoint_key} is unexpected" for checkpoint_key in sorted(provided.keys() - set(names.values()))]
    problems += [
        f"{checkpoint_key} is {list(provided[checkpoint_key].shape)}, not {list(expected[network_key].shape)}"
        for network_key, checkpoint_key in names.items()
        if checkpoint_key in provided and provided[checkpoint_key].shape != expected[network_key].shape
    ]
    if problems:
        raise SodaError(
            f"{checkpoint.path} only partly matches {type(network).__name__}: {problems[0]} (1 of {len(problems)}); "
            "get a complete copy, or give the right arguments with --network or network_g"
        )
    network.load_state_dict(
        {network_key: provided[checkpoint_key] for network_key, checkpoint_key in names.items()}, strict=False
    )
    return names


def _match_keys_by_value(network: nn.Module, weights: Weights) -> dict[str, str]:
    """Recover spandrel's key renaming by comparing tensor values."""
    expected = network.state_dict()
    names = {name: name for name in expected if name in weights}
    unclaimed = [name for name in weights if name not in expected]
    for network_key in (name for name in expected if name not in weights):
        checkpoint_key = next(
            (
                name
                for name in unclaimed
                if torch.equal(weights[name].to(expected[network_key].dtype), expected[network_key])
            ),
            None,
        )
        if checkpoint_key:
            names[network_key] = checkpoint_key
            unclaimed.remove(checkpoint_key)
    return names
