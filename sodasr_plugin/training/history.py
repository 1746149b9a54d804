"""The loss history of a run, and its progress bar."""

import torch
from torch import Tensor

from sodasr_plugin.progress import ProgressBar

_MAX_ROW_COUNT = 200


class LossHistory:
    """Averages logged values into about 200 rows. They stay on the device until they are requested."""

    def __init__(self, total_iterations: int, show_progress: bool) -> None:
        self._total_iterations = total_iterations
        self._show_progress = show_progress
        self._completed_iterations = 0
        self._progress_bar: ProgressBar | None = None
        self._latest_values: dict[str, Tensor] = {}
        self._pending_values: list[Tensor] = []
        self._device_rows: list[tuple[int, list[str], Tensor]] = []
        self._rows: list[dict[str, float]] = []

    def record_values(self, iteration: int, values: dict[str, Tensor]) -> None:
        self._latest_values = values
        if not values:
            return
        self._pending_values.append(torch.stack(list(values.values())))
        if iteration % max(1, self._total_iterations // _MAX_ROW_COUNT) == 0:
            self._device_rows.append((iteration, list(values), torch.stack(self._pending_values).nanmean(0)))
            self._pending_values = []
        if self._progress_bar is None:
            self._progress_bar = ProgressBar(
                "Adapting", self._total_iterations, "iterations", self._show_progress, self._completed_iterations
            )
        self._progress_bar.update()

    def get_latest_values(self) -> dict[str, float]:
        return {name: float(value) for name, value in self._latest_values.items()}

    def get_rows(self) -> list[dict[str, float]]:
        for iteration, names, means in self._device_rows:
            self._rows.append({"step": iteration, **dict(zip(names, means.tolist(), strict=True))})
        self._device_rows = []
        return self._rows

    def restore_rows(self, rows: list[dict[str, float]], completed_iterations: int) -> None:
        self._rows = rows
        self._completed_iterations = completed_iterations

    def close(self) -> None:
        if self._progress_bar is not None:
            self._progress_bar.close()
