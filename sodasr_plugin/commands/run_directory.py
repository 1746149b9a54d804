"""The output directory of `adapt`, and whether a run in it starts, resumes or is rejected."""

import shutil
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import write_atomically
from sodasr_plugin.options_file import dump_options, get_option, set_option
from sodasr_plugin.training.options_io import GENERATED_HEADER, OPTIONS_HEADER, read_run_options
from sodasr_plugin.training.state import find_latest_state

_RESTART_HINT = "pass --overwrite to start again, or choose another directory for -o"
_MUTABLE_OPTIONS = (
    *("train.total_iter", "train.strength", "logger", "val", "datasets.val", "num_gpu", "device"),
    *("precision", "train.optim_g.lr"),  # These two can fix a non-finite loss.
)
"""Options that may change when a run is resumed."""


class RunDirectory:
    def __init__(self, root: Path) -> None:
        self.root, self.run = root, root / "run"
        self.weights, self.export = root / "adapted.pth", root / "adapted.safetensors"
        self.options, self.report = root / "options.yml", root / "report.html"
        self._states, self._finished = self.run / "training_states", self.run / "finished"
        self._results = (self.weights, self.export, self.report)

    @property
    def completed_iterations(self) -> int:
        """The length of the last run whose results were written."""
        return int(self._finished.read_text()) if self._finished.exists() else 0

    def check_input_paths(self, *inputs: Path) -> None:
        """Reject inputs that the run would replace or move."""
        for path in inputs:
            if any(
                path.resolve().is_relative_to(output.resolve()) for output in (*self._results, self.options, self.run)
            ):
                raise SodaError(f"{path} is an input, and the run would replace it; choose another directory for -o")

    def resolve_options(
        self, planned: dict[str, Any], overrides: Collection[str], overwrite: bool
    ) -> tuple[dict[str, Any], bool]:
        """Return the options to run, and whether they resume an earlier run. Nothing is written.

        A resumed run keeps its stored options. Only the dotted keys in `overrides` are taken from `planned`, and only
        `_MUTABLE_OPTIONS` may differ.
        """
        state = None if overwrite or not self.options.exists() else find_latest_state(self._states)
        if state is None:
            is_generated = (
                self.options.exists()
                and self.options.read_bytes().startswith(GENERATED_HEADER)
                and not self.completed_iterations
            )
            for path in () if overwrite or is_generated else (*self._results, self.options, self.run):
                if path.exists():
                    raise SodaError(f"{path} exists already; {_RESTART_HINT}")
            return planned, False
        options, strength = read_run_options(self.options), "train.strength" in overrides
        for key in overrides:
            old, new = get_option(options, key), get_option(planned, key)
            if any(f"{key}.".startswith(f"{free}.") for free in _MUTABLE_OPTIONS):
                set_option(options, key, new)
            elif old != new:
                raise SodaError(f"{self.root} holds a run with {key}: {old}, not {new}; {_RESTART_HINT}")
        options["datasets"] = {key: block for key, block in options["datasets"].items() if block}
        steps, saved = options["train"]["total_iter"], int(state.stem)
        if steps <= self.completed_iterations and not (strength and steps == saved):
            completed = self.completed_iterations
            raise SodaError(
                f"{self.root} holds a finished run of {completed} iterations; raise --iters, {_RESTART_HINT}"
            )
        if steps < saved:
            raise SodaError(f"--iters: the run in {self.root} has already completed {saved} iterations")
        return options, True

    def begin_run(self, options: dict[str, Any], overwrite: bool) -> None:
        """Write the options file. With `overwrite`, archive the earlier run first, so that it is never resumed."""
        earlier = [path for path in (self.run, self.options, *self._results) if overwrite and path.exists()]
        if earlier:
            archive = Path(tempfile.mkdtemp(prefix=time.strftime("earlier_%Y%m%d_%H%M%S_"), dir=self.root))
            for path in earlier:  # Results stay until new ones pass the LR-consistency check.
                (shutil.copy2 if path in self._results else shutil.move)(path, archive / path.name)
        write_atomically(self.options, OPTIONS_HEADER + dump_options(options))

    def mark_finished(self, steps: int) -> None:
        write_atomically(self._finished, str(steps).encode())
