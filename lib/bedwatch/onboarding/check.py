"""`bedwatch check`: a summary of the data that a run would read, and the errors that it would raise."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.backends import spark_install as install
from bedwatch.backends.databases import DatabaseCopy, require_data_directory
from bedwatch.errors import BedwatchError
from bedwatch.ingest import account
from bedwatch.ingest.extracts import Extracts
from bedwatch.ingest.levels import find_unit_mismatches, merge_unit_statistics
from bedwatch.ingest.notes import list_ingest_notes
from bedwatch.onboarding.guesses import format_list
from bedwatch.onboarding.requirements import find_empty_statics, find_stage_errors
from bedwatch.onboarding.trial_ingest import run_trial_ingest
from bedwatch.printing import format_value, print_table
from bedwatch.progress import Progress
from bedwatch.stages.summary import describe_cohort
from bedwatch.storage.paths import StoragePath, parse_path
from bedwatch.study.settings import Study

_MAX_ROWS, _MAX_HOSPITALS, _MAX_DISPOSITIONS = 15, 6, 500
_MAX_DATABASE_ROWS = 200_000
_MIN_STAYS_TO_WARN = 5


@dataclass(frozen=True)
class CheckResult:
    """What `check_study` found."""

    sections: list[tuple[str, pl.DataFrame | str]]
    """The title and body of each section of the report."""
    warnings: list[str]
    errors: list[str]
    """The errors that would stop a run."""
    empty_statics: list[str]
    """A message for each required static that is null in every stay. A run does not report these."""

    def print_report(self, stream: TextIO) -> None:
        for title, body in self.sections:
            print(f"{title}:", file=stream)
            if isinstance(body, str):
                print(*map(format_value, body.splitlines()), sep="\n", file=stream)
            else:
                print_table(body.to_arrow().to_reader(), stream)
            print(file=stream)
        warning_lines = [f"Doubtful: {warning}" for warning in self.warnings]
        messages = [f"Missing: {message}" for message in self.empty_statics]
        messages += [f"A run would stop: {error}" for error in self.errors]
        for line in warning_lines + (messages or ["Nothing here would stop a run."]):
            print(format_value(line), file=stream)


def check_study(
    study: Study,
    data: StoragePath | str | None,
    models_from: StoragePath | str | None = None,
    progress: Progress | None = None,
) -> CheckResult:
    """Report what a run of `study` would read from the directory `data`, and what would stop it. Writes no output.

    `data` may be None if every source is a database. With `models_from`, an output directory, the data are validated
    against its models instead of the requirements of training. Raises BedwatchError if the extracts cannot be read.
    """
    data = parse_path(data) if data else None
    models_from = parse_path(models_from) if models_from else None
    require_data_directory(study, data)
    with tempfile.TemporaryDirectory() as temporary_directory:
        copies = DatabaseCopy(study, Path(temporary_directory, ".databases"), _MAX_DATABASE_ROWS).files
        extracts = Extracts(study, data, copies)
        trial = run_trial_ingest(extracts, study, progress.set_fraction if progress else None)
    tables, stays = trial.tables, pl.DataFrame(trial.cohort_tables["stays"])
    row_counts, rejects = extracts.sum_row_counts(ds.dataset(tables["tallies"])), pl.DataFrame(tables["rejects"])
    unit_stats = merge_unit_statistics(ds.dataset(tables["levels"]))
    cohort = account.summarize_cohort(ds.dataset(trial.cohort_tables["stays"]), ds.dataset(tables["outcomes"]), study)
    cohort["onsets"] = {name: count * trial.sampling_interval for name, count in cohort["onsets"].items()}
    summary = account.summarize_row_counts(row_counts)
    summary["variables"] += [name for name in study.variables if name.startswith("monitor_") and extracts.archives]

    def rank_rejects(*reasons: str) -> pl.DataFrame:
        rows = rejects.filter(pl.col("reason").is_in(reasons))
        groups = rows.group_by(table="source_table", variable="variable", found="detail")
        return groups.agg(pl.col("rows").sum()).sort("rows", "found", descending=[True, False]).head(_MAX_ROWS)

    rejected = rejects.filter(pl.col("reason") != "unmapped")
    reasons = rejected.group_by(table="source_table", reason="reason").agg(pl.col("rows").sum())
    sample_note = f", estimated from 1 in {trial.sampling_interval} stays" * (trial.sampling_interval > 1)
    subset_note = ", from some of the recordings" * bool(extracts.archives)
    subset_note += f", from a database's first {_MAX_DATABASE_ROWS:,} rows of each" * bool(copies)
    # A database's first rows hold only part of each stay's results, which would understate coverage.
    coverage = "" if copies else _compute_coverage(tables["stays"], unit_stats)
    sections: list[tuple[str, pl.DataFrame | str]] = [
        (f"Tables{sample_note}{subset_note}", _summarize_tables(extracts, row_counts)),
        ("Files that belong to no table", format_list(extracts.unclaimed_files, _MAX_ROWS)),
        ("Stays and outcomes", describe_cohort(cohort | {"simulated": extracts.simulated})),
        ("Dispositions", _list_dispositions(stays)),
        ("The commonest unmapped codes", rank_rejects("unmapped").drop("variable")),
        ("Unknown units", rank_rejects("unknown_unit")),
        ("Rejected rows", reasons.sort("rows", "table", "reason", descending=[True, False, False]).head(_MAX_ROWS)),
        ("Variables", _summarize_variables(row_counts, unit_stats)),
        ("Share of stays with a result, at the largest hospitals", coverage),
        ("Notes", "\n".join(list_ingest_notes(study, summary, 0))),
    ]
    errors = list(extracts.find_errors(row_counts, unit_stats))
    errors += dict.fromkeys(find_stage_errors(study, trial, models_from)) if len(stays) else ["no usable stay"]
    warnings = [
        warning
        for warning in find_unit_mismatches(unit_stats, study, _MIN_STAYS_TO_WARN)
        if not any(message.startswith(warning.partition(": ")[0]) for message in errors)
    ]
    if study.spark.master:
        try:
            install.find_java()
        except BedwatchError as error:
            warnings.append(f"a run on this host would stop: {error}")
    filled_sections = [(title, body) for title, body in sections if len(body)]
    return CheckResult(filled_sections, warnings, errors, list(find_empty_statics(study, stays)))


def _list_dispositions(stays: pl.DataFrame) -> pl.DataFrame:
    """Count the stays by disposition and outcome. Other columns can give one disposition several outcomes."""
    outcome = (
        pl.when("died")
        .then(pl.lit("death"))
        .when(pl.col("died").is_null())
        .then(pl.when(pl.col("length_hours").is_null()).then(pl.lit("unknown: open stay")).otherwise(pl.lit("unknown")))
        .when("transferred")
        .then(pl.lit("survivor: transferred"))
        .otherwise(pl.lit("survivor"))
    )
    counts = stays.group_by(pl.col("disposition").fill_null("(blank)"), reading=outcome).len("stays")
    return counts.sort("reading", "stays", "disposition", descending=[False, True, False]).head(_MAX_DISPOSITIONS)


def _sum_rows(*statuses: str) -> pl.Expr:
    return pl.col("rows").filter(pl.col("fate").is_in(statuses)).sum()


def _summarize_tables(extracts: Extracts, row_counts: pl.DataFrame) -> pl.DataFrame:
    sizes = pl.DataFrame([(table, len(files)) for table, files in extracts.files], ["table", "files"], orient="row")
    status_counts = row_counts.group_by(table="source_table").agg(
        read=_sum_rows("read"),
        kept=_sum_rows("kept"),
        unmapped=_sum_rows("unmapped"),
        rejected=pl.col("rows").filter(~pl.col("fate").is_in(account.NOT_REJECTED)).sum(),
    )
    file_counts = sizes.group_by("table", maintain_order=True).sum()
    return file_counts.join(status_counts, on="table", how="left", maintain_order="left").fill_null(0)


def _format_percent(fraction: pl.Expr) -> pl.Expr:
    return pl.format("{}%", (100 * fraction).fill_nan(0).round(1))


def _summarize_variables(row_counts: pl.DataFrame, unit_stats: pl.DataFrame) -> pl.DataFrame:
    total = _sum_rows("kept", "out_of_range", "unknown_unit", "no_unit", "not_a_number")
    rows = (
        row_counts.drop_nulls("variable")
        .group_by("variable")
        .agg(
            kept=_sum_rows("kept"),
            out_of_range=_format_percent(_sum_rows("out_of_range") / total),
            unit_not_known=_format_percent(_sum_rows("unknown_unit", "no_unit") / total),
            not_a_number=_format_percent(_sum_rows("not_a_number") / total),
        )
    )
    # A source row such as 120/80 yields two results, but `row_counts` has it under the first variable only.
    result_counts = unit_stats.group_by("variable").agg(
        results=pl.col("kept").sum(),
        hospitals=pl.format("{} of {}", (pl.col("kept") > 0).sum(), unit_stats["hospital_id"].n_unique()),
    )
    rows = rows.join(result_counts, on="variable", how="left")
    rows = rows.with_columns(pl.col("hospitals").fill_null(""), kept=pl.coalesce("results", "kept"))
    return rows.drop("results").sort("variable")


def _compute_coverage(sampled_stays: pa.Table, unit_stats: pl.DataFrame) -> pl.DataFrame:
    stay_counts = pl.Series("hospital_id", sampled_stays["hospital_id"]).value_counts()
    largest = stay_counts.sort("count", "hospital_id", descending=[True, False]).head(_MAX_HOSPITALS)
    percent = _format_percent(pl.col("stays") / pl.col("count"))
    rows = largest.join(unit_stats, on="hospital_id", maintain_order="left")
    coverage = rows.select("variable", hospital=pl.format("hospital {}", "hospital_id"), share=percent)
    if coverage.is_empty():
        return coverage
    return coverage.pivot("hospital", index="variable", values="share").fill_null("0.0%").sort("variable")
