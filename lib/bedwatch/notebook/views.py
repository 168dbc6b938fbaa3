"""View definitions: the DuckDB-only VIEWS, each with its base table and query, and the portable views of `scores`."""

from collections.abc import Callable, Sequence

from bedwatch.features.stream_tables import ROLLING_COLUMNS, ROLLING_SECONDS, STEP_SECONDS
from bedwatch.storage.blocks import BLOCK_SECONDS, OVERLAP_SECONDS, SIGNALS

_IDS = "hospital_id, patient_id, stay_id"


def _build_unnest_sql(columns: list[str], first_index: int = 1) -> str:
    return ", ".join(f"unnest(floats({name})[{first_index}:]) AS {name}" for name in columns)


VIEWS = {
    "events": (
        "records",
        f"""SELECT {_IDS}, s.variable, unnest(s.value) AS value,
                   unnest(s.observed) / 3600 AS observed_hours, unnest(s.available) / 3600 AS available_hours
            FROM (SELECT {_IDS}, unnest(series) AS s FROM records)""",
    ),
    "spans": (
        "records",
        f"""SELECT {_IDS}, s.kind, s.name, s.drug_class, s.start / 3600 AS start_hours, s.stop / 3600 AS stop_hours,
                   s.available / 3600 AS available_hours, s.ongoing
            FROM (SELECT {_IDS}, unnest(spans) AS s FROM records)""",
    ),
    "samples": (
        "signals",
        f"""FROM (SELECT {_IDS}, block * {BLOCK_SECONDS} + unnest(range(1, {BLOCK_SECONDS + 1})) AS second,
                         {_build_unnest_sql(list(SIGNALS), OVERLAP_SECONDS + 1)} FROM signals)
            WHERE coalesce({", ".join(SIGNALS)}) IS NOT NULL""",
    ),
    "rolling": (
        "rolling_features",
        f"""SELECT {_IDS},
                   unnest(flatten([generate_series(s - {STEP_SECONDS - ROLLING_SECONDS}, s, {ROLLING_SECONDS})
                                   FOR s IN steps])) AS second,
                   {_build_unnest_sql(ROLLING_COLUMNS)}
            FROM rolling_features""",
    ),
    "hourly_alert_share": (
        "scores",
        f"""SELECT model, {_IDS}, hours, avg(alert::INT) OVER (
                PARTITION BY model, hospital_id, stay_id ORDER BY round(hours * 3600) RANGE 3599 PRECEDING) AS share
            FROM scores""",
    ),
}


def build_score_views(
    models: Sequence[str], columns: Sequence[str], qualify_table: Callable[[str], str] = str
) -> dict[str, tuple[str, str]]:
    """Return each score view's comment and query, in SQL that both DuckDB and Spark accept.

    `columns` are those of `scores`; an earlier release wrote fewer. `qualify_table` returns a table's full name.
    """
    provisional, coverage, staleness = (
        name if name in columns else f"CAST(NULL AS {sql_type})"
        for name, sql_type in (
            ("is_provisional", "BOOLEAN"),
            ("input_coverage", "FLOAT"),
            ("hours_since_last_measurement", "FLOAT"),
        )
    )
    any_provisional = f"bool_or({provisional}) AS is_provisional"
    scores, stays = qualify_table("scores"), qualify_table("stays")
    # Interpolation is safe: `list_scored_models` returns only names that are plain identifiers.
    risks = "".join(f", max_by(risk, CASE WHEN model = '{name}' THEN hours END) AS {name}_risk" for name in models)
    return {
        "latest_risk": (
            "A row for each model and open stay: its latest score",
            f"""SELECT model, model_version, hospital_id, s.patient_id, stay_id, max(hours) AS hours,
                       max(scored_for) AS scored_for, max_by(risk, hours) AS risk, max_by(alert, hours) AS alert,
                       {any_provisional}, max_by({coverage}, hours) AS input_coverage,
                       max_by({staleness}, hours) AS hours_since_last_measurement
                FROM {scores} s JOIN {stays} t USING (hospital_id, stay_id)
                WHERE t.length_hours IS NULL GROUP BY ALL""",
        ),
        "period_scores": (
            "A row for each model, stay and period: the last, mean and highest risk, and any alert",
            f"""SELECT model, model_version, {_IDS}, period, split, max(hours) AS hours, max_by(risk, hours) AS risk,
                       avg(risk) AS mean_risk, max(risk) AS highest_risk, bool_or(alert) AS alert,
                       {any_provisional}
                FROM {scores} GROUP BY ALL""",
        ),
        "period_risks": (
            "A row for each stay and period, with a column for the last risk of each model",
            f"SELECT {_IDS}, period, max(hours) AS hours{risks}, {any_provisional} FROM {scores} GROUP BY ALL",
        ),
        "largest_rises": (
            "A row for each model and stay: the largest rise from one score to the next",
            f"""SELECT model, {_IDS}, hours, scored_for, risk_before, risk, rise, {provisional} AS is_provisional
                FROM (SELECT *, row_number() OVER (PARTITION BY model, hospital_id, stay_id
                                                   ORDER BY rise DESC, hours) AS rise_rank
                      FROM (SELECT *, lag(risk) OVER stay AS risk_before, risk - lag(risk) OVER stay AS rise
                            FROM {scores} WINDOW stay AS (PARTITION BY model, hospital_id, stay_id ORDER BY hours))
                      WHERE rise > 0)
                WHERE rise_rank = 1""",
        ),
        "daily_alerts": (
            "A row for each model, hospital and day: the stays scored, those with an alert, and the alerts",
            f"""SELECT model, hospital_id, CAST(scored_for AS DATE) AS day, count(DISTINCT stay_id) AS stays,
                       count(DISTINCT CASE WHEN alert THEN stay_id END) AS stays_with_alert,
                       count(CASE WHEN alert THEN 1 END) AS alerts,
                       count(CASE WHEN alert AND {provisional} THEN 1 END) AS provisional_alerts
                FROM {scores} GROUP BY ALL""",
        ),
    }


def build_views(tables: Sequence[str], models: Sequence[str] = (), score_columns: Sequence[str] = ()) -> dict[str, str]:
    """Return the query of each view whose base table is in `tables`."""
    views = {name: query for name, (table, query) in VIEWS.items() if table in tables}
    return views | {
        name: query for name, (_, query) in build_score_views(models, score_columns).items() if "scores" in tables
    }
