"""The two methods of `enhance`, adaptation and distillation, and the choice between them for each group."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from sodasr_plugin.commands.arguments import validate_flag
from sodasr_plugin.commands.network_cache import CachedNetwork
from sodasr_plugin.commands.output_options import hash_text
from sodasr_plugin.commands.presets import Look, build_preset_options, select_preset
from sodasr_plugin.commands.training_run import open_networks
from sodasr_plugin.data.groups import VIDEO_KEY_PREFIX, ImageGroup
from sodasr_plugin.files import PathLike, resolve_path
from sodasr_plugin.inference.wrapper import Precision
from sodasr_plugin.launch.prepare import validate_options
from sodasr_plugin.media.reader import ImageFile
from sodasr_plugin.networks import pretrained
from sodasr_plugin.networks.checkpoint import hash_weights
from sodasr_plugin.networks.cost import count_operations_per_pixel
from sodasr_plugin.networks.loader import LoadedNetwork, NetworkConfig
from sodasr_plugin.schema import Fraction

_VGG_OPERATIONS_PER_PIXEL = 1.5e7
"""Of a perceptual loss and its gradient, per LQ pixel of the batch."""
_AUTOMATIC_MARKER = "automatic_fast"
"""A file in the state directory. Without it, an existing directory keeps the method that it was made with."""


@dataclass(frozen=True)
class Method:
    """The networks (student first, teacher last) and the training options that `enhance` uses for a group."""

    networks: list[LoadedNetwork]
    options: dict[str, Any]
    key: str
    """Names the method's directory of cached networks."""
    variant: str
    """A hash of the network's config if `--network` or `--arch` gave it, which `key` does not cover."""

    @property
    def is_distillation(self) -> bool:
        return len(self.networks) > 1

    def count_training_operations(self) -> float:
        """Estimate the floating-point operations of one training run."""
        dataset, train = self.options["datasets"]["train"], self.options["train"]
        pass_count = 3.5 if train.get("learning_share") == "auto" else 5
        per_pixel = pass_count * count_operations_per_pixel(self.networks[0])
        per_pixel += _VGG_OPERATIONS_PER_PIXEL if "pair_perceptual_opt" in train else 0
        training_pixels = train["total_iter"] * dataset["batch_size_per_gpu"] * dataset["lq_size"] ** 2
        teacher_pixels = train["teacher"].get("bank", 0) * 64**2
        return per_pixel * training_pixels + count_operations_per_pixel(self.networks[-1]) * teacher_pixels

    def is_cost_recovered(self, pixel_count: int) -> bool:
        """Return whether the student saves more operations on `pixel_count` pixels than its distillation costs."""
        savings_per_pixel = count_operations_per_pixel(self.networks[-1]) - count_operations_per_pixel(self.networks[0])
        return savings_per_pixel * pixel_count > self.count_training_operations()


@dataclass(frozen=True)
class MethodRequest:
    """The arguments of `enhance` that determine training."""

    input_root: Path
    look: Look
    strength: float | None
    student: PathLike | None
    iters: int | None
    seed: int
    precision: Precision
    network: NetworkConfig
    arch: PathLike | None
    device: torch.device

    def build_method(self, model: PathLike, fast: bool, progress: bool, is_video: bool = False) -> Method:
        networks = open_networks(model, fast, self.student, self.strength, self.network, self.arch, progress)
        recipe = select_preset(networks[-1], "default", self.look, fast)
        options = build_preset_options(
            networks[0], networks[-1] if fast else None, self.input_root, recipe, self.device, is_video
        )
        options |= {"manual_seed": self.seed, "precision": self.precision}
        options |= {"arch": str(resolve_path(self.arch))} if self.arch else {}
        strength = validate_flag(Fraction, 1 if self.strength is None else self.strength, "--strength")
        options["train"] |= {"strength": strength} | ({} if self.iters is None else {"total_iter": self.iters})
        validate_options(options)
        identity = [
            *(hash_weights(each.checkpoint.weights) for each in networks),
            recipe,
            strength,
            self.iters,
            self.seed,
            *["video"] * is_video,
        ]
        variant = hash_text(repr(networks[-1].config)) if self.network or self.arch else ""
        return Method(networks, options, hashlib.sha256(repr(identity).encode()).hexdigest()[:12], variant)


class MethodSelector:
    """Holds the methods for photos (two where `--fast` is automatic) and the method for videos, if there are any."""

    def __init__(
        self,
        request: MethodRequest,
        model: PathLike | None,
        fast: bool | None,
        files: list[ImageFile],
        state_directory: Path,
        progress: bool,
    ) -> None:
        self.device = request.device
        self.is_automatic = model is None and fast is None and request.strength is None and request.look != "faithful"
        self._may_distill_new_groups = False
        self._photo_methods: list[Method] = []
        self._video_methods: list[Method] = []
        if not all(file.video for file in files):
            self._photo_methods = [request.build_method(model or pretrained.DEFAULT, bool(fast), progress)]
            if model and not fast and request.look == "auto":
                self._keep_stored_look(request, model, state_directory)
            if self.is_automatic:
                self._add_distillation(request, state_directory, progress)
        if any(file.video for file in files):
            video_model = model or (pretrained.DEFAULT if fast else pretrained.VIDEO_DEFAULT)
            self._video_methods = [request.build_method(video_model, bool(fast), progress, is_video=True)]

    def _keep_stored_look(self, request: MethodRequest, model: PathLike, state_directory: Path) -> None:
        """Continue a version 1 directory in which `auto` meant `faithful`, as it did for realesr-general-x4v3."""
        homes = [home for home in state_directory.glob("networks/*") if home.is_dir()]
        if homes and self._photo_methods[0].key not in (home.name for home in homes):
            faithful = replace(request, look="faithful").build_method(model, False, False)
            stored = CachedNetwork.list_stored(state_directory / "networks" / faithful.key)
            if any(cached.record.variant is None for cached in stored):
                self._photo_methods = [faithful]

    def _add_distillation(self, request: MethodRequest, state_directory: Path, progress: bool) -> None:
        stored_keys = {
            cached.directory.parent.name
            for home in state_directory.glob("networks/*")
            for cached in CachedNetwork.list_stored(home)
            if not cached.record.key.startswith(VIDEO_KEY_PREFIX)
        }
        is_mixed, methods = not stored_keys or (state_directory / _AUTOMATIC_MARKER).exists(), self._photo_methods
        self._may_distill_new_groups = is_mixed and request.device.type == "cpu"
        if self._may_distill_new_groups or stored_keys - {methods[0].key}:
            methods.append(request.build_method(pretrained.DEFAULT, True, progress))
        if not is_mixed:
            self._photo_methods = [method for method in methods if method.key in stored_keys][:1] or methods[:1]

    def list_all_methods(self) -> list[Method]:
        return [*self._photo_methods, *self._video_methods]

    def list_methods(self, file: ImageFile) -> list[Method]:
        """Return the methods that may upscale `file`."""
        return self._video_methods if file.video else self._photo_methods

    def get_method(self, key: str) -> Method:
        return next(method for method in self.list_all_methods() if method.key == key)

    def select_method(self, group: ImageGroup) -> Method:
        """Return the method for a group that has no stored network."""
        methods = self.list_methods(group.files[0])
        pixel_count = sum(file.pixel_count * file.frame_count for file in group.files)
        return methods[-1 if self._may_distill_new_groups and methods[-1].is_cost_recovered(pixel_count) else 0]

    def save_state(self, state_directory: Path) -> None:
        if self._may_distill_new_groups:
            (state_directory / _AUTOMATIC_MARKER).touch()
