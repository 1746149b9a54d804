"""Grouping images by camera and noise level: from EXIF or, without it, from the pixels."""

from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from sodasr_plugin.data.image_cache import ImageRegion, RegionSampler, find_largest_region
from sodasr_plugin.degradation.clustering import ImageDegradationEstimate, cluster_estimates, estimate_image_degradation
from sodasr_plugin.degradation.estimator_arch import PATCH_SIZE
from sodasr_plugin.errors import SodaError
from sodasr_plugin.media.reader import ImageFile
from sodasr_plugin.progress import ProgressBar

VIDEO_KEY_PREFIX = "video:"
_ISO_LIMITS = (800, 3200, 12800)
"""Noise doubles from one limit to the next."""
_PATCH_COUNT = 48


@dataclass(frozen=True)
class ImageGroup:
    name: str
    key: str
    """The camera and ISO range. Empty for a group that was clustered from pixels."""
    files: list[ImageFile]


def _decode_region(file: ImageFile) -> ImageRegion | None:
    try:
        return find_largest_region(file, file.decode_image())
    except SodaError:  # It is reported when it is upscaled.
        return None


def group_images(
    files: list[ImageFile],
    get_region: Callable[[ImageFile], ImageRegion | None] = _decode_region,
    progress: bool = False,
) -> list[ImageGroup]:
    """Return the groups, the largest first. They depend on the files' content, not on their names or order.

    Each video is a group of its own.
    """
    named: dict[tuple[str, int], list[ImageFile]] = {}
    unnamed, clips = [], dict[str, ImageGroup]()
    for file in sorted(files, key=lambda file: file.partial_hash):
        if file.video:
            key = VIDEO_KEY_PREFIX + file.partial_hash
            clips.setdefault(key, ImageGroup(file.relative.as_posix(), key, [])).files.append(file)
        elif file.camera:
            named.setdefault((file.camera, bisect_left(_ISO_LIMITS, file.iso or 0)), []).append(file)
        else:
            unnamed.append(file)
    groups = [
        ImageGroup(_format_group_name(members), f"{camera}/{band}", members)
        for (camera, band), members in sorted(named.items())
    ]
    if len(unnamed) == 1:
        groups.append(ImageGroup("Unnamed camera", "", unnamed))
    elif unnamed:
        estimates = []
        with (
            ThreadPoolExecutor(min(8, torch.get_num_threads())) as threads,
            ProgressBar("Grouping", len(unnamed), "photos", progress) as bar,
        ):
            for estimate in threads.map(
                lambda file: _estimate_region_degradation(get_region(file)), unnamed, buffersize=16
            ):
                estimates.append(estimate)
                bar.update()
        clusters = cluster_estimates(estimates)
        for degradation_class, members in clusters.items():
            name = "Unnamed camera" + f", {degradation_class}" * (len(clusters) > 1)
            groups.append(ImageGroup(name, "", [unnamed[index] for index in members]))
    return sorted([*groups, *clips.values()], key=lambda group: -len(group.files))


def _format_group_name(files: list[ImageFile]) -> str:
    speeds = sorted({file.iso for file in files if file.iso})
    return files[0].camera + (f", ISO {speeds[0]}" + f" to {speeds[-1]}" * (len(speeds) > 1) if speeds else "")


def _estimate_region_degradation(region: ImageRegion | None) -> ImageDegradationEstimate | None:
    return (
        estimate_image_degradation(RegionSampler([region]).sample_patches(_PATCH_COUNT, PATCH_SIZE)[1])
        if region
        else None
    )
