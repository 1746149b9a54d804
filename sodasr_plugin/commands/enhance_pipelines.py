"""The network and the LR-consistency stage with which `enhance` upscales each file."""

from dataclasses import dataclass
from functools import partial

import torch

from sodasr_plugin.analysis.content import detect_graphics
from sodasr_plugin.analysis.matching import (
    MAX_HARM_PROBABILITY,
    compute_harm_probability,
    estimate_photo_hypotheses,
)
from sodasr_plugin.analysis.target_domain import sample_evaluation_patches
from sodasr_plugin.commands.assignment import Assignment
from sodasr_plugin.commands.methods import MethodSelector
from sodasr_plugin.commands.upscale_files import Pipeline
from sodasr_plugin.data.image_cache import ImageRegion, RegionSampler, find_largest_region
from sodasr_plugin.devices import Device
from sodasr_plugin.inference.upscaler import Upscaler
from sodasr_plugin.inference.wrapper import Precision
from sodasr_plugin.media.image import DecodedImage
from sodasr_plugin.media.reader import ImageFile
from sodasr_plugin.networks.loader import LoadedNetwork


@dataclass
class PipelineFactory:
    """Keeps the source networks loaded, and one adapted network at a time."""

    selector: MethodSelector
    device: Device
    precision: Precision
    tile: int | None
    keep_noise: float
    expected_pixel_count: float = 0

    def __post_init__(self) -> None:
        self._upscalers: dict[int, Upscaler] = {}
        self._adapted: tuple[Assignment, Pipeline | None] | None = None

    def _create_upscaler(self, network: LoadedNetwork) -> Upscaler:
        upscaler = Upscaler(network, device=self.device, precision=self.precision, tile=self.tile)
        upscaler.expected_pixel_count = self.expected_pixel_count
        return upscaler

    def get_upscaler(self, network: LoadedNetwork) -> Upscaler:
        if id(network) not in self._upscalers:
            self._upscalers[id(network)] = self._create_upscaler(network)
        return self._upscalers[id(network)]

    def get_source_pipeline(self, assignment: Assignment) -> Pipeline:
        return Pipeline(self.get_upscaler(self.selector.get_method(assignment.method_key).networks[-1]))

    def get_adapted_pipeline(self, assignment: Assignment) -> Pipeline | None:
        if not (self._adapted and self._adapted[0] is assignment):
            network = assignment.cache.load_network(self.selector.get_method(assignment.method_key).networks[0])
            profile = assignment.cache.record.profile
            postprocess = partial(profile.correct_sr, keep_noise=self.keep_noise) if profile else None
            self._adapted = assignment, Pipeline(self._create_upscaler(network), postprocess) if network else None
        return self._adapted[1]

    def is_mismatched(self, assignment: Assignment, file: ImageFile, image: DecodedImage) -> bool:
        """Return whether the group's adapted network would probably be worse for this photo than the source."""
        record = assignment.cache.record
        if not (record.profile and assignment.cache.weights_path) or len(record.members) == 1:
            return False
        if not (region := find_largest_region(file, image)):
            return False
        if compute_harm_probability(record.profile, estimate_photo_hypotheses(region)) > MAX_HARM_PROBABILITY:
            return True
        return record.profile.is_trained_on_sharp_photos and self._is_graphics(assignment, region)

    @torch.no_grad()
    def _is_graphics(self, assignment: Assignment, region: ImageRegion) -> bool:
        source = self.get_source_pipeline(assignment).upscaler.get_wrapper()
        return detect_graphics(source.predict_in_chunks(sample_evaluation_patches(source, RegionSampler([region]))))
