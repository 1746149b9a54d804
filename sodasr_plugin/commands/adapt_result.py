"""The result of `adapt`, and its summary."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from sodasr_plugin import distributed
from sodasr_plugin.analysis.consistency import ConsistencyResult
from sodasr_plugin.analysis.target_domain import TargetDomainAnalysis
from sodasr_plugin.commands.adapt_report import ScoreRow, Summary
from sodasr_plugin.commands.run_directory import RunDirectory
from sodasr_plugin.evaluation.scoring import Scores, average_scores, score_dataset
from sodasr_plugin.image_ops import upsample_bicubic
from sodasr_plugin.progress import format_count
from sodasr_plugin.report.text import describe_adaptation, describe_analysis
from sodasr_plugin.soda.model import SODAModel

_METRICS = {
    "psnr": ("PSNR", " dB", 2, 1),
    "ssim": ("SSIM", "", 4, 1),
    "lpips": ("LPIPS", "", 4, -1),
    "dists": ("DISTS", "", 4, -1),
}
"""Each metric's name, unit, decimal places, and the sign of an improvement."""


@dataclass(frozen=True)
class AdaptResult:
    weights: Path
    export: Path | None
    """Safetensors, where spandrel has the architecture or the source was safetensors."""
    options: Path
    report: Path
    network: str
    photos_used: int
    photos_found: int
    skipped: list[str]
    steps: int
    seconds: float
    calibration: TargetDomainAnalysis | None
    """Each group's degradation and plan. None without a pair loss."""
    outcome: ConsistencyResult
    """The result of the LR-consistency check."""
    scores: dict[str, tuple[float, float]]
    """Each metric before and after. Empty without test pairs."""
    scores_by_image: dict[str, dict[Path, Scores]]
    """Each test photo's scores under `bicubic`, the `source` and the `result`."""

    @classmethod
    def create_from(cls, model: SODAModel, directory: RunDirectory, export: Path | None, seconds: float) -> AdaptResult:
        assert model.consistency
        cache, scale, scores_by_image = (
            model.resources.training_images.cache,
            model.properties.scale,
            dict(model.validator.scores_by_image),
        )
        if scores_by_image:
            metrics = {name: metric for name, metric in model.validator.metrics.items() if name in ("psnr", "ssim")}
            scores_by_image["bicubic"] = score_dataset(
                lambda x: upsample_bicubic(x[None], scale)[0], model.resources.validation_sets[-1], metrics
            )
        before, after = (average_scores(scores_by_image.get(name, {})) for name in ("source", "result"))
        network = f"{type(model.baseline.network).__name__} x{scale}"
        return cls(
            weights=directory.weights,
            export=export,
            options=directory.options,
            report=directory.report,
            network=f"a compact network distilled from {network}" if model.is_distillation else network,
            photos_used=cache.used,
            photos_found=cache.found,
            skipped=cache.skipped,
            steps=model.iteration,
            seconds=seconds,
            calibration=model.analysis,
            outcome=model.consistency,
            scores={name: (before[name], value) for name, value in after.items()},
            scores_by_image=scores_by_image,
        )

    def build_summary(self) -> Summary:
        sampled = self.photos_used + len(self.skipped) < self.photos_found
        images = format_count(self.photos_used, "photo") + f", sampled from {self.photos_found:,}" * sampled
        done = f"Adapted {self.network} to {images}: {self.steps} iterations in {self.seconds:.0f} s."
        return Summary(
            done=done if self.outcome.interpolation_weight else f"Checked {self.network} against {images}.",
            cameras=describe_analysis(self.calibration) if self.calibration else [],
            change=describe_adaptation(self.outcome, self.calibration),
            scores=[self._build_score_row(metric, *values) for metric, values in self.scores.items()],
        )

    def _build_score_row(self, metric: str, before: float, after: float) -> ScoreRow:
        name, unit, digits, better = _METRICS.get(metric, (metric, "", 4, 0))
        bicubic, change = average_scores(self.scores_by_image["bicubic"]).get(metric), round(after - before, digits)
        status = "" if not change * better else "a gain" if change * better > 0 else "a loss"
        values = ("" if value is None else f"{value:.{digits}f}{unit}" for value in (bicubic, before, after))
        return ScoreRow(name, *values, f"{change + 0:+.{digits}f}{unit}", status)  # type: ignore[call-arg]

    def summary(self) -> str:
        summary = self.build_summary()
        lines = [summary.done, *summary.cameras, *summary.change]
        for row in summary.scores:
            change = ", ".join(filter(None, [row.change, row.status]))
            lines.append(f"{row.name}: {row.before} before, {row.after} after ({change})")
            lines[-1] += f"; bicubic scores {row.bicubic}" if row.bicubic else ""
        if not self.scores:
            lines.append("No gain was measured: that needs --test-pairs.")
        lines.append(f"Weights: {self.weights}" + (f" and {self.export.name}" if self.export else ""))
        lines += [f"Options: {self.options}", f"Report:  {self.report}"]
        return "".join(f"{line}\n" for line in lines) if distributed.is_rank_zero() else ""


@dataclass(frozen=True)
class SavedOptions:
    options: Path

    def summary(self) -> str:
        return f"Wrote {self.options}. To train: sodasr train -opt {shlex.quote(str(self.options))}\n"
