"""Detecting non-finite iterations and stop signals, consistently on all ranks."""

import signal
import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from sodasr_plugin import distributed, ranks
from sodasr_plugin.errors import LOG, SodaError


class DeferredSignals:
    """Defers Ctrl-C and SIGTERM to the end of the iteration. A second Ctrl-C takes effect immediately."""

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[signal.Signals, Any] = {}

    def defer_signals(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous = {
                index: signal.signal(index, self._record_signal) for index in (signal.SIGINT, signal.SIGTERM)
            }

    def release_signals(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())
        self.received = 0

    def _record_signal(self, index: int, _: FrameType | None) -> None:
        # Under torchrun one Ctrl-C arrives twice: from the terminal, and from the launcher.
        if self.received == index == signal.SIGINT and not ranks.should_train_collectively():
            raise KeyboardInterrupt
        self.received = index


SIGNALS = DeferredSignals()


class NonFiniteMonitor:
    def __init__(self, max_bad_steps: int) -> None:
        self.max_bad_steps = max_bad_steps
        self.non_finite_step_count = 0
        self.stop_signal = 0

    def has_finite_gradients(self, step: int, loss: Tensor, optimizers: Sequence[torch.optim.Optimizer]) -> bool:
        """Return whether the loss and all gradients are finite on every rank. It is an iteration's only device sync."""
        gradients = [
            p.grad for o in optimizers for group in o.param_groups for p in group["params"] if p.grad is not None
        ]
        is_non_finite = ~(loss.detach() + torch.nn.utils.get_total_norm(gradients)).isfinite()
        skip = self.synchronize_flags(is_non_finite)
        self.non_finite_step_count = self.non_finite_step_count + 1 if skip else 0
        if self.non_finite_step_count >= self.max_bad_steps:
            raise SodaError(
                f"the loss was not finite for {self.non_finite_step_count} steps in a row, up to step {step}; "
                "saved checkpoints are valid, so lower train.optim_g.lr or set precision: fp32, and resume"
            )
        if skip:
            LOG.warning(f"Step {step} was skipped: its loss or gradient is not finite.")
        return not skip

    def synchronize_flags(self, is_non_finite: Tensor) -> bool:
        """Return whether any rank is non-finite, and set `stop_signal`. Every iteration must call it once."""
        flags = torch.stack([is_non_finite.long(), torch.full_like(is_non_finite, SIGNALS.received, dtype=torch.long)])
        skip, self.stop_signal = distributed.reduce_maximum(flags).tolist()
        return bool(skip)
