"""The teacher: self-ensemble pseudo-labels, their confidence (Eq. 5-7), and the EMA update (Eq. 4)."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from sodasr_plugin.data.training_images import TrainingImages
from sodasr_plugin.dihedral import predict_transformed
from sodasr_plugin.errors import SodaError
from sodasr_plugin.image_ops import compute_luma, sort_by_gradient_energy
from sodasr_plugin.inference.wrapper import NetworkWrapper
from sodasr_plugin.networks.modules import interpolate_weights
from sodasr_plugin.networks.properties import get_reference_pair
from sodasr_plugin.soda.uncertainty import GumbelNoise, compute_confidence, compute_mean_and_variance
from sodasr_plugin.training.cuda_graphs import GraphedNetwork
from sodasr_plugin.training.options import CACHED_PATCH_SIZE, TeacherOptions
from sodasr_plugin.training.strategies import Batch


class Teacher:
    """Predicts pseudo-labels with `wrapper`'s network, averaged over a random subset of the dihedral `transforms`."""

    def __init__(
        self, wrapper: NetworkWrapper, options: TeacherOptions, transforms: tuple[int, ...], images: TrainingImages
    ) -> None:
        self.wrapper = wrapper
        self.options = options
        self.transforms = transforms if options.turn else (0,)
        self.uncertainty = options.uncertainty
        if self.uncertainty in ("gumbel", "auto"):
            with torch.no_grad(), GumbelNoise(options.tau) as noise:
                wrapper(get_reference_pair(wrapper.properties)[0].to(wrapper.device))
            if not noise.perturbation_count and self.uncertainty == "gumbel":
                raise SodaError("train.teacher.uncertainty: this network has no softmax or gate for gumbel; use views")
            self.uncertainty = "gumbel" if noise.perturbation_count else "views"
        is_graphable = self.uncertainty != "gumbel" and not options.bank
        self._network: Callable[[Tensor], Tensor] = GraphedNetwork(wrapper) if is_graphable else wrapper
        self.cache = PseudoLabelCache(self, images, options.bank) if options.bank else None

    def predict_pseudo_labels(self, batch: Batch) -> Batch:
        """Return `batch` with pseudo-labels and confidence. A `PseudoLabelCache` also replaces its LQ patches."""
        if self.cache:
            return self.cache.sample_patches(batch)
        pseudo_label, confidence = self.predict_with_confidence(batch.lq)
        return batch._replace(pseudo_label=pseudo_label, confidence=confidence)

    @torch.no_grad()
    def predict_with_confidence(self, lq: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, C, sH, sW) pseudo-label of `lq` (B, C, H, W), and its confidence of that shape or 1."""
        options = self.options
        transforms = [self.transforms[i] for i in torch.randperm(len(self.transforms))[: options.views].tolist()]

        def predict_ensemble_members() -> Tensor:
            return predict_transformed(self._network, lq, transforms, self.wrapper.pixels_per_pass)

        if self.uncertainty == "gumbel":
            with GumbelNoise(options.tau):  # Eq. 5
                samples = torch.stack([predict_ensemble_members().mean(0) for _ in range(options.passes)])
        else:
            samples = predict_ensemble_members()
        if self.uncertainty == "none" or len(samples) == 1:
            return samples.mean(0), lq.new_ones(())
        pseudo_label, variance = compute_mean_and_variance(samples)  # Eq. 6
        return pseudo_label, compute_confidence(variance, options.alpha, options.beta)  # Eq. 7

    @staticmethod
    def update_ema_weights(ema_network: nn.Module, student_network: nn.Module, decay: float) -> None:
        """Eq. 4: ema <- decay * ema + (1 - decay) * student."""
        interpolate_weights(ema_network, student_network, 1 - decay)

    def describe_settings(self) -> str:
        transform_count = min(self.options.views, len(self.transforms))
        has_variance = self.uncertainty == "gumbel" or (self.uncertainty == "views" and transform_count > 1)
        confidence = f"from {self.uncertainty}" if has_variance else "off"
        return f"self-ensemble of {transform_count}, confidence (Eq. 5-7) {confidence}"


class PseudoLabelCache:
    """`patch_count` LQ patches that an expensive teacher labels once. Each iteration crops its batch from them."""

    def __init__(self, teacher: Teacher, images: TrainingImages, patch_count: int) -> None:
        self.teacher = teacher
        files, patches = images.cache.sample_patches(patch_count + patch_count // 2, CACHED_PATCH_SIZE)
        order = sort_by_gradient_energy(patches)
        flat_count = patch_count // 8
        selected = torch.cat([order[: patch_count - flat_count], order[len(order) - flat_count :]])
        self.group_indices = torch.tensor([images.group_index_by_path[file.path] for file in files])[selected]
        patches = compute_luma(patches) if teacher.wrapper.properties.channels == 1 else patches
        self.lq = patches[selected].to(teacher.wrapper.device)

    @cached_property
    def predictions(self) -> tuple[Tensor, Tensor]:
        """Pseudo-labels and confidence. They do not depend on the iteration at which they are first used."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            results = [self.teacher.predict_with_confidence(patch) for patch in self.lq.split(1)]
        pseudo_labels = torch.cat([pseudo_label for pseudo_label, _ in results])
        return pseudo_labels, torch.cat([confidence.expand_as(pseudo_label) for pseudo_label, confidence in results])

    def sample_patches(self, batch: Batch) -> Batch:
        """Return `batch` with its LQ patches replaced by random labeled crops of the same size."""
        count, size = len(batch.lq), batch.lq.shape[-1]
        if size > CACHED_PATCH_SIZE:
            raise SodaError(f"train.teacher.bank: it requires an lq_size of at most {CACHED_PATCH_SIZE}, not {size}")
        indices = torch.randint(len(self.lq), (count,))
        tops, lefts = torch.randint(CACHED_PATCH_SIZE - size + 1, (2, count)).tolist()

        def crop_patches(images: Tensor) -> Tensor:
            scale = images.shape[-1] // CACHED_PATCH_SIZE
            return torch.stack([
                images[index, :, scale * top : scale * (top + size), scale * left : scale * (left + size)]
                for index, top, left in zip(indices.tolist(), tops, lefts, strict=True)
            ])  # fmt: skip

        pseudo_label, confidence = map(crop_patches, self.predictions)
        return Batch(crop_patches(self.lq), self.group_indices[indices], batch.hr_patches, pseudo_label, confidence)
