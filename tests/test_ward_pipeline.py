"""End-to-end tests, from ward extracts to scores."""

import polars as pl
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from bedwatch.notebook.query import run_query
from bedwatch.registry.model_files import load_model

KEY = [("stay_id", "ascending"), ("hours", "ascending")]
EVALUATED_ROWS = """
    SELECT model, risk, o.outcome, o.hours - s.hours AS lead, coalesce(lead <= 6, false) AS label
    FROM scores s JOIN stays USING (stay_id) ASOF LEFT JOIN outcomes o ON o.stay_id = s.stay_id AND o.hours > s.hours
    WHERE split = 'test' AND (label OR NOT transferred OR length_hours - s.hours >= 6)
      AND NOT EXISTS (FROM episodes e WHERE e.stay_id = s.stay_id AND s.hours BETWEEN start_hours AND end_hours)"""


@pytest.mark.parametrize("name", ["ward_ann", "pews"])
def test_every_vital_set_score_equals_the_direct_model_score(ward, name):
    scores = pl.DataFrame(ward.store.read_table("scores").sort_by(KEY)).filter(model=name)
    direct = (
        load_model(ward.store.output_directory, name)
        .build_model()
        .scores(ward.store.read_table("vital_sets").sort_by(KEY))
    )
    assert len(scores) == ward.store.count_rows("vital_sets")
    assert scores["risk"].to_numpy() == pytest.approx(direct.risk, rel=1e-10)


def test_metrics_by_outcome_and_lead_time_match_scikit_learn(ward):
    with run_query(ward.store, EVALUATED_ROWS) as rows:
        evaluated = pl.DataFrame(rows.read_all()).filter(model="ward_ann")
    metrics = pl.DataFrame(ward.store.read_table("metrics")).filter(model="ward_ann", protocol="prospective")
    lead = pl.col("lead").round(9)
    for stratum, cases in {
        None: True,
        "outcome cpr": pl.col("outcome") == "cpr",
        "2 to 3 h before": (lead > 2) & (lead <= 3),
    }.items():
        stratum_rows = evaluated.filter(~pl.col("label") | cases)
        values_by_metric = dict(metrics.filter(pl.col("stratum").eq_missing(stratum)).select("metric", "value").rows())
        assert values_by_metric["auroc"] == pytest.approx(roc_auc_score(stratum_rows["label"], stratum_rows["risk"]))
        assert values_by_metric["auprc"] == pytest.approx(
            average_precision_score(stratum_rows["label"], stratum_rows["risk"])
        )
    assert len(metrics.filter(metric="auroc")) == 1 + 3 + 6


def test_the_network_outperforms_pews_and_the_published_protocol_inflates_auprc(ward):
    metrics = pl.DataFrame(ward.store.read_table("metrics"))
    pooled = {
        key[:3]: key[3]
        for key in metrics.filter(pl.col("stratum").is_null()).select("model", "protocol", "metric", "value").rows()
    }
    assert pooled["ward_ann", "prospective", "auroc"] > pooled["pews", "prospective", "auroc"] > 0.7
    assert pooled["ward_ann", "prospective", "mean_risk"] == pytest.approx(
        pooled["ward_ann", "prospective", "outcome_rate"], rel=0.3
    )
    for name in ("ward_ann", "pews"):
        assert pooled[name, "published", "auprc"] > pooled[name, "prospective", "auprc"] + 0.3

    shap = dict(metrics.filter(metric="shap").select("stratum", "value").rows())
    assert shap["spo2, fifth 1"] > 0 > shap["spo2, fifth 5"]
    assert shap["minutes_since_previous, fifth 1"] > shap["minutes_since_previous, fifth 5"]
    report = (ward.store.output_directory / "report.html").read_text()
    assert all(
        text in report for text in ("CPR, unplanned ICU transfer or death within 6 hours", "SHAP", "charted set")
    )
