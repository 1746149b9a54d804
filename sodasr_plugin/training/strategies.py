"""Training strategies: how a batch of unlabeled patches becomes `TrainingTargets`."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sodasr_plugin.analysis.target_domain import TargetDomainAnalysis
from sodasr_plugin.data.image_cache import ImageCache, crop_random_patch
from sodasr_plugin.degradation.back_projection import correct_low_frequencies
from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import ASSETS
from sodasr_plugin.image_ops import compute_luma, downsample_bicubic
from sodasr_plugin.losses.terms import TrainingTargets
from sodasr_plugin.media.index import index_images
from sodasr_plugin.training.color_augmentation import augment_colors
from sodasr_plugin.training.options import TrainOptions

SHARP_PHOTO_DIRECTORY = ASSETS / "sharp_photos"
_TRAINABLE_PARAMETER_COUNT = 1.8e6
_EMPTY = torch.empty(0)


class Batch(NamedTuple):
    lq: Tensor
    """(B, C, H, W) real LQ patches."""
    group_indices: Tensor
    """(B,) the camera group of each, on the CPU."""
    hr_patches: Tensor
    """(N, C, sH, sW) larger patches of the same images."""
    pseudo_label: Tensor = _EMPTY
    confidence: Tensor = _EMPTY


class BatchRequirements(NamedTuple):
    """What the active losses read."""

    pseudo_labels: bool = True
    real_sr: bool = True
    hr_patches: bool = False


class SelfTraining:
    """The paper's strategy: the student learns the teacher's pseudo-labels of real LQ patches."""

    uses_pseudo_labels = False
    """Whether the strategy needs the teacher even if no loss does."""
    back_projects_pseudo_labels = False
    uses_hr_patches = True
    supplies_labels = False
    """Whether it replaces the batch and its pseudo-labels, so that no loss needs the teacher."""
    requirements = BatchRequirements()

    def split_batch(self, batch: Batch, micro_batch_count: int) -> list[Batch]:
        """Return the micro-batches. If both LQ and HR patches are needed, each gets half of the batch size."""
        if not (self.requirements.hr_patches and self.uses_hr_patches):
            tensors = (batch.lq, batch.group_indices, batch.hr_patches[:0])
        elif not len(batch.hr_patches):
            raise SodaError("training pairs need the `hr_patch` items that UnlabeledImageDataset provides")
        else:
            needs_lq = self.requirements.pseudo_labels or self.requirements.real_sr
            lq_count = max(1, len(batch.lq) // 2) if needs_lq else 0
            hr_patches = batch.hr_patches[min(lq_count, len(batch.hr_patches) - 1) :]
            tensors = (batch.lq[:lq_count], batch.group_indices[:lq_count], hr_patches)
        if micro_batch_count > min(len(tensor) for tensor in tensors if len(tensor)):
            raise SodaError("the device is out of memory; lower datasets.train.batch_size_per_gpu or lq_size")
        chunks = (tensor.tensor_split(micro_batch_count) for tensor in tensors)
        return [Batch(*chunk) for chunk in zip(*chunks, strict=True)]

    def build_targets(self, batch: Batch) -> TrainingTargets:
        hr_patches = batch.hr_patches
        return TrainingTargets(batch.lq, batch.pseudo_label, batch.confidence, batch.lq, hr_patches, hr_patches[:0])

    def get_trainable_fraction(self, parameter_count: int) -> float:
        """Resolve `learning_share: auto`. The last layers suffice to correct contrast and color."""
        return min(_TRAINABLE_PARAMETER_COUNT / parameter_count, 1)


class DegradationAwareTraining(SelfTraining):
    """Base of the strategies that use the estimated degradation."""

    def __init__(self, analysis: TargetDomainAnalysis, scale: int) -> None:
        self.analysis = analysis
        self.scale = scale


class SyntheticPairTraining(DegradationAwareTraining):
    """Also trains on pairs: pseudo-HR patches, and the same after the estimated degradation.

    Args:
        uses_hr_patches: Patches of the real images serve as pseudo-HR.
        uses_pseudo_labels: Corrected pseudo-labels do. They show the content at its real scale, which text needs.
        corrects_pseudo_labels: The losses on real LQ also get the corrected pseudo-labels.
    """

    def __init__(
        self,
        analysis: TargetDomainAnalysis,
        scale: int,
        uses_hr_patches: bool,
        uses_pseudo_labels: bool,
        corrects_pseudo_labels: bool,
    ) -> None:
        super().__init__(analysis, scale)
        self.uses_hr_patches = uses_hr_patches
        self.uses_pseudo_labels = uses_pseudo_labels
        self.corrects_pseudo_labels = corrects_pseudo_labels

    def build_targets(self, batch: Batch) -> TrainingTargets:
        pseudo_label, pseudo_hr, deconvolved_lq = batch.pseudo_label, batch.hr_patches, batch.lq
        if len(pseudo_label):
            deconvolved_lq = self.analysis.remove_blooming(deconvolved_lq, pseudo_label, batch.group_indices)
        if len(deconvolved_lq):
            deconvolved_lq = self.analysis.apply_wiener_filter(deconvolved_lq, batch.group_indices)
        if len(pseudo_label):
            downsampled_label = downsample_bicubic(pseudo_label, self.scale)
            deconvolved_lq = deconvolved_lq + self.analysis.extract_lost_chroma(downsampled_label, batch.group_indices)
            corrected = correct_low_frequencies(pseudo_label, deconvolved_lq)
            if self.corrects_pseudo_labels:
                pseudo_label = corrected
            if self.uses_pseudo_labels:
                pseudo_hr = torch.cat([pseudo_hr, corrected])
        lq = batch.lq if self.requirements.real_sr else batch.lq[:0]
        synthetic_lq = self.analysis.synthesize_lq(pseudo_hr, self.scale)
        return TrainingTargets(
            lq, pseudo_label, batch.confidence, deconvolved_lq, batch.hr_patches, pseudo_hr, synthetic_lq
        )


class PseudoLabelDistillation(DegradationAwareTraining):
    """Pairs each real LQ patch with its back-projected pseudo-label, for images too degraded to serve as pseudo-HR."""

    uses_pseudo_labels = True
    back_projects_pseudo_labels = True

    def build_targets(self, batch: Batch) -> TrainingTargets:
        pseudo_hr = self.analysis.back_project_pseudo_labels(batch.pseudo_label, batch.lq, batch.group_indices)
        deconvolved_lq = downsample_bicubic(pseudo_hr, self.scale)
        return TrainingTargets(batch.lq, pseudo_hr, batch.confidence, deconvolved_lq, batch.hr_patches, pseudo_hr)

    def get_trainable_fraction(self, parameter_count: int) -> float:
        """Detail that the first layers discard can only be restored by training them too."""
        return 1


class SharpPhotoTraining(DegradationAwareTraining):
    """Trains on bundled sharp photos after the estimated degradation, for photos too degraded to serve as pseudo-HR."""

    uses_hr_patches = False
    supplies_labels = True

    @cached_property
    def photos(self) -> ImageCache:
        return ImageCache(index_images(SHARP_PHOTO_DIRECTORY), megapixels=10)

    def build_targets(self, batch: Batch) -> TrainingTargets:
        rng, size = np.random.default_rng(int(torch.randint(2**62, ()))), batch.lq.shape[-1] * self.scale
        patches = [crop_random_patch(self.photos.sample_region(rng), size, rng) for _ in batch.lq]
        hr = torch.stack([patch.flip(2) if rng.integers(2) else patch for patch in patches])
        hr = (compute_luma(hr) if batch.lq.shape[1] == 1 else hr).to(batch.lq.device, non_blocking=True)
        hr = augment_colors(hr, batch.lq, rng)
        lq = self.analysis.synthesize_lq(hr, self.scale)
        return TrainingTargets(lq, hr, lq.new_ones(()), downsample_bicubic(hr, self.scale), batch.hr_patches, hr)


def select_strategy(
    analysis: TargetDomainAnalysis | None, train: TrainOptions, scale: int, is_adversarial: bool = False
) -> SelfTraining:
    """Return the strategy for `train.teacher.scenes`. An adversarial loss needs real patches whatever the content."""
    options = train.teacher
    if analysis is None:
        return SelfTraining()
    if options.scenes == "auto" and not analysis.is_lq_usable_as_hr:
        uses_sharp_photos = train.sharp_photo_weights and not analysis.has_graphics
        return (SharpPhotoTraining if uses_sharp_photos else PseudoLabelDistillation)(analysis, scale)
    uses_pseudo_labels = options.scenes is True
    uses_hr_patches = not uses_pseudo_labels or analysis.is_scale_invariant or is_adversarial
    return SyntheticPairTraining(analysis, scale, uses_hr_patches, uses_pseudo_labels, options.correct)
