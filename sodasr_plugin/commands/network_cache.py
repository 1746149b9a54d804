"""The networks that `enhance` has adapted, one per group, stored in its output directory for later runs."""

import copy
import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sodasr_plugin.analysis.matching import AdaptationProfile
from sodasr_plugin.analysis.policy import AdaptationStatus
from sodasr_plugin.commands.run_directory import RunDirectory
from sodasr_plugin.commands.training_run import run_training
from sodasr_plugin.errors import DivergenceError, NoUsableImagesError, SodaError, format_error
from sodasr_plugin.files import write_atomically
from sodasr_plugin.media.reader import ImageFile
from sodasr_plugin.networks.checkpoint import Checkpoint, save_file
from sodasr_plugin.networks.loader import LoadedNetwork
from sodasr_plugin.options_file import set_option
from sodasr_plugin.report.text import describe_adaptation, describe_analysis

FORMAT_VERSION = 2
_RECORD_NAME = "group.json"


@dataclass(frozen=True)
class GroupRecord:
    key: str
    """See `ImageGroup.key`."""
    root: str
    members: list[str]
    """The partial hashes of the files that use this network."""
    summary: str | None = None
    """None until adaptation has finished."""
    needs_more: bool = False
    """Whether more photos might change the result."""
    format_version: int = FORMAT_VERSION
    """Version 1 named `summary` `story`, and lacks the fields below."""
    name: str = ""
    variant: str | None = None
    """`Method.variant`."""
    profile: AdaptationProfile | None = None


@dataclass
class CachedNetwork:
    """One group's directory."""

    directory: Path
    record: GroupRecord

    @classmethod
    def list_stored(cls, home: Path) -> list[CachedNetwork]:
        return [cls.read_directory(path.parent) for path in sorted(home.glob(f"*/{_RECORD_NAME}"))]

    @classmethod
    def read_directory(cls, directory: Path) -> CachedNetwork:
        path = directory / _RECORD_NAME
        try:
            stored = {"format_version": 1} | json.loads(path.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise SodaError(f"{path} was written by a newer sodasr; upgrade to continue it")
            stored.setdefault("summary", stored.pop("story", None))
            return cls(directory, TypeAdapter(GroupRecord).validate_python(stored))
        except (ValueError, TypeError) as error:
            raise SodaError(f"{path} is damaged ({format_error(error)}); delete {directory} to adapt again") from None

    @property
    def weights_path(self) -> Path | None:
        """None if the group uses the source network."""
        path = RunDirectory(self.directory).weights
        return path if path.exists() else None

    def save_record(self, **changes: Any) -> None:
        self.record = replace(self.record, format_version=FORMAT_VERSION, **changes)
        write_atomically(self.directory / _RECORD_NAME, TypeAdapter(GroupRecord).dump_json(self.record))

    def adapt_network(
        self, root: Path, files: list[ImageFile], options: dict[str, Any], networks: list[LoadedNetwork], progress: bool
    ) -> None:
        """Start or resume the group's run. If the files cannot be trained on, the group uses the source network."""
        directory, options, name_list = (
            RunDirectory(self.directory),
            copy.deepcopy(options),
            self.directory / "photos.json",
        )
        if root.is_dir():
            write_atomically(name_list, json.dumps([file.relative.as_posix() for file in files]).encode())
            set_option(options, "datasets.train.photo_list", str(name_list))
        overrides, profile = ["device", "precision", "datasets.train.photo_list"], None
        try:
            with run_training(directory, options, overrides, networks, False, progress) as model:
                analysis, consistency = model.analysis, model.consistency
                assert analysis and consistency
                if consistency.interpolation_weight:
                    save_file(directory.weights, model.source.build_checkpoint(model.build_adapted_model().network))
                summary = " ".join([*describe_analysis(analysis), *describe_adaptation(consistency, analysis)])
                needs_more = analysis.status in (AdaptationStatus.INSUFFICIENT_DETAIL, AdaptationStatus.AMBIGUOUS)
                profile = AdaptationProfile.from_analysis(
                    analysis.groups[0],
                    consistency.interpolation_weight,
                    model.is_distillation,
                    learns_texture="pair_perceptual_opt" in model.loss_configs,
                )
                profile = replace(profile, is_trained_on_sharp_photos=model.strategy.supplies_labels)
        except NoUsableImagesError:
            summary, needs_more = "These photos are too small to analyze, so they use the source network.", True
        except DivergenceError:
            summary, needs_more = "The trained network failed its check, so these photos use the source network.", True
        self.save_record(summary=summary, needs_more=needs_more, profile=profile)
        shutil.rmtree(directory.run, ignore_errors=True)  # Its training states are many times the network's size.

    def load_network(self, student: LoadedNetwork) -> LoadedNetwork | None:
        """Return the adapted copy of `student`, or None if the group uses the source network."""
        if not self.weights_path:
            return None
        network, weights = copy.deepcopy(student.network), Checkpoint.from_file(self.weights_path).weights
        network.load_state_dict({name: weights[key] for name, key in student.names.items()}, strict=False)
        return replace(student, network=network)
