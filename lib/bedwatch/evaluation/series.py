"""A named series of scores to evaluate, and what is known of it without reading them."""

from dataclasses import dataclass, field
from typing import Any, Self

from bedwatch.evaluation.reading import EvaluatedScores, PatientPartition
from bedwatch.labels import Labels
from bedwatch.registry.model_files import EVALUATED_VERSION
from bedwatch.schemas import HELD_OUT_SCORES
from bedwatch.storage.runs import Run
from bedwatch.study.settings import Split
from bedwatch.study.splits import is_cross_validated
from bedwatch.study.targets import Target


@dataclass(frozen=True, kw_only=True)
class ScoreSeries:
    """A model's rows of `scores`."""

    name: str
    version: str
    signature: str
    """A fingerprint of the scores' inputs."""
    target: Target
    threshold: float | None
    """The lowest `risk` that alerts."""
    has_alerts: bool = True
    is_probability: bool = True
    """If not, `risk` only ranks the scores."""
    is_negated: bool = False
    """Whether `risk` and `threshold` are minus the points."""
    notes: list[str] = field(default_factory=list)
    exclusions: list[str] = field(default_factory=list)
    """Notes on the stays that have no score."""
    held_out_version: str | None = None
    """For a model that was fitted on all patients, the version whose test scores are in `held_out_scores`."""
    held_out_split: Split | None = None
    """The split of `held_out_version`."""

    @classmethod
    def from_run(cls, score_run: Run) -> Self:
        counts = score_run.counts
        held_out = counts.get("held_out", {})
        return cls(
            name=score_run.subject,
            version=counts["version"],
            signature=score_run.signature,
            target=Target(**counts["target"]),
            threshold=(held_out or counts).get("threshold"),
            exclusions=counts.get("exclusions", []),
            held_out_version=held_out.get("version"),
            held_out_split=Split.model_validate(held_out["split"]) if held_out else None,
        )

    def has_target(self, target: Target) -> bool:
        return self.target.is_equivalent(target)

    def describe_origin(self) -> dict[str, Any]:
        """Return what the evaluation's counts must record for the report, besides a model card."""
        origin: dict[str, Any] = {}
        if (split := self.held_out_split) and is_cross_validated(split):
            origin["fold_count"] = split.folds
        if self.held_out_version not in (None, self.version):
            origin[EVALUATED_VERSION] = self.held_out_version
        return origin

    def list_tables(self) -> list[str]:
        # With held-out fits, `scores` has no test row, and only says which other stays were scored.
        return ["scores"] + [HELD_OUT_SCORES] * bool(self.held_out_version)

    def select_scores(self, partition: PatientPartition, labels: Labels) -> EvaluatedScores:
        return EvaluatedScores.from_rows(
            partition.select_model_rows(self.list_tables(), self.name), labels, partition.stays
        )
