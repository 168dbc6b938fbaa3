"""The rows of a census from tables of known values, and its page in a browser. Every stay is at hour 50."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import polars as pl
import pyarrow as pa
import pytest

from bedwatch import schemas
from bedwatch.features.severity_table import SEVERITY_SCHEMA
from bedwatch.report.census import Census, classify_trend, format_age, format_duration, format_risk, render_census
from bedwatch.report.census_rows import StalenessLimits, add_locations, build_census_rows, select_current_stays
from bedwatch.report.index import write_index
from bedwatch.study.settings import Cohort

NOW = datetime(2026, 3, 2, 7, tzinfo=UTC)
LIMITS = StalenessLimits(6, 6)
MARKUP = """"'></script><img src=x onerror=alert(1)>{{7*7}}"""


def build_table(schema, rows):
    return pl.DataFrame(pa.Table.from_pylist([{"hospital_id": "a"} | row for row in rows], schema))


def make_stay(stay_id, elapsed_hours=50, **columns):
    started_at = None if elapsed_hours is None else NOW - timedelta(hours=elapsed_hours)
    return {"stay_id": stay_id, "patient_id": f"p-{stay_id}", "started_at": started_at, "age_years": 4} | columns


def make_record(stay_id, *results):
    """`results` are heart rates, as (observed hour, available hour, value)."""
    observed, available, values = zip(*results, strict=True)
    seconds = {"observed": [hour * 3600 for hour in observed], "available": [hour * 3600 for hour in available]}
    return {"stay_id": stay_id, "series": [{"variable": "heart_rate", "value": list(values), **seconds}]}


def make_scores(stay_id, risks, **columns):
    return [
        {"stay_id": stay_id, "hours": hours, "risk": risk, "alert": risk >= 0.2} | columns
        for hours, risk in risks.items()
    ]


def select_stays(stays, deaths=(), is_as_of=True):
    return select_current_stays(build_table(schemas.STAYS, stays), build_table(schemas.OUTCOMES, deaths), NOW, is_as_of)


def build_rows(stays, is_as_of=True, is_monitored=False, locations=(), **tables):
    table_schemas = {name: getattr(schemas, name.upper()) for name in ("scores", "reasons", "records")}
    table_schemas["severity_scores"] = SEVERITY_SCHEMA
    frames = {name: build_table(schema, tables.get(name, ())) for name, schema in table_schemas.items()}
    stays = add_locations(select_stays(stays, is_as_of=is_as_of), build_table(schemas.LOCATIONS, locations))
    return build_census_rows(stays, frames, Cohort(under_years=18), LIMITS, is_monitored)


@pytest.fixture(scope="module")
def rows():
    """Rows after hour 50 are in the future, and must not show."""
    locations = [
        ("high", "PICU", "10", 0),
        ("high", "Future", "1", 51),
        ("low", "Ward", "1", 0),
        ("low", "PICU", "9", 3),
    ]
    locations += [("stale", MARKUP, MARKUP, 0), ("adult", "PICU", "2", 0)]
    reasons = [
        (50, 2, MARKUP, 1.5),
        (50, 1, "Lactate, latest", 6.5),
        (50, None, "Baseline", None),
        (54, 1, "Future", 1),
    ]
    return build_rows(
        [
            make_stay("high", sex="female"),
            make_stay("low"),
            make_stay("stale", patient_id=MARKUP),
            make_stay("adult", age_years=40),
            make_stay("empty", hospital_id=MARKUP),
        ],
        locations=[dict(zip(("stay_id", "unit", "bed", "start_hours"), row, strict=True)) for row in locations],
        scores=make_scores("high", {18: 0.9, 24: 0.1, 48: 0.3, 54: 0.99})
        + make_scores("high", {50: 0.4}, is_provisional=True)
        + make_scores("low", {42: 0.05, 48: 0.01})
        + make_scores("stale", {36: 0.15}),
        reasons=[
            dict(zip(("hours", "rank", "reason", "value"), row, strict=True), stay_id="high", input="x", unit="mmol/L")
            for row in reasons
        ],
        records=[
            make_record("high", (47, 47, 150), (48, 49, 160), (49, 51, 199)),
            make_record("low", (44, 44, 90)),
            make_record("stale", (35, 35, 100)),
            make_record("adult", (50, 50, 70)),
        ],
        severity_scores=[
            {"stay_id": "high", "score": "psofa", "hours": hours, "points": points, "input_coverage": 0.4}
            for hours, points in ((48, 5), (50, 7), (54, 20))
        ],
    )


@pytest.fixture
def open_census(browser, rows, tmp_path):
    """Return a function that opens the page. Any error, dialog or other request fails the test."""
    page, events, file = browser.new_page(), [], tmp_path / "census.html"
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda message: events.append(message))
    page.on("request", lambda request: events.append(request.url))
    census = Census(
        rows, MARKUP, NOW, True, False, "cim", "v1", MARKUP, 0.2, LIMITS, {"psofa": "pSOFA"}, "degC", [MARKUP], 0
    )

    def open_page(**changes):
        file.write_text(render_census(replace(census, **changes), "test"))
        page.clock.install(time=NOW)
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert set(events) == {file.as_uri()}


def list_visible_stays(page):
    return page.locator("tbody tr:visible .patient .faint bdi").all_inner_texts()


def test_rows_have_no_future_data_and_are_sorted_by_risk(rows):
    columns = ("stay_id", "bed", "risk", "data_age_hours", "score_age_hours", "heart_rate", "is_stale")
    assert rows.select(columns).rows() == [
        ("high", "10", 0.4, 2, 0, 160, False),
        ("stale", MARKUP, 0.15, 15, 14, None, True),
        ("low", "9", 0.01, 6, 2, 90, False),
        ("empty", None, None, None, None, None, True),
        ("adult", "2", None, 0, None, 70, False),
    ]
    high = rows.row(0, named=True)
    assert [tuple(point.values()) for point in high["trend"]] == [(26, 0.1), (2, 0.3), (0, 0.4)]
    assert [reason["reason"] for reason in high["reasons"]] == ["Lactate, latest", MARKUP]
    assert [score["points"] for score in high["severity"]] == [7]
    assert rows["exclusion"].to_list() == [None] * 4 + ["Aged 18 years or more, or age unknown"]


@pytest.mark.parametrize(("is_as_of", "extra_ids"), [(True, set()), (False, {"shifted"})])
def test_the_current_stays_are_those_in_hospital_and_alive(is_as_of, extra_ids):
    stays = [make_stay("open"), make_stay("no calendar", None), make_stay("shifted", -900), make_stay("dead")]
    stays += [make_stay("left", length_hours=50), make_stay("dies later", length_hours=60)]
    stays += [make_stay("later", -1, length_hours=5), make_stay("closed, no calendar", None, length_hours=5)]
    stays += [make_stay("discharged after death", length_hours=60)]
    deaths = {"dead": None, "dies later": 60, "discharged after death": 49}
    selected = select_stays(stays, [{"stay_id": name, "hours": hours} for name, hours in deaths.items()], is_as_of)
    assert set(selected["stay_id"]) == {"open", "no calendar", "dies later"} | extra_ids


def test_data_of_unknown_age_are_stale(open_census):
    names = {"no calendar": None, "shifted": -900, "wrong zone": 5}
    rows = build_rows(
        [make_stay(name, hours) for name, hours in names.items()],
        is_as_of=False,
        scores=[score for name in names for score in make_scores(name, {6: 0.1, 10: 0.1})],
        records=[make_record(name, (10, 10, 80)) for name in names],
    )
    assert rows.select("risk", "data_age_hours", "is_stale").rows() == [(0.1, None, True)] * 3
    assert open_census(rows=rows).locator("td.age").all_inner_texts() == ["Time unknown"] * 3


@pytest.mark.parametrize(("is_monitored", "data_age_hours"), [(False, 1), (True, 0.25)])
def test_fresh_data_do_not_hide_an_old_score(is_monitored, data_age_hours):
    rows = build_rows(
        [make_stay("new score"), make_stay("old score")],
        is_monitored=is_monitored,
        scores=make_scores("new score", {49.75: 0.2}) + make_scores("old score", {20: 0.1}),
        records=[make_record(name, (49, 49, 80)) for name in ("new score", "old score")],
    )
    assert rows.select("data_age_hours", "is_stale").rows() == [(data_age_hours, False), (1, True)]


def test_values_are_formatted_without_false_certainty():
    risks = [0, 0.0004, 0.00996, 0.0234, 0.4, 0.999]
    assert list(map(format_risk, risks)) == ["<0.01%", "0.04%", "1.0%", "2.3%", "40%", ">99%"]
    assert list(map(format_duration, [0.5, 0.999, 2.54, 26.2, 100])) == ["30 min", "1 h", "2.5 h", "26 h", "4 days"]
    assert list(map(format_age, [3 / 365.25, 0.5, 4.9])) == ["3 d", "6 mo", "4 y"]
    changes = [(0.1, 0.2), (0.2, 0.1), (0.5, 0.55), (0.001, 0.01)]
    assert [classify_trend(*risks, 0.2) for risks in changes] == ["rising", "falling", "steady", "steady"]


def test_the_page_marks_each_status_and_shows_markup_as_text(open_census):
    page = open_census()
    high, stale, _, empty, adult = (" ".join(text.split()) for text in page.locator("tbody tr").all_inner_texts())
    for expected in ("PICU 10", "4 y, F, day 3", "40% Alert Provisional", "Rising was 10%, 26 h ago", "pSOFA 7*"):
        assert expected in high
    assert f"Lactate, latest: 6.5 mmol/L {MARKUP}: 1.5 mmol/L HR 160" in high
    assert (stale.count(MARKUP), "15% Stale" in stale, stale.endswith("15 h ago")) == (3, True, True)
    assert ("Unscored Stale" in empty, empty.endswith("No results")) == (True, True)
    assert "Unscored Aged 18 years or more" in adult
    assert page.title() == f"Census: {MARKUP}"
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    # Hour 24 is 26 hours ago, and a risk of 0.1 is a quarter of the highest.
    assert page.locator("polyline").first.get_attribute("points") == "-8.3,22.5 91.7,7.5 100.0,0.0"


def test_the_page_sorts_and_filters_and_keeps_both_when_it_reloads(open_census, tmp_path):
    page = open_census()
    page.click("th.risk button")
    assert list_visible_stays(page) == ["low", "stale", "high", "empty", "adult"]
    page.click(".tiles .stale")
    assert list_visible_stays(page) == ["stale", "empty"]
    page.select_option("[name=unit]", label=MARKUP)
    assert page.inner_text("#selection") == f"Showing 1 of 5: stale, {MARKUP}."
    page.click("text=In now")
    page.select_option("[name=unit]", label="PICU")
    page.click("th.location button")
    assert list_visible_stays(page) == ["adult", "low", "high"]

    (file := tmp_path / "census.html").write_text(file.read_text().replace("p-low", "p-rewritten"))
    with page.expect_navigation():
        page.clock.fast_forward(61_000)
    assert list_visible_stays(page) == ["adult", "low", "high"]
    page.fill("[name=search]", "REWRITTEN")
    assert list_visible_stays(page) == ["low"]


def test_the_page_fits_a_phone_and_a_sheet_of_paper(open_census):
    page = open_census()
    for media, width in (("screen", 1280), ("screen", 1000), ("screen", 320), ("print", 688)):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("tbody tr").first.locator("td:visible").count() == 7
        assert page.locator("[name=search]").is_visible() == (media == "screen")
    assert page.pdf(format="A4").count(b"/Type /Page\n") == 1


@pytest.mark.parametrize(
    ("age_minutes", "is_as_of", "expected"), [(5, False, ""), (180, False, "3 hours"), (180, True, "")]
)
def test_a_page_that_is_no_longer_rewritten_says_so(open_census, age_minutes, is_as_of, expected):
    notice = open_census(now=NOW - timedelta(minutes=age_minutes), is_as_of=is_as_of).locator("#outdated")
    assert (notice.is_visible(), expected in notice.inner_text()) == (bool(expected), True)


def test_an_empty_census_says_so(open_census):
    assert "No patient is in now." in open_census(rows=build_rows([])).inner_text("body")


def test_the_index_links_each_report_and_census(browser, tmp_path):
    page = browser.new_page()
    page.goto(write_index(tmp_path, {"First": tmp_path, "Second": tmp_path / "ward"}).as_uri())
    files = ["census.html", "report.html", "ward/census.html", "ward/report.html"]
    assert page.evaluate("[...document.links].map(link => link.href)") == [(tmp_path / name).as_uri() for name in files]
