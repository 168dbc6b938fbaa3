"""Small extracts of stays and a vendor's scores, and a study that has no model."""

import html
import re

import numpy as np
import polars as pl
import yaml
from scipy.special import expit

from exports import VISITS
from extracts import START

VENDOR = {"path": "vendor.csv", "stay": "visit", "hospital": "site", "time": "filed", "score": "value"}


def write_audit_study(directory, source=None, stay_table=None, **external_scores):
    """Write `study.yaml`. Each of `external_scores` has its changes to VENDOR."""
    study = {
        "data": "data",
        "sources": {"ehr": {"format": "tables", "tables": {"visits": VISITS | (stay_table or {})}, **(source or {})}},
        "external_scores": {name: VENDOR | changes for name, changes in (external_scores or {"vendor": {}}).items()},
    }
    (directory / "study.yaml").write_text(yaml.safe_dump(study))
    return directory / "study.yaml"


def simulate_audit(data_directory, stay_count=300):
    """Write 20-hour stays that are scored every 4 hours. Returns the scores, with each stay's `died`."""
    rng, number = np.random.default_rng(0), pl.int_range(pl.len())
    severity = rng.normal(size=stay_count)
    stays = pl.DataFrame({"severity": severity, "died": rng.random(stay_count) < expit(2 * severity - 2)}).with_columns(
        site=pl.format("h{}", number % 2),
        visit=pl.format("v{}x", number),
        mrn=pl.format("p{}x", number),
        came=START + pl.duration(days=number),
        left=START + pl.duration(days=number, hours=20),
        born=pl.date(1960, 1, 1),
        sex=pl.lit("F"),
    )
    stays = stays.with_columns(how=pl.when("died").then(pl.lit("died")).otherwise(pl.lit("home")))
    scores = stays.join(pl.DataFrame({"hours": [4, 8, 12, 16]}), how="cross")
    log_odds = 2 * scores["severity"].to_numpy() - 2
    scores = scores.with_columns(
        filed=pl.col("came") + pl.duration(hours="hours"),
        value=expit(log_odds + 0.3 * rng.normal(size=len(scores))).round(4),
        wellness=(50 - 3 * log_odds + 12 * rng.normal(size=len(scores))).round().clip(0),
    )
    data_directory.mkdir(exist_ok=True)
    stays.drop("severity", "died").write_csv(data_directory / "visits.csv")
    scores.select("site", "visit", "filed", "value", "wellness").write_csv(data_directory / "vendor.csv")
    return scores


def read_report_text(store, end="</html>"):
    """Return the report's text up to the markup `end`, with single spaces."""
    page = (store.output_directory / "report.html").read_text()
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page[page.index("<body>") : page.index(end)])).split())
