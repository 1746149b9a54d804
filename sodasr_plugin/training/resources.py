"""The inputs of a run. Each is loaded once, on first use."""

from functools import cached_property
from typing import Any

from basicsr.data import build_dataset

from sodasr_plugin.data.datasets import DatasetOptions
from sodasr_plugin.data.training_images import TrainingImages
from sodasr_plugin.errors import SodaError
from sodasr_plugin.networks.loader import LoadedNetwork, load_network
from sodasr_plugin.schema import parse_value
from sodasr_plugin.training.options import RunOptions


class RunResources:
    def __init__(self, options: RunOptions, *loaded: LoadedNetwork) -> None:
        """`loaded` are networks that the caller has already loaded; one is reused if the options name it."""
        self._options, self._loaded = options, loaded
        self.completed_iterations = 0
        self.stored_analysis: dict[str, Any] | None = None
        """That of the run which this one continues."""

    def load_all(self) -> None:
        """Load everything now, so that invalid input is rejected before any directory is modified."""
        for part in ("source", "baseline", "validation_sets", "training_images"):
            getattr(self, part)

    @cached_property
    def source(self) -> LoadedNetwork:
        """The student's initial network."""
        options = self._options
        return self._get_network(
            options.path.pretrain_network_g, options.network_g, options.path.param_key_g, "network_g"
        )

    @cached_property
    def baseline(self) -> LoadedNetwork:
        """The network that the result is compared with: the separate teacher if there is one, else the source."""
        path = self._options.path.pretrain_network_teacher
        if path is None:
            return self.source
        teacher = self._get_network(path, self._options.network_teacher, None, "the teacher")
        if teacher.properties.channels != self.source.properties.channels:
            raise SodaError(f"{path} and {self.source.checkpoint.path} must both be for color, or both for gray")
        return teacher

    @cached_property
    def training_images(self) -> TrainingImages:
        return parse_value(DatasetOptions, self._options.datasets.get("train"), "datasets.train").load_training_images()

    @cached_property
    def validation_sets(self) -> list[Any]:
        options = self._options
        configs = (config for key, config in options.datasets.items() if key.startswith("val"))
        return [build_dataset(config | {"phase": "val", "scale": options.scale}) for config in configs]

    def _get_network(self, path: Any, config: dict[str, Any] | None, key: str | None, role: str) -> LoadedNetwork:
        known = (each for each in self._loaded if each.checkpoint.path == path and each.config == config)
        network = next(known, None) or load_network(path, config, key, self._options.arch)
        if network.properties.scale != self._options.scale:
            raise SodaError(
                f"scale: {self._options.scale} is given, but {role} upscales {network.properties.scale} times"
            )
        return network

    def __deepcopy__(self, _: dict) -> RunResources:
        """BasicSR deep-copies the options that it builds a model from."""
        return self
