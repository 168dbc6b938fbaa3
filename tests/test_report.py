"""The report: rendering in a browser, disclosure control, and verdicts."""

import re
import shutil

import polars as pl
import pytest
from deltalake import DeltaTable

from bedwatch.report.files import write_report
from bedwatch.report.privacy import CountFormatter
from bedwatch.report.verdict import grade_interval
from bedwatch.stages import Pipeline
from bedwatch.study.loading import load_study

INJECTION = "<script>alert(1)</script>$x^$"


@pytest.fixture(scope="module")
def altered_ward(ward, ward_data, tmp_path_factory):
    """The ward cohort with shifted dates, recognisable ids, and higher heart rates at one hospital."""
    data = shutil.copytree(ward_data, tmp_path_factory.mktemp("renamed") / "data")
    for file in data.glob("*.parquet"):
        rows = pl.read_parquet(file)
        rows = rows.with_columns(
            pl.format("secret{}", name).alias(name) for name in ("stay_id", "patient_id") if name in rows
        )
        rows = rows.with_columns(pl.col(pl.Datetime, pl.Date) + pl.duration(days=7))
        rows = rows.with_columns(pl.col("hospital_id").cast(str).replace("1", INJECTION))
        if file.stem == "vitals":
            is_faster = (pl.col("hospital_id") == INJECTION) & pl.col("name").str.contains(
                "(?i)^(hr|heart rate|pulse)$"
            )
            rows = rows.with_columns(pl.col("value") + 40 * is_faster)
        rows.write_parquet(file)
    pipeline = Pipeline(load_study("ward"), data.parent / "out", data, models_from=ward.store.output_directory)
    pipeline.run()
    return pipeline


@pytest.fixture(scope="module")
def inflated_nicu(nicu, tmp_path_factory):
    """The NICU output with `cases` multiplied by 100, so that no part of the report is suppressed."""
    pipeline = Pipeline(
        nicu.study, shutil.copytree(nicu.store.output_directory, tmp_path_factory.mktemp("infants") / "out")
    )
    DeltaTable(pipeline.store.output_directory / "tables/metrics").update({"cases": "cases * 100"})
    write_report(pipeline.store, nicu.study)
    return pipeline


@pytest.mark.parametrize(("name", "charts"), [("altered_ward", 14), ("picu", 16), ("inflated_nicu", 24)])
def test_the_report_opens_without_errors_or_requests_and_draws_every_chart(browser, name, charts, request):
    file, page, events = request.getfixturevalue(name).store.output_directory / "report.html", browser.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda message: events.append(message))
    page.on("request", lambda request: events.append(request.url))
    page.goto(file.as_uri())
    assert events == [file.as_uri()]
    assert page.locator("script").count() == 0
    assert (INJECTION in page.inner_text("body")) == (name == "altered_ward")
    assert page.locator(".grade").first.bounding_box()["y"] < 400

    is_drawn = page.eval_on_selector_all(
        "figure",
        """figures => figures.map(figure => [...figure.querySelectorAll('svg path[clip-path]')]
            .some(path => path.getBoundingClientRect().width > 20))""",
    )
    assert len(is_drawn) >= charts
    assert all(is_drawn)
    for media, width in (("screen", 1280), ("screen", 400), ("print", 688)):  # the last is A4 within its margins
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_report_omits_ids_and_dates_by_default_and_detects_drift(altered_ward):
    report = (altered_ward.store.output_directory / "report.html").read_text()
    assert "Single stays" in report
    assert "secret" not in report
    assert not re.search(r"\b20\d\d-\d\d\b", report)

    drift = pl.DataFrame(altered_ward.store.read_table("metrics")).filter(
        pl.col("value") > 0.25, pl.col("stratum").str.starts_with("hospital")
    )
    drifted = drift.filter(pl.col("metric").str.starts_with("drift_"), model="pews").select("metric", "stratum")
    assert {("drift_heart_rate", f"hospital {INJECTION}"), ("drift_risk", f"hospital {INJECTION}")} == set(
        drifted.rows()
    )
    assert "Overstates the risk" in report

    write_report(altered_ward.store, load_study("ward", ["report.identify=true"]))
    assert "stay secret" in (altered_ward.store.output_directory / "report.html").read_text()


def test_a_metric_from_too_few_events_is_suppressed(nicu):
    metrics = pl.DataFrame(nicu.store.read_table("metrics")).filter(
        pl.col("stratum").is_null(), model="deeppbs", metric="auroc"
    )
    assert 0 < metrics["cases"].item() < 11
    report = (nicu.store.output_directory / "report.html").read_text()
    summary = report[: report.index("<nav>")]
    assert "Too few events to evaluate" in summary
    assert "&lt;11 with the outcome" in summary
    assert f"{metrics['value'].item():.3f}" not in summary


def test_the_cohort_flow_counts_every_stay(picu):
    flow = dict(
        pl.DataFrame(picu.store.read_table("metrics"))
        .filter(model="cim", metric="flow")
        .select("stratum", "value")
        .rows()
    )
    scores = pl.DataFrame(picu.store.read_table("scores")).filter(model="cim")
    assert sum(flow.values()) == 3000
    assert flow["Training patients"] == scores.filter(split="train")["stay_id"].n_unique()
    died = (
        pl.DataFrame(picu.store.read_table("stays"))
        .filter("died")
        .join(scores.filter("in_cohort", split="test"), on="stay_id")
    )
    assert flow["Test, with the outcome"] == died.filter(pl.col("hours") < pl.col("length_hours"))["stay_id"].n_unique()


def test_small_counts_are_suppressed_and_cannot_be_derived():
    counts = CountFormatter(11)
    assert counts.format_parts([0, 11, 1234]) == ["0", "11", "1,234"]
    assert counts.format_parts([3, 4, 51, 1768]) == ["<11", "<11", "51", "about 1,760"]
    assert counts.format_parts([7, 8, 1768]) == ["<11", "<11", "1,768"]
    assert counts.format_percents([2, 20, 28]) == ["<11", "40%", "≥40%"]
    assert counts.format_percents([3, 397]) == ["<11", "about 100%"]
    note = "Only 7 training patients have it, 3 of 30 periods, 9 of these stays and 1,200 stays."
    assert counts.mask_text(note) == note.replace("7", "<11").replace("9", "<11")
    assert CountFormatter(1).format_parts([3, 1768]) == ["3", "1,768"]


def test_a_criterion_is_met_or_missed_only_by_the_entire_confidence_interval():
    rows = [
        (0.85, 0.81, 0.9),
        (0.81, 0.7, 0.9),
        (0.9, None, None),
        (0.78, 0.7, 0.85),
        (0.7, 0.6, 0.79),
        (None, None, None),
    ]
    grades = [grade_interval(dict(zip(("value", "low", "high"), row, strict=True)), 0.8) for row in rows]
    assert grades == ["met", "unsure", "unsure", "unsure", "missed", "unknown"]
