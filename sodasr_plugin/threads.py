"""Fewer CPU threads while other processes compete for the cores.

A training step is hundreds of short parallel regions, and each waits for its slowest thread. When that thread has to
queue for a core, one thread is faster than several.
"""

import os
import time
from pathlib import Path

import torch

_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")
"""Linux only. Its second field is the time that the thread has waited for a core, in nanoseconds."""
_INTERVAL_SECONDS = 0.5
_RECOVERY_SECONDS = 20
_CONTENDED_WAIT_FRACTION = 0.15


class ThreadCountController:
    """Halves torch's thread count under contention, and retries the full count after 20 seconds without any.

    It does nothing if the user has set `OMP_NUM_THREADS`.
    """

    def __init__(self) -> None:
        self._max_thread_count = torch.get_num_threads()
        self._is_enabled = "OMP_NUM_THREADS" not in os.environ and _SCHEDULER_STATISTICS.exists()
        self._sample_time = self._contention_time = time.monotonic()
        self._wait_seconds = read_wait_seconds() if self._is_enabled else 0.0

    def update_thread_count(self) -> None:
        now = time.monotonic()
        if not self._is_enabled or now - self._sample_time < _INTERVAL_SECONDS:
            return
        wait_seconds = read_wait_seconds()
        if (wait_seconds - self._wait_seconds) / (now - self._sample_time) > _CONTENDED_WAIT_FRACTION:
            torch.set_num_threads(max(1, torch.get_num_threads() // 2))
            self._contention_time = now
        elif now - self._contention_time > _RECOVERY_SECONDS:
            self.restore_thread_count()
        self._sample_time, self._wait_seconds = now, wait_seconds

    def restore_thread_count(self) -> None:
        if torch.get_num_threads() != self._max_thread_count:
            torch.set_num_threads(self._max_thread_count)


def read_wait_seconds() -> float:
    return int(_SCHEDULER_STATISTICS.read_text().split()[1]) / 1e9
