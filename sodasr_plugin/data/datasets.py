"""BasicSR datasets on the plugin's image reader."""

import re
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.utils.data import Dataset

from sodasr_plugin.data.image_cache import crop_random_patch
from sodasr_plugin.data.training_images import TrainingImages
from sodasr_plugin.dihedral import apply_transform
from sodasr_plugin.errors import LOG, SodaError
from sodasr_plugin.media.image import to_tensor
from sodasr_plugin.media.index import ImageIndex, index_images
from sodasr_plugin.media.reader import ImageFile
from sodasr_plugin.schema import Options, UserPath, parse_value


class BackendOptions(Options):
    type: Literal["disk", "lmdb"] = "disk"


class DatasetOptions(Options):
    type: str = Field(default="UnlabeledImageDataset", description="For validation, also `PairedPhotoDataset`.")
    name: str = "photos"
    dataroot_lq: UserPath = Field(description="A directory of images, one photo, or a BasicSR LMDB.")
    dataroot_gt: UserPath | None = Field(default=None, description="Ground truth. Only `PairedPhotoDataset` opens it.")
    recursive: bool = Field(
        default=False, description="Searches subdirectories even if the directory itself contains images."
    )
    photo_list: UserPath | None = Field(
        default=None, description="A JSON list of paths under `dataroot_lq`: train on only these, as one group."
    )
    lq_size: int = Field(default=24, ge=8, le=1024, description="The size of an LQ training patch.")
    pool_megapixels: PositiveFloat = Field(
        default=160, description="The size of the decoded image cache, at 3 bytes per pixel (6 for 16-bit)."
    )
    use_hflip: bool = Field(default=False, description="Flips the patches. Unsuitable for directional blur.")
    use_rot: bool = Field(default=False, description="Rotates the patches. Unsuitable for directional blur.")
    batch_size_per_gpu: PositiveInt = Field(
        default=8, description="If losses need both, half is real LQ patches and half is pseudo-HR."
    )
    num_worker_per_gpu: NonNegativeInt = Field(
        default=0, description="Images are cached decoded, so workers rarely help. They do not change the result."
    )
    # The rest are BasicSR's own.
    io_backend: BackendOptions = BackendOptions()
    use_shuffle: bool = True
    dataset_enlarge_ratio: PositiveFloat = 1
    prefetch_mode: Literal["cpu", "cuda"] | None = None
    num_prefetch_queue: PositiveInt = 1
    pin_memory: bool = False
    persistent_workers: bool = False
    phase: str = "train"
    scale: PositiveInt = 1

    def load_training_images(self) -> TrainingImages:
        return TrainingImages.load_images(self.dataroot_lq, self.recursive, self.photo_list, self.pool_megapixels)


class SampleKey(NamedTuple):
    """Identifies one training sample.

    The same key gives the same patches in any process, which makes resuming exact.
    """

    seed: int
    number: int


def _read_tensor(file: ImageFile) -> Tensor:
    return to_tensor(file.decode_image().pixels)


def _filter_readable(index: ImageIndex) -> list[ImageFile]:
    """Return the files that decode. Validation sets are small enough to check at the start."""
    files = []
    for file in index.files:
        try:
            file.decode_image()
            files.append(file)
        except SodaError as error:
            index.skipped.append(str(error))
    if not files:
        raise index.create_empty_error()
    for line in index.skipped:
        LOG.warning(f"Skipped: {line}")
    return files


class UnlabeledImageDataset(Dataset):
    """LQ images without ground truth.

    A training item has `lq`, a random patch; `group`, the index of its camera group; and `hr_patch`, an unrelated
    patch `scale` times as large that can serve as pseudo-HR. In validation, `lq` is a whole image.
    """

    def __init__(self, opt: dict[str, Any]) -> None:
        config = dict(opt)
        loaded = config.pop("loaded", None)  # A run passes the images that it has loaded.
        self.opt, self.options = opt, parse_value(DatasetOptions, config, f"datasets.{opt.get('phase', 'train')}")
        training = self.options.phase == "train"
        self.images: TrainingImages | None = (loaded or self.options.load_training_images()) if training else None
        self.files = (
            [] if training else _filter_readable(index_images(self.options.dataroot_lq, self.options.recursive))
        )

    def __len__(self) -> int:
        return self.images.cache.used if self.images else len(self.files)

    def __getitem__(self, key: int | SampleKey) -> dict[str, Any]:
        if self.images is None:
            assert isinstance(key, int)
            return {"lq": _read_tensor(self.files[key]).expand(3, -1, -1), "lq_path": str(self.files[key].path)}
        # Torch's generator is the only one that loader workers seed afresh in every epoch.
        rng = np.random.default_rng(key if isinstance(key, SampleKey) else int(torch.randint(2**62, ())))
        options, cache = self.options, self.images.cache
        region, transform = (
            cache.sample_region(rng),
            4 * options.use_hflip * int(rng.integers(2)) + options.use_rot * int(rng.integers(4)),
        )
        lq = apply_transform(crop_random_patch(region, options.lq_size, rng), transform)
        hr = apply_transform(
            crop_random_patch(cache.sample_region(rng), options.lq_size * options.scale, rng), int(rng.integers(8))
        )
        return {
            "lq": lq,
            "hr_patch": hr,
            "group": self.images.group_index_by_path[region.file.path],
            "lq_path": str(region.file.path),
        }


class PairedPhotoDataset(Dataset):
    """Whole photos with their ground truth, for scoring only.

    Files pair by name, ignoring the extension and an ending such as `_x4`, `_LR` or `_HR`.
    """

    def __init__(self, opt: dict[str, Any]) -> None:
        self.opt = opt
        option_path = f"datasets.{opt.get('phase', 'val')}"
        options = parse_value(DatasetOptions, {"phase": "val", **opt}, option_path)
        if options.dataroot_gt is None:
            raise SodaError(f"{option_path}.dataroot_gt: this option is required")
        images, all_gt_files = (
            _filter_readable(index_images(root, options.recursive))
            for root in (options.dataroot_lq, options.dataroot_gt)
        )
        gt_images: dict[str, list[ImageFile]] = {}
        for gt in all_gt_files:
            for name in set(_list_pairing_keys(gt)):
                gt_images.setdefault(name, []).append(gt)
        self.pairs = []
        for image in images:
            matches = next((gt_images[name] for name in _list_pairing_keys(image) if name in gt_images), [])
            if len(matches) != 1:
                raise SodaError(f"{image.path} has {len(matches)} files of its name in {options.dataroot_gt}, not one")
            # A reduction rounds sizes down, so the truth may be up to `scale - 1` pixels larger.
            if tuple(size // options.scale for size in matches[0].size) != image.size:
                sizes = ["x".join(map(str, file.size[::-1])) for file in (matches[0], image)]
                raise SodaError(
                    f"{matches[0].path} ({sizes[0]}) is not {options.scale} times {image.path} ({sizes[1]})"
                )
            self.pairs.append((image, matches[0]))
        self.scale = options.scale

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> dict[str, Any]:
        image, gt_file = self.pairs[index]
        gt = _read_tensor(gt_file)[:, : image.size[0] * self.scale, : image.size[1] * self.scale]
        return {"lq": _read_tensor(image).expand(3, -1, -1), "gt": gt.expand(3, -1, -1), "lq_path": str(image.path)}


def _list_pairing_keys(file: ImageFile) -> tuple[str, ...]:
    """Return the names by which a file may be paired, the most specific first."""
    bare = re.sub(r"[_-]?x\d$|[_-](lr|hr|lq|gt)\d?$", "", file.path.stem, flags=re.IGNORECASE)
    names = (file.path.name, file.path.stem, bare)
    return *(f"/{file.relative.parent}/{name}" for name in names), *names
