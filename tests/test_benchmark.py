"""`bedwatch benchmark`."""

import math
import stat

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit

import bedwatch
from bedwatch import BedwatchError
from bedwatch.models.interface import Fit, Parts, Population
from bedwatch.registry.model_files import Provenance, save_model
from bedwatch.registry.population import hash_training_stays
from bedwatch.statistics.cusum import compute_cusum, compute_cusum_threshold
from bedwatch.statistics.funnel import Funnel
from bedwatch.statistics.intervals import estimate_count_ratios
from bedwatch.storage.runs import Run
from bedwatch.study.settings import Split
from commands import run_command
from providers import simulate_cusum_signals, simulate_funnel_signals
from score_stores import MODEL, SETTINGS, ScoreStore, build_stays, to_time
from test_report import INJECTION

HOSPITALS = ["=excess", INJECTION, *"cdefghij"]


def test_a_ratio_has_the_tabulated_poisson_limits():
    ratio, low, high = estimate_count_ratios(np.array([0, 1, 10]), np.array([2, 1, 5]))
    assert ratio.tolist() == [0, 1, 2]
    assert low == pytest.approx([0, 0.0253, 4.7954 / 5], abs=1e-4)
    assert high == pytest.approx([3.6889 / 2, 5.5716, 18.3904 / 5], abs=1e-4)


@pytest.mark.parametrize("expected", [0.01, 0.7, 8, 120])
def test_a_count_is_outside_the_limits_if_its_exact_tail_is_small(expected):
    counts = np.arange(300)
    low, high = Funnel().compute_limits(np.array([expected]), 0.998)
    assert ((counts / expected >= high) == (stats.poisson.sf(counts - 1, expected) < 0.001)).all()
    assert ((counts / expected <= low) == (stats.poisson.cdf(counts, expected) < 0.001)).all()


def test_the_funnel_recovers_the_centre_and_variation_despite_an_outlier():
    rng, expected = np.random.default_rng(0), np.full(400, 200.0)
    observed = rng.poisson(0.7 * expected * rng.gamma(25, 1 / 25, 400))
    observed[0] *= 50
    funnel = Funnel.fit(observed, expected)
    assert (funnel.centre, funnel.variation) == (pytest.approx(0.7, abs=0.03), pytest.approx(0.2, abs=0.03))
    assert Funnel.fit(observed[:4], expected[:4]) == Funnel.fit(np.zeros(9, int), expected[:9]) == Funnel()


@pytest.mark.parametrize(("median_expected", "variation"), [pytest.param(10, 0, marks=pytest.mark.slow), (100, 0.2)])
def test_the_funnel_keeps_to_its_false_signal_rates(median_expected, variation):
    warning_rate, signal_rate = simulate_funnel_signals(150, 30, median_expected, variation).mean((0, 1))
    assert 0.01 < warning_rate < 0.055
    assert signal_rate < 0.002 + 2 * math.sqrt(0.002 / (150 * 30))


def test_the_cusum_adds_log_likelihood_ratios_and_restarts():
    died, risk = np.array([False, True, False, True, True]), np.array([0.5, 0.25, 0.1, 0, 0.6])
    expected = np.log([1, 2 / 1.25, 2 / 1.25 / 1.1, 4 / 1.25 / 1.1, 2 / 1.6])
    assert compute_cusum(died, risk, threshold=1) == pytest.approx(expected)
    assert compute_cusum_threshold((math.exp(5) - 6) / (1 - math.log(2))) == pytest.approx(5)


@pytest.mark.parametrize("mean_log_odds", [-4, -1.5])
def test_the_cusum_keeps_to_its_false_signal_rate(mean_log_odds):
    signal_count, expected_deaths = simulate_cusum_signals(400_000, mean_log_odds, 50)
    assert 50 < expected_deaths / signal_count < 150


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    """Sicker patients at each next hospital, and 3 times the odds of death at the first from the second quarter."""
    rng, count = np.random.default_rng(3), 15_000
    hospital, end_day = rng.integers(10, size=count), rng.uniform(0, 274, count)
    log_odds = rng.normal(-3.2 + 0.1 * hospital, 1.2)
    died = rng.random(count) < expit(log_odds + np.log(3) * ((hospital == 0) & (end_day > 91)))
    stays = build_stays(end_day - 3, 3.0, died, np.array(HOSPITALS)[hospital]).with_columns(risk=expit(log_odds))
    store = ScoreStore(tmp_path_factory.mktemp("hospitals"), stays)
    return store.write_scores(scores=stays.with_columns(hours=6.0)), stays


def test_the_command_finds_the_hospital_with_an_excess(hospitals):
    store, stays = hospitals
    directory = store.store.output_directory
    settings = [argument for setting in SETTINGS for argument in ("--set", setting)]
    output = run_command("benchmark", "picu", "--out", directory, "--by", "hospital", "--period", "quarter", *settings)
    assert "15,000 of 15,000 admissions are used" in output
    assert "Hospital =excess: above 99.8% in 2020-Q2;" in output

    rows = pl.read_csv(directory / "benchmark.csv")
    assert set(rows.filter(pl.col("funnel_position").str.contains("99.8"))["hospital_id"]) == {"'=excess"}
    excess = {row["period"]: row for row in rows.filter(hospital_id="'=excess").to_dicts()}
    assert [row["cusum_signals"] > 0 for row in excess.values()] == [False, True, True, True]
    third_quarter = stays.filter(pl.col("ended_at") >= to_time(182), hospital_id="=excess")
    assert excess["2020-Q3"]["smr"] == pytest.approx(third_quarter["died"].sum() / third_quarter["risk"].sum())
    assert excess["2020-Q1"]["smr_low"] < 1 < excess["2020-Q3"]["smr_low"]
    for name in ("benchmark.csv", "benchmark.html"):
        assert stat.S_IMODE((directory / name).stat().st_mode) == 0o600  # the tables are in a private directory


@pytest.fixture(scope="module")
def full_result(hospitals, tmp_path_factory):
    page_path = tmp_path_factory.mktemp("page") / "page.html"
    return bedwatch.benchmark_mortality(hospitals[0].study, hospitals[0].store, page_path=page_path)


@pytest.mark.slow
def test_the_page_opens_offline_and_shows_names_as_text(full_result, browser):
    page, events = browser.new_page(viewport={"width": 400, "height": 800}), []
    for event in ("console", "pageerror", "dialog", "request"):
        page.on(event, lambda message: events.append(getattr(message, "url", message)))
    page.goto(full_result.page_path.as_uri())
    assert events == [full_result.page_path.as_uri()]
    assert (page.locator("script").count(), page.locator("figure svg").count()) == (0, 4 + 10)
    assert INJECTION in page.inner_text("table")
    assert "=excess" in page.inner_text("#signals")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_nothing_after_as_of_changes_an_earlier_period(hospitals, full_result, tmp_path):
    store = hospitals[0]
    earlier_study = store.study.model_copy(update={"as_of": to_time(182)})
    earlier = bedwatch.benchmark_mortality(earlier_study, store.store, page_path=tmp_path / "page.html")
    first, second = (result.table.query("period in ['2020-Q1', '2020-Q2']") for result in (earlier, full_result))
    assert (len(first), len(earlier.table)) == (20, 30)
    assert first.equals(second)


@pytest.fixture
def small_store(tmp_path):
    """Stays 0 to 3 can be used. The others each have a reason for exclusion, and 8 and 9 are of one patient."""
    stays = build_stays(
        [0.0, 0, 0, 9, 0, 0, 0, 0, 0, 20],
        [2.0, 2, 2, 2, None, 0.2, 2, 2, 2, 2],
        [True, False, False, False, None, True, False, False, False, True],
        [*"aaaaaaabaa"],
    ).with_columns(pl.col("patient_id").replace("patient9", "patient8"))
    store = ScoreStore(tmp_path, stays, "cohort={hospitals: [a]}", fit_day=10)
    scores = stays.with_columns(hours=6.0, risk=0.9, split=pl.lit("train"), in_cohort=pl.col("stay_id") != "stay6")
    scores[2, "split"], scores[2, "risk"], scores[3, "risk"] = "test", 0.04, 0.08
    held_out = scores[:2].with_columns(split=pl.lit("test"), risk=0.02)
    left_out = pl.concat([held_out[:1].with_columns(risk=0.01), scores[8:]])  # patient 8 was at another hospital too
    later_scores = scores.with_columns(hours=12.0, risk=0.5)
    return store.write_scores(
        scores=pl.concat([scores, later_scores]), held_out_scores=held_out, left_out_scores=left_out
    ), stays


def test_no_in_sample_risk_is_used_and_every_admission_is_counted(small_store):
    store, _ = small_store
    result = bedwatch.benchmark_mortality(store.study, store.store, period="all")
    assert result.table[["admissions", "deaths", "expected_deaths"]].to_numpy().tolist() == [
        [4, 1, pytest.approx(0.15)]
    ]
    assert result.exclusion_counts == {
        "ended_early": 1,
        "in_sample": 2,
        "no_score": 1,
        "outside_cohort": 1,
        "unknown_outcome": 1,
    }
    assert "split.folds" in repr(result)
    assert "6.67" not in result.page_path.read_text()
    assert bedwatch.benchmark_mortality(store.study, store.store, hour=12).table["expected_deaths"].tolist() == [1, 1]

    bedwatch.forget_patient(store.store, "patient0", drop_history=True)
    assert not (result.page_path.exists() or result.table_path.exists())


def test_a_recalibrated_models_first_training_patients_are_not_used(tmp_path):
    stays = build_stays([20.0, 21], [2.0, 2], [True, False])
    source, store = ScoreStore(tmp_path / "source", stays[:1]), ScoreStore(tmp_path / "local", stays, fit_day=10)
    population = Population(fingerprints=hash_training_stays(source.store, Split(test_share=0), "source"))
    fit, provenance = Fit(Parts(), 0.5, population=population), Provenance("source", store.settings, {}, {})
    version = save_model(store.store.output_directory, MODEL, fit, provenance).version
    store.write_tables(Run("recalibrate", MODEL, counts={"version": version}, study=store.settings))
    store.write_scores(version, scores=stays.with_columns(hours=6.0, risk=0.1))
    result = bedwatch.benchmark_mortality(store.study, store.store, period="all")
    assert (result.exclusion_counts, result.table["deaths"].tolist()) == ({"in_sample": 1}, [0])


def test_an_admission_counts_for_its_unit_at_the_hour(small_store):
    store, stays = small_store
    with pytest.raises(BedwatchError, match="no table `locations`"):
        bedwatch.benchmark_mortality(store.study, store.store, by="unit")
    moves = stays[[0, 0, 0, 1]].with_columns(
        unit=pl.Series(["Emergency", "PICU", "Ward", "PICU"]), start_hours=pl.Series([0.0, 6, 7, 0])
    )
    store.write_tables(Run("ingest"), locations=moves)
    table = bedwatch.benchmark_mortality(store.study, store.store, by="unit", period="all").table
    assert table[["unit", "admissions", "deaths"]].to_numpy().tolist() == [["PICU", 2, 1], ["unknown", 2, 0]]


def test_invalid_requests_are_refused(tmp_path, ward):
    stays = build_stays([0.0, 9000], [2.0, 2], [True, False])  # a fit on the host's clock uses future dates too
    store = ScoreStore(tmp_path, stays, fit_day=None).write_scores(scores=stays.with_columns(hours=6.0, risk=0.1))
    for options, message in (
        ({}, r"no admission can be used\. Not used: 2 that have only a risk .* `split.folds: 5`"),
        ({"hour": 7}, "a multiple of 6"),
        ({"hour": math.nan}, "`hour` is nan"),
        ({"by": "ward"}, "expected hospital or unit"),
        ({"page_path": tmp_path / "table.csv"}, "ends in .html"),
        ({"page_path": tmp_path / "report.html"}, "other than the report"),
    ):
        with pytest.raises(BedwatchError, match=message):
            bedwatch.benchmark_mortality(store.study, store.store, **options)
    with pytest.raises(BedwatchError, match="ward_ann does not predict"):
        bedwatch.benchmark_mortality(ward.study, ward.store)
    assert not list(tmp_path.glob("benchmark*"))


@pytest.mark.slow
def test_a_store_that_only_spark_reads_gives_the_local_results(spark, tmp_path):
    """Also for `monitor_models`."""
    rng = np.random.default_rng(0)
    stays = build_stays(rng.uniform(0, 50, 200), 2.0, rng.random(200) < 0.3, rng.choice(["a", "b"], 200))
    scores, results = stays.with_columns(hours=6.0, risk=rng.random(200), unit=pl.lit("PICU"), start_hours=0.0), []
    for name, options in (("local", {}), ("remote", {"table_root": (tmp_path / "root").as_uri(), "spark": spark})):
        store = ScoreStore(tmp_path / name, stays, "as_of=2020-03-01", **options)
        store.write_scores(scores=scores, issued_scores=scores, locations=scores)
        table = bedwatch.benchmark_mortality(store.study, store.store, by="unit").table
        results.append((table.to_dict(), bedwatch.monitor_models(store.study, store.store).models[0].metrics))
    assert store.store.needs_spark
    assert results[0] == results[1]
