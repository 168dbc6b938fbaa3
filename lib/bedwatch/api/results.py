"""What the stages return. They hold counts and metrics, never a patient's data."""

from dataclasses import dataclass, field
from typing import Any

from bedwatch.stages.summary import describe_runs
from bedwatch.storage.paths import StoragePath
from bedwatch.storage.runs import Run
from bedwatch.storage.tables import TableStore


@dataclass(frozen=True, repr=False)
class StageResult:
    store: TableStore
    runs: list[Run] = field(default_factory=list)
    """A row of `runs` for each step. `seconds` is 0 for one that was up to date."""

    @property
    def notes(self) -> list[str]:
        """What the stages assumed or excluded."""
        return [note for run in self.runs for note in run.notes]

    def __repr__(self) -> str:
        """The summary that the commands print."""
        return "\n".join(describe_runs(self.runs, self.store))

    def _get_counts(self, key: str, *stages: str) -> dict[str, Any]:
        return {run.subject: run.counts[key] for run in self.runs if run.stage in stages}


class IngestResult(StageResult):
    """The counts of an ingest."""

    @property
    def stay_count(self) -> int:
        return self._get_counts("stays", "ingest")[""]

    @property
    def patient_count(self) -> int:
        return self._get_counts("patients", "ingest")[""]

    @property
    def source_row_counts(self) -> dict[str, int]:
        """The rows `read`, which are the sum of those `kept`, `rejected` and `unmapped`."""
        return {key: self._get_counts(key, "ingest")[""] for key in ("read", "kept", "rejected", "unmapped")}

    @property
    def reject_counts(self) -> dict[str, int]:
        """The rejected rows, by reason."""
        return self._get_counts("reasons", "ingest")[""]


class FeatureResult(IngestResult):
    """The counts of an ingest, and of the feature tables."""

    @property
    def feature_row_counts(self) -> dict[str, int]:
        """By table."""
        return self._get_counts("rows", "featurize")


class TrainingResult(StageResult):
    """The versions that were fitted, or were already in service."""

    @property
    def model_versions(self) -> dict[str, str]:
        """By model."""
        return self._get_counts("version", "train", "recalibrate")


class ScoringResult(StageResult):
    """The counts of scores and alerts."""

    @property
    def score_counts(self) -> dict[str, int]:
        """The rows of `scores`, by model."""
        return self._get_counts("scores", "score")

    @property
    def alert_counts(self) -> dict[str, int]:
        """By model."""
        return self._get_counts("alerts", "score")


class EvaluationResult(StageResult):
    """The main metrics, and the report."""

    @property
    def headline_metrics(self) -> dict[str, dict[str, float]]:
        """By model and title. The table `metrics` has all metrics, with their intervals."""
        return self._get_counts("headline", "evaluate")

    @property
    def auroc_differences(self) -> dict[str, dict[str, tuple[float | None, ...]]]:
        """By model and comparator: the paired difference and the limits of its 95% interval, or None for each."""
        return {
            model: {name: tuple(comparison["auroc_difference"]) for name, comparison in comparisons.items()}
            for model, comparisons in self._get_counts("comparators", "evaluate").items()
        }

    @property
    def report_path(self) -> StoragePath:
        return self.store.output_directory / "report.html"


class PipelineResult(FeatureResult, TrainingResult, ScoringResult, EvaluationResult):
    """The results of every stage."""
