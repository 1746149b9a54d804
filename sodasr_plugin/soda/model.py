"""SODAModel: source-free domain adaptation for super-resolution (Ai et al., CVPR 2024), as a BasicSR model."""

import copy
import inspect
from typing import Any

import torch
from basicsr.utils.registry import LOSS_REGISTRY
from torch import Tensor, nn

from sodasr_plugin import distributed
from sodasr_plugin.dihedral import ALL_TRANSFORMS, ORIENTATION_PRESERVING_TRANSFORMS
from sodasr_plugin.errors import LOG, SodaError
from sodasr_plugin.inference.wrapper import NetworkWrapper
from sodasr_plugin.losses.gan import GanTerm
from sodasr_plugin.losses.terms import StudentOutputs, TrainingTargets, sum_loss_parts
from sodasr_plugin.networks.modes import make_trainable
from sodasr_plugin.schema import build_component
from sodasr_plugin.soda.discriminator import build_discriminator
from sodasr_plugin.soda.student import Student, wrap_in_ddp
from sodasr_plugin.soda.teacher import Teacher
from sodasr_plugin.training.base_model import SODABaseModel, retry_on_out_of_memory
from sodasr_plugin.training.loss_config import (
    PAPER_LOSS_KEYS,
    build_loss_terms,
    describe_losses,
    resolve_auto_weights,
    select_sharp_photo_configs,
    uses_synthetic_pairs,
    validate_loss_configs,
)
from sodasr_plugin.training.optimizers import (
    build_optimizer,
    build_scheduler,
    estimate_learning_rate,
    freeze_early_layers,
)
from sodasr_plugin.training.strategies import BatchRequirements, select_strategy


class SODAModel(SODABaseModel):
    """Adapts `network_g` to unlabeled LQ images. The method is `optimize_parameters`."""

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        if self.is_train:
            self._build_losses_and_strategy()
            self._build_networks()
            self._build_optimizers()
            LOG.info(self._describe_configuration())

    @retry_on_out_of_memory
    def optimize_parameters(self, current_iter: int) -> None:
        """Run one training iteration. The equation numbers are the paper's."""
        self.begin_step(current_iter)
        if self.keeps_source_weights:
            return self.skip_step()
        for batch in self.strategy.split_batch(self.batch, self.micro_batch_count):
            if self.uses_teacher:
                batch = self.teacher.predict_pseudo_labels(batch)  # Self-ensemble, Eq. 5-7
            targets = self.strategy.build_targets(batch)
            outputs = self.student.predict_outputs(targets)  # WAT, Eq. 1-3
            sr, losses = outputs.sr, {}
            with self.student.wrapper.create_autocast_context():
                if self.cri_pix:  # Eq. 8
                    confidence = [targets.confidence.expand_as(sr)] if self.pixel_loss_accepts_confidence else []
                    losses["l_rec"] = sum_loss_parts(self.cri_pix(sr, targets.pseudo_label, *confidence))
                if self.cri_perceptual:  # The perceptual term of Eq. 12
                    losses["l_percep"] = sum_loss_parts(self.cri_perceptual(sr, targets.pseudo_label))
                if self.cri_low:  # Eq. 9
                    losses["l_low"] = sum_loss_parts(self.cri_low(outputs.downsampled_sr, targets.deconvolved_lq))
                if self.cri_high:  # Eq. 10
                    losses["l_high_g"] = self.cri_high(sr, targets.lq, self.net_d)
                losses |= {name: term(outputs, targets) for name, term in self.extra_terms.items()}  # Ours
            self.backpropagate_loss(torch.stack(list(losses.values())).sum())  # Eq. 12
            losses |= self.backpropagate_discriminator_loss(outputs, targets)  # Eq. 11
            self.record_losses(losses, targets.confidence if self.uses_teacher else None)
        if self.monitor.has_finite_gradients(current_iter, self.total_loss, self.optimizers):
            self.step_optimizers()
            if self.uses_ema:
                self.teacher.update_ema_weights(self.net_g_ema, self.net_g, self.train_options.ema_decay)  # Eq. 4
        return self.end_step()

    def backpropagate_discriminator_loss(self, outputs: StudentOutputs, targets: TrainingTargets) -> dict[str, Tensor]:
        """Accumulate the discriminator's gradients, if there is one. Returns its loss by log key."""
        if self.cri_high:
            name, loss = "l_high_d", self.cri_high.compute_discriminator_loss(outputs.sr, targets.lq, self.parallel_d)
        elif self.gan_term:
            name, loss = "l_gan_d", self.gan_term.compute_discriminator_loss(outputs, targets, self.parallel_d)
        else:
            return {}
        self.backpropagate_loss(loss)
        return {name: loss}

    def _build_losses_and_strategy(self) -> None:
        train = self.train_options
        configs = validate_loss_configs(train, self.options.scale)
        if uses_synthetic_pairs(configs):
            self.analyze_target_domain()
        pseudo_label_weight = self.analysis.pseudo_label_weight if self.analysis else None
        configs = resolve_auto_weights(configs, pseudo_label_weight, train.teacher.least_weight)
        is_adversarial = bool(configs.keys() & {"high_freq_opt", "gan_opt"})
        self.strategy = select_strategy(self.analysis, train, self.properties.scale, is_adversarial)
        if self.strategy.supplies_labels:
            configs = select_sharp_photo_configs(train)
        if not self.strategy.back_projects_pseudo_labels and "reconciled_opt" in configs:
            del configs["reconciled_opt"]
            LOG.info(f"train.reconciled_opt is inactive: {type(self.strategy).__name__} has no back-projected targets.")
        if not configs:
            if self.strategy.supplies_labels:
                raise SodaError("train.sharp_photo_weights: none of its losses is enabled under train")
            raise SodaError("train.reconciled_opt: it cannot be the only loss; see train.teacher.scenes")
        self.loss_configs = configs

        def build_loss(key: str) -> Any:
            if key not in configs:
                return None
            return build_component(LOSS_REGISTRY, configs[key], f"train.{key}").to(self.device)

        self.cri_pix, self.cri_perceptual, self.cri_low, self.cri_high = map(build_loss, PAPER_LOSS_KEYS)
        # BasicSR's pixel losses call the confidence map `weight`.
        pixel_parameters = inspect.signature(self.cri_pix.forward).parameters if self.cri_pix else ()
        self.pixel_loss_accepts_confidence = "confidence" in pixel_parameters or "weight" in pixel_parameters
        self.extra_terms = {name: term.to(self.device) for name, term in build_loss_terms(configs).items()}
        terms = self.extra_terms.values()
        self.gan_term = next((term for term in terms if isinstance(term, GanTerm)), None)
        self.uses_teacher = not self.strategy.supplies_labels and bool(
            self.cri_pix
            or self.cri_perceptual
            or self.strategy.uses_pseudo_labels
            or any(term.uses_pseudo_labels for term in terms)
        )
        self.strategy.requirements = BatchRequirements(
            pseudo_labels=self.uses_teacher,
            real_sr=any(key in configs for key in PAPER_LOSS_KEYS) or any(term.uses_real_lq for term in terms),
            hr_patches=any(term.uses_synthetic_pairs or term.uses_hr_patches for term in terms),
        )

    def _build_networks(self) -> None:
        options, train = self.options, self.train_options
        self.net_g = copy.deepcopy(self.net_g)
        make_trainable(self.net_g, self.properties)
        self.net_g_ema = copy.deepcopy(self.net_g).requires_grad_(False)
        trainable_fraction = train.learning_share
        if trainable_fraction == "auto":
            parameter_count = sum(parameter.numel() for parameter in self.net_g.parameters())
            trainable_fraction = self.strategy.get_trainable_fraction(parameter_count)
        freeze_early_layers(self.net_g, self.properties, trainable_fraction)
        self.teacher = self._build_teacher()
        self.student = Student(self.net_g, self.properties, options, uses_bicubic_downsampling=bool(self.analysis))
        self.net_wat = self.student.wat
        if self.cri_high or self.gan_term:
            self.net_d = build_discriminator(options, self.properties, self.cri_high).to(self.device)
            self.parallel_d: nn.Module = wrap_in_ddp(self.net_d, options)
            if self.gan_term:
                self.gan_term.discriminator = self.net_d

    def _build_teacher(self) -> Teacher:
        options, analysis = self.train_options.teacher, self.analysis
        trusts_source = analysis is not None and analysis.pseudo_label_weight > 0.5
        is_ema = options.weights == "ema" or (options.weights == "auto" and not trusts_source)
        transforms = ALL_TRANSFORMS
        if is_ema and not self.is_distillation and not options.bank:
            wrapper = NetworkWrapper(self.net_g_ema, self.properties, self.options.precision)
            if analysis and analysis.is_directional:  # The teacher learns to invert a blur of one orientation.
                transforms = ORIENTATION_PRESERVING_TRANSFORMS
        else:
            wrapper = NetworkWrapper(self.baseline.network, self.baseline.properties, self.options.precision)
        return Teacher(wrapper, options, transforms, self.resources.training_images)

    def _build_optimizers(self) -> None:
        train, student_options = self.train_options, self.train_options.optim_g
        if student_options.lr == "auto":
            learning_rate = distributed.broadcast_from_rank_zero(
                lambda: estimate_learning_rate(self.net_g, self.properties, student_options.type)
            )
            student_options = student_options.model_copy(update={"lr": learning_rate * student_options.auto_factor})
        networks = ((self.net_g, student_options), (self.net_wat, train.optim_wat), (self.net_d, train.optim_d))
        self.optimizers = [build_optimizer(network, config) for network, config in networks if network is not None]
        self.schedulers = [build_scheduler(optimizer, train) for optimizer in self.optimizers]

    def _describe_configuration(self) -> str:
        train = self.train_options
        lines = [
            "Active parts and effective loss weights:",
            f"Strategy: {type(self.strategy).__name__}",
            f"Teacher: {self.teacher.describe_settings() if self.uses_teacher else 'not used by any loss'}",
            f"EMA (Eq. 4): {f'decay {train.ema_decay}' if train.ema_decay else 'off'}",
            f"WAT (Eq. 1-3): {f'probability {train.wat_probability}' if self.net_wat else 'off'}",
            *describe_losses(self.loss_configs),
        ]
        return "\n\t".join(lines)
