"""The training images of one run: indexed, sampled, decoded and grouped by camera."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sodasr_plugin.data.groups import ImageGroup, group_images
from sodasr_plugin.data.image_cache import ImageCache, RegionSampler
from sodasr_plugin.errors import LOG, SodaError, format_error
from sodasr_plugin.media.index import index_images, index_named_images


@dataclass(frozen=True)
class TrainingImages:
    cache: ImageCache
    groups: list[ImageGroup]
    """Of the cached images, the largest first."""

    @classmethod
    def load_images(cls, root: Path, recursive: bool, photo_list: Path | None, megapixels: float) -> TrainingImages:
        cache = ImageCache(
            index_named_images(root, _read_name_list(photo_list)) if photo_list else index_images(root, recursive),
            megapixels,
        )
        for line in cache.skipped:
            LOG.warning(f"Skipped: {line}")
        largest = {region.file.path: region for region in sorted(cache.regions, key=lambda region: region.pixels.size)}
        files = [region.file for region in largest.values()]
        return cls(
            cache, [ImageGroup("", "", files)] if photo_list else group_images(files, lambda file: largest[file.path])
        )

    @cached_property
    def group_index_by_path(self) -> dict[Path, int]:
        return {file.path: index for index, group in enumerate(self.groups) for file in group.files}

    def get_group_sampler(self, group: int) -> RegionSampler:
        return RegionSampler(
            [region for region in self.cache.regions if self.group_index_by_path[region.file.path] == group]
        )

    @property
    def content_hash(self) -> str:
        """Depends on the cached images' content, not on their names."""
        return hashlib.sha256("".join(region.file.partial_hash for region in self.cache.regions).encode()).hexdigest()

    def __deepcopy__(self, _: dict) -> TrainingImages:
        """BasicSR deep-copies the config that it builds a dataset from."""
        return self


def _read_name_list(photo_list: Path) -> list[str]:
    try:
        return [str(name) for name in json.loads(photo_list.read_bytes())]
    except (OSError, ValueError, TypeError) as error:
        raise SodaError(f"photo_list: cannot read a JSON list from {photo_list}: {format_error(error)}") from None
