"""The result of `upscale` and `enhance`, and its summary."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from sodasr_plugin.commands.output_plan import OutputPlan, UpscaleTask
from sodasr_plugin.media.formats import format_file_count
from sodasr_plugin.media.index import ImageIndex
from sodasr_plugin.ranks import get_rank


@dataclass(frozen=True)
class UpscaleResult:
    out: Path
    outputs: dict[Path, Path]
    """The finished output of each input."""
    written: int
    """How many of them this call wrote."""
    skipped: list[str]
    """A message for each input that has no current output."""
    notes: list[str]
    written_inputs: list[Path] = field(default_factory=list, kw_only=True)
    planned: dict[Path, Path] = field(default_factory=dict, kw_only=True)
    """With `dry_run` or `preview`, the outputs that a full run would write."""
    plan_description: list[str] = field(default_factory=list, kw_only=True)

    @staticmethod
    def from_plan(plan: OutputPlan, written: list[UpscaleTask]) -> UpscaleResult:
        """Raise `SodaError` if no input has an output."""
        if not (written or plan.done or plan.retained):
            raise ImageIndex(plan.root, skipped=plan.skipped).create_empty_error()
        outputs = _map_paths([*plan.done, *written])
        return UpscaleResult(
            plan.out,
            outputs,
            len(written),
            sorted(plan.skipped),
            plan.format_notes(),
            written_inputs=list(_map_paths(written)),
        )

    @staticmethod
    def from_unexecuted_plan(plan: OutputPlan, description: list[str]) -> UpscaleResult:
        outputs, planned = _map_paths(plan.done), _map_paths(plan.pending)
        return UpscaleResult(
            plan.out, outputs, 0, plan.skipped, plan.format_notes(), planned=planned, plan_description=description
        )

    def summary(self) -> str:
        """Return the text that the command prints. Under torchrun, it is empty except on rank 0."""
        return "".join(f"{line}\n" for line in self._list_summary_lines()) if get_rank() == 0 else ""

    def _list_summary_lines(self) -> list[str]:
        kept_count = len(self.outputs) - self.written
        kept = f", and kept {kept_count:,} from before" if kept_count else ""
        if self.planned or self.plan_description:
            status = f"A full run would write {format_file_count(self.planned)} to {self.out}"
        elif self.written == len(self.outputs) == 1:
            status = f"Wrote {next(iter(self.outputs.values()))}"
        else:
            status = f"Wrote {format_file_count(self.written_inputs)} to {self.out}{kept}"
        return [
            *self.plan_description,
            *(f"{source} -> {output}" for source, output in self.planned.items() if self.plan_description),
            *(f"Skipped: {line}" for line in self.skipped),
            *(f"Note: {line}" for line in self.notes),
            status,
        ]


def _map_paths(tasks: Iterable[UpscaleTask]) -> dict[Path, Path]:
    return dict(sorted((task.file.path, task.path) for task in tasks))
