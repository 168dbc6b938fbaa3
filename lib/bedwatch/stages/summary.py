"""The summary that a command prints when it ends: counts and metrics, never patient data."""

from collections.abc import Iterator, Sequence
from typing import Any

from bedwatch.registry.model_files import ADAPTED_FROM, EVALUATED_VERSION
from bedwatch.storage.runs import Run
from bedwatch.storage.tables import TableStore

_FIT_TEMPLATES = {
    "version": "{version}",
    "stays": ", from {stays:,} stays",
    "deaths": " with {deaths:,} deaths",
    "cases": ", {cases:,} with the outcome",
    "workers": ", {workers} {device} workers",
    ADAPTED_FROM: ", adapted from {adapted_from}",
    EVALUATED_VERSION: ", the final fit of {evaluated_version}",
}


def describe_runs(runs: Sequence[Run], store: TableStore) -> Iterator[str]:
    for run in runs:
        yield from describe_run(run)
    for recommendation in dict.fromkeys(filter(None, (run.counts.get("recommendation") for run in runs))):
        yield f"{'advice':<10}{recommendation}"
    directory, location = store.output_directory, store.location
    yield f"{'tables':<10}{location.catalog or f'{location.table_root}/tables'}"
    if any(run.stage == "evaluate" for run in runs):
        yield f"{'report':<10}{directory / 'report.html'}"


def describe_run(run: Run) -> Iterator[str]:
    timing = f"{run.seconds:.0f} s" if run.seconds else "up to date"
    if run.seconds and "changed" in run.counts:
        timing += f", for {run.counts['changed']:,} new or changed stays"
    first, *others = _describe_counts(run)
    yield f"{run.stage:<9} {first} ({timing})"
    yield from (f"{'':<10}{line}" for line in (*others, *run.notes))


def _describe_counts(run: Run) -> list[str]:
    counts = run.counts
    match run.stage:
        case "ingest":
            reasons = ", ".join(f"{reason} {rows:,}" for reason, rows in counts["reasons"].items())
            return [
                describe_cohort(counts),
                "{read:,} rows = {kept:,} kept + {rejected:,} rejected + {unmapped:,} unmapped".format_map(counts),
                *([f"rejected: {reasons}"] if reasons else []),
                *(
                    [f"{counts['unit_inferred']:,} values were plausible in only one unit, which was assumed"]
                    if counts["unit_inferred"]
                    else []
                ),
            ]
        case "featurize":
            return [f"{counts['rows']:,} rows of {run.subject}"]
        case "train" | "recalibrate":
            clauses = (template.format_map(counts) for key, template in _FIT_TEMPLATES.items() if key in counts)
            return [f"{run.subject} {''.join(clauses)}"]
        case "score":
            return [f"{run.subject}: {counts['scores']:,} scores, {counts['alerts']:,} alerts"]
    metrics = [f"{name} {value:.3f}" for name, value in counts["headline"].items()]
    for name, comparison in counts.get("comparators", {}).items():
        value, low, high = comparison["auroc_difference"]
        difference = "too few shared events" if low is None else f"{value:+.3f} ({low:+.3f} to {high:+.3f})"
        metrics.append(f"AUROC minus that of {name}: {difference}")
    subject = (
        f"{run.subject}, by its earlier fit {counts[EVALUATED_VERSION]},"
        if EVALUATED_VERSION in counts
        else run.subject
    )
    stays = f"stays in {counts['fold_count']}-fold cross-validation" if "fold_count" in counts else "test stays"
    return [f"{subject} on {counts['stays']:,} {stays}, {counts['cases']:,} with {counts['outcome']}", *metrics]


def describe_cohort(counts: dict[str, Any]) -> str:
    stays = f"{counts['stays']:,} {'simulated ' * counts['simulated']}stays of {counts['patients']:,} patients"
    onsets = "".join(f", {count:,} onsets of {name}" for name, count in counts["onsets"].items())
    return f"{stays}, {counts['deaths']:,} deaths, {counts['unknown_outcomes']:,} of unknown survival{onsets}"
