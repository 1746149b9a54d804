"""Everything that BasicSR requires of a model except the training step: setup, validation, saving and resuming."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch
from basicsr.models.base_model import BaseModel
from torch import Tensor, nn

from sodasr_plugin import distributed
from sodasr_plugin.analysis.consistency import ConsistencyResult, check_lr_consistency
from sodasr_plugin.analysis.policy import MAX_DISTILLATION_INTERPOLATION_WEIGHT, AdaptationStatus
from sodasr_plugin.analysis.target_domain import TargetDomainAnalysis, analyze_target_domain
from sodasr_plugin.devices import is_out_of_memory
from sodasr_plugin.errors import LOG, DivergenceError, NoUsableImagesError, RunInterrupted, SodaError
from sodasr_plugin.evaluation.validation import Validator, ValOptions
from sodasr_plugin.image_ops import compute_luma
from sodasr_plugin.inference.tiling import upscale_tensor
from sodasr_plugin.inference.wrapper import NetworkWrapper, move_to_device
from sodasr_plugin.networks.checkpoint import copy_state_dict, find_non_finite_weight, hash_weights, save_file
from sodasr_plugin.networks.modes import refresh_fused_weights
from sodasr_plugin.networks.modules import interpolate_weights
from sodasr_plugin.report.text import describe_adaptation, describe_analysis
from sodasr_plugin.schema import parse_value
from sodasr_plugin.threads import ThreadCountController
from sodasr_plugin.training.history import LossHistory
from sodasr_plugin.training.monitor import SIGNALS, NonFiniteMonitor
from sodasr_plugin.training.optimizers import restore_optimizer, serialize_optimizer
from sodasr_plugin.training.options import RunOptions
from sodasr_plugin.training.resources import RunResources
from sodasr_plugin.training.state import write_state
from sodasr_plugin.training.strategies import Batch, select_strategy

_FINAL_ITERATION = -1
"""What BasicSR passes to `save` after its loop."""


def retry_on_out_of_memory(optimize: Callable[[Any, int], None]) -> Callable[[Any, int], None]:
    """Repeat an iteration with twice as many micro-batches, unless it has updated weights or other ranks wait on it."""

    @wraps(optimize)
    def optimize_with_retry(model: SODABaseModel, current_iter: int) -> None:
        while True:
            try:
                return optimize(model, current_iter)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if model.options.dist or model.has_stepped_optimizers:
                raise SodaError("the device is out of memory; lower datasets.train.batch_size_per_gpu or lq_size")
            model.micro_batch_count *= 2
            LOG.warning(
                f"The device ran out of memory; each batch now runs as {model.micro_batch_count} micro-batches."
            )

    return optimize_with_retry


class SODABaseModel(BaseModel):
    """`net_g` is the student and `net_g_ema` its EMA. Until a subclass copies them, both are the source network."""

    device: torch.device
    batch: Batch
    total_loss: Tensor

    def __init__(self, opt: dict[str, Any]) -> None:
        self.options = options = parse_value(RunOptions, {k: v for k, v in opt.items() if k != "resources"})
        super().__init__(opt)
        self.device = self.device if options.device == "auto" else torch.device(options.device)
        self.resources: RunResources = opt.get("resources") or RunResources(options)
        self.source = self.resources.source
        self.baseline = self.resources.baseline
        self.properties = self.source.properties
        self.is_distillation = self.baseline is not self.source
        self.net_g = self.net_g_ema = move_to_device(self.source.network, self.properties, self.device)
        if self.is_distillation:
            move_to_device(self.baseline.network, self.baseline.properties, self.device)
        self.net_wat: nn.Module | None = None
        self.net_d: nn.Module | None = None
        self.analysis: TargetDomainAnalysis | None = None
        self.consistency: ConsistencyResult | None = None
        """Set by the check at the end of training."""
        self.iteration = 0
        self.seed = options.manual_seed or 0
        self.micro_batch_count = 1
        self.has_stepped_optimizers = False
        self.thread_controller = ThreadCountController()
        self.validator = Validator(options.val or ValOptions(), options.path.log, options.path.visualization)
        if self.is_train:
            self.train_options = train = options.get_train_options()
            self.monitor = NonFiniteMonitor(train.max_bad_steps)
            show_progress = options.logger.console == "bar" and distributed.is_rank_zero()
            self.loss_history = LossHistory(train.total_iter, show_progress)
            datasets = self.resources.validation_sets if options.val else []
            if self.resources.completed_iterations:
                self.validator.load_earlier_scores(self.resources.completed_iterations)
            distributed.broadcast_from_rank_zero(
                lambda: self.validator.score_source_model(self.get_baseline_model(), datasets)
            )

    def analyze_target_domain(self) -> None:
        """Set `analysis`. A resumed run reuses the stored one if the images and `train.camera` are unchanged."""
        images, options = self.resources.training_images, self.train_options.camera
        if self.is_distillation:  # The student must learn the teacher whatever the domain gap.
            options = options.model_copy(update={"strength": 1.0})
        stored = self.resources.stored_analysis
        if stored and stored["images_hash"] == images.content_hash and stored["options"] == options.to_dict():
            analysis = TargetDomainAnalysis.from_dict(stored)
        elif options.is_custom:  # A class from the user's file cannot be pickled for other ranks.
            analysis = analyze_target_domain(self.get_baseline_model(), images, options)
        else:
            analysis = distributed.broadcast_from_rank_zero(
                lambda: analyze_target_domain(self.get_baseline_model(), images, options)
            )
        strategy = select_strategy(analysis, self.train_options, self.properties.scale)
        if options.strength == "auto" and strategy.back_projects_pseudo_labels:
            weight = min(analysis.interpolation_weight, MAX_DISTILLATION_INTERPOLATION_WEIGHT)
            analysis = replace(analysis, interpolation_weight=weight)
        self.analysis = analysis
        LOG.info("\n\t".join([*describe_analysis(analysis), f"Strength: {analysis.interpolation_weight:.2f}"]))
        statuses = {group.plan.status for group in analysis.groups}
        if self.is_distillation and statuses == {AdaptationStatus.INSUFFICIENT_DETAIL}:
            raise NoUsableImagesError("the photos contain too little detail for distillation; add more")

    @property
    def trained_networks(self) -> dict[str, nn.Module]:
        networks = {"student": self.net_g, "teacher": self.net_g_ema, "wat": self.net_wat, "discriminator": self.net_d}
        return {name: network for name, network in networks.items() if network is not None}

    @property
    def uses_ema(self) -> bool:
        return self.is_train and self.train_options.ema_decay > 0 and self.iteration > self.train_options.ema_start

    @property
    def keeps_source_weights(self) -> bool:
        return self.analysis is not None and self.analysis.interpolation_weight == 0

    @property
    def interpolation_weight(self) -> float:
        """w in adapted = (1 - w) * source + w * trained."""
        if self.consistency:
            return self.consistency.interpolation_weight
        return (self.analysis.interpolation_weight if self.analysis else 1) * self.train_options.strength

    def get_baseline_model(self) -> NetworkWrapper:
        """Return the network that the adapted model must improve on."""
        return NetworkWrapper(self.baseline.network, self.baseline.properties, "fp32")

    def build_adapted_model(self, interpolation_weight: float | None = None) -> NetworkWrapper:
        """Return the network that is scored and saved: the source interpolated toward the students' average.

        After n updates the EMA is decay**n * source + (1 - decay**n) * average, so the source's part is divided out.
        Before `ema_start`, the latest student takes the place of the average.
        """
        if not self.is_train:
            return self.get_baseline_model()
        network, train = copy.deepcopy(self.source.network), self.train_options
        if weight := self.interpolation_weight if interpolation_weight is None else interpolation_weight:
            bias_correction = 1 - train.ema_decay ** (self.iteration - train.ema_start) if self.uses_ema else 1
            interpolate_weights(network, self.net_g_ema if self.uses_ema else self.net_g, weight / bias_correction)
            refresh_fused_weights(network, self.properties)
        return NetworkWrapper(network, self.properties, "fp32")

    def feed_data(self, data: dict[str, Any]) -> None:
        """Take `lq` and, for training pairs, `hr_patch` and `group`. Ground truth is never read."""

        def move_images(images: Tensor) -> Tensor:
            images = images.to(self.device, non_blocking=True)
            return compute_luma(images) if self.properties.channels == 1 else images

        self.lq = move_images(data["lq"])
        group_indices = data["group"].cpu() if "group" in data else torch.zeros(len(self.lq), dtype=torch.long)
        self.batch = Batch(self.lq, group_indices, move_images(data["hr_patch"]) if "hr_patch" in data else self.lq[:0])

    def begin_step(self, iteration: int) -> None:
        """Clear the gradients and seed from the iteration, so that resuming needs no generator state."""
        self.iteration = iteration
        self.has_stepped_optimizers = False
        self.total_loss = torch.zeros((), device=self.device)
        self._step_values: dict[str, Tensor] = {}
        self.thread_controller.update_thread_count()
        seed = int(np.random.SeedSequence([self.seed, self.options.rank, iteration]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def backpropagate_loss(self, loss: Tensor) -> None:
        """Accumulate the gradients of one micro-batch's `loss`."""
        (loss / self.micro_batch_count).backward()
        self.total_loss = self.total_loss + loss.detach()

    def record_losses(self, losses: dict[str, Tensor], confidence: Tensor | None) -> None:
        """Add one micro-batch to the iteration's logged means."""
        values = {} if confidence is None else {"confidence": confidence.mean(), "confidence_min": confidence.min()}
        for name, value in (values | losses).items():
            self._step_values[name] = self._step_values.get(name, 0) + value.detach().float() / self.micro_batch_count

    def step_optimizers(self) -> None:
        self.has_stepped_optimizers = True
        for optimizer in self.optimizers:
            optimizer.step()

    def skip_step(self) -> None:
        """End an iteration that trains nothing. The ranks must still agree on whether to stop."""
        self.monitor.synchronize_flags(self.total_loss)
        self.end_step()

    def end_step(self) -> None:
        """Log the iteration. If a signal has arrived, save and raise `RunInterrupted`."""
        self.loss_history.record_values(self.iteration, self._step_values)
        if self.monitor.stop_signal:
            self.save(0, self.iteration)
            self.loss_history.close()
            hint = "To continue, repeat the command (for train, with --auto_resume)."
            LOG.warning(f"Stopped and saved at iteration {self.iteration}. {hint}")
            raise RunInterrupted(self.monitor.stop_signal)

    def update_learning_rate(self, current_iter: int, warmup_iter: int = -1) -> None:
        with warnings.catch_warnings():  # torch expects an optimizer step first; a skipped or replayed one has none.
            warnings.filterwarnings("ignore", "Detected call of|Seems like")
            super().update_learning_rate(current_iter, warmup_iter)

    @property
    def log_dict(self) -> dict[str, float]:
        return self.loss_history.get_latest_values()

    def test(self) -> None:
        wrapper = self.build_adapted_model()
        self.output = torch.stack([upscale_tensor(wrapper, lq, self.validator.options.tile) for lq in self.lq])

    def get_current_visuals(self) -> dict[str, Tensor]:
        return {"lq": self.lq.cpu(), "result": self.output.cpu()}

    def validation(self, dataloader: Any, current_iter: int | str, tb_logger: Any, save_img: bool = False) -> None:
        dataset = dataloader.dataset
        # BasicSR validates again after its loop. The weights differ only if the final check has reduced the change.
        is_unchanged = self.consistency is not None and self.consistency.accepted_fraction == 1
        if not distributed.is_rank_zero() or (is_unchanged and self.validator.has_scored(dataset, current_iter)):
            return
        if self.is_train and self.validator.options.learners:
            for role, network in (("student", self.net_g), ("teacher", self.net_g_ema)):
                wrapper = NetworkWrapper(network, self.properties, "fp32")
                self.validator.score_network(wrapper, dataset, current_iter, tb_logger, role=role)
        suffix = None if self.is_train else self.validator.options.suffix
        self.metric_results = self.validator.score_network(
            self.build_adapted_model(), dataset, current_iter, tb_logger, save_img, suffix
        )

    def save(self, epoch: int, current_iter: int) -> None:
        """Save the networks, then the state. After the last iteration, check the adapted model and save it last."""
        for network in (self.net_g, self.net_g_ema):
            refresh_fused_weights(network, self.properties)
        if current_iter == _FINAL_ITERATION:
            self.loss_history.close()
            self.consistency = distributed.broadcast_from_rank_zero(self._check_adapted_model)
        distributed.broadcast_from_rank_zero(self._write_checkpoints)
        if current_iter == _FINAL_ITERATION:
            SIGNALS.release_signals()

    def _check_adapted_model(self) -> ConsistencyResult:
        result = check_lr_consistency(
            self.get_baseline_model(),
            self.build_adapted_model,
            self.interpolation_weight,
            self.resources.training_images,
            self.analysis,
        )
        if self.is_distillation and result.accepted_fraction < 1:  # Interpolation cannot improve a distilled student.
            raise DivergenceError(
                "distillation failed: the student's LR-consistency error exceeds the limit that the teacher's sets "
                f"({result.before.lr_consistency_error:.1f}); increase --iters (currently {self.iteration})"
            )
        log = LOG.info if result.accepted_fraction == 1 else LOG.warning
        log(" ".join(describe_adaptation(result, self.analysis)))
        return result

    def _write_checkpoints(self) -> None:
        model_directory = Path(self.opt["path"]["models"])
        weights = {name: copy_state_dict(network) for name, network in self.trained_networks.items()}
        if any(map(find_non_finite_weight, weights.values())):
            raise SodaError(
                f"the weights at iteration {self.iteration} are not finite and were not saved; lower train.optim_g.lr"
            )
        checkpoint = {"params": weights["student"], "params_ema": weights["teacher"]}
        save_file(model_directory / f"net_g_{self.iteration}.pth", checkpoint)
        content = {
            "source_hash": hash_weights(self.source.checkpoint.weights),
            "seed": self.seed,
            "networks": weights,
            "optimizers": [serialize_optimizer(optimizer) for optimizer in self.optimizers],
            "has_synthetic_pairs": self.analysis is not None,
            "analysis": self.analysis.to_dict() if self.analysis and not self.analysis.options.is_custom else None,
            "history": self.loss_history.get_rows(),
        }
        write_state(Path(self.opt["path"]["training_states"]), self.iteration, content)
        if self.consistency:
            adapted_weights = copy_state_dict(self.build_adapted_model().network)
            save_file(model_directory / "net_g_latest.pth", dict.fromkeys(("params", "params_ema"), adapted_weights))

    def resume_training(self, resume_state: dict[str, Any]) -> None:
        if resume_state["source_hash"] != hash_weights(self.source.checkpoint.weights):
            raise SodaError(f"the run to resume started from another source than {self.source.checkpoint.path}")
        has_same_networks = resume_state["networks"].keys() == self.trained_networks.keys()
        if not has_same_networks or resume_state["has_synthetic_pairs"] != bool(self.analysis):
            raise SodaError(
                "the run to resume had other parts enabled: network_wat, an adversarial loss or a pair loss"
            )
        for name, network in self.trained_networks.items():
            try:
                network.load_state_dict(resume_state["networks"][name])
            except RuntimeError:
                raise SodaError(f"the run to resume had a {name} network with other arguments") from None
        for optimizer, stored in zip(self.optimizers, resume_state["optimizers"], strict=True):
            restore_optimizer(optimizer, stored)
        self.iteration = resume_state["iter"]
        self.loss_history.restore_rows(resume_state["history"], self.iteration)
        # The schedule is replayed rather than restored, so that an extended run gets a longer one.
        for iteration in range(1, self.iteration + 1):
            self.update_learning_rate(iteration, self.train_options.warmup_iter)
