"""The tables' columns. Columns may be added. Any other change means a new FORMAT_VERSION and a migration."""

import pyarrow as pa

FORMAT_VERSION = 1

TEXT = pa.string()
TIME = pa.timestamp("us", "UTC")
DEATH = "death"
PERIOD_FEATURES = "period_features"
SEVERITY_SCORES = "severity_scores"
PERIOD_TABLES = (PERIOD_FEATURES, SEVERITY_SCORES)
"""The feature tables whose rows are at the ends of the study's periods."""
MONITOR_FEATURE_TABLES = ("segments", "rolling_features", "sepsis_features")
"""The feature tables that are computed from `signals`. The others are computed from `records`."""
STAY_KEY = ["hospital_id", "stay_id"]
ID_COLUMNS = ["hospital_id", "patient_id", "stay_id"]
HOURS_PER_YEAR = 365.25 * 24


DESCRIPTIONS = {
    "stays": "A row for each stay",
    "records": "A row for each stay, with its results and spans packed in arrays. It holds no outcome",
    "outcomes": "A row for each death, and each onset of the study's other outcomes",
    "episodes": "A row for each stretch of time in which such an outcome was present or treated",
    "locations": "A row for each stretch of time that a stay spent in one unit and bed",
    "external_scores": "A row for each external score, stay and time at which it became available",
    "rejects": "A row for each source row that was left out",
    "signals": "A row for each stay and six hours of monitor data",
    "period_features": "A row for each stay and period",
    "severity_scores": "A row for each of the study's severity scores, each stay that it applies to, and each period",
    "vital_sets": "A row for each set of vital signs charted on a ward",
    "sepsis_features": "A row for each stay and monitored half hour",
    "segments": "A row for each stay and six hours: the signals' trailing means",
    "rolling_features": "A row for each stay and six hours: the signals' rolling statistics",
    "scores": "A row for each model, stay and scoring time",
    "issued_scores": "As scores, for open stays: each score as it was first issued. Only `forget` removes a row",
    "reasons": "A few rows for each alert, and each score of an open stay: the inputs that raised its risk most",
    "held_out_scores": "As scores, for the test patients of each fold's refit, or of a final model's earlier fit",
    "turning_points": "A row for each score of deeppbs: the turning point that was known at its time",
    "left_out_scores": "As scores, from the models that were fitted without the stay's hospital",
    "forest_predictions": "As scores, for every 10 seconds of the preterm forest",
    "metrics": "A row for each figure of each model",
    "runs": "A row for each stage that ran",
}
STATE_TABLES = ("deliveries", "entries", "tallies", "levels", "clocks", "changes")
"""The state of incremental runs. Stored apart from the public tables, and rebuilt by a full ingest."""
TABLE_NAMES = (*DESCRIPTIONS, *STATE_TABLES)
"""Every table that bedwatch manages. It never modifies any other."""


def make_field(name: str, data_type: pa.DataType, comment: str) -> pa.Field:
    return pa.field(name, data_type, metadata={"comment": comment})


def conform_table(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    return rows.select(schema.names).cast(schema)


def pad_table(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Like `conform_table`, with nulls for the columns of `schema` that `rows` lacks."""
    names = set(rows.column_names)
    columns = [rows[field.name] if field.name in names else pa.nulls(len(rows), field.type) for field in schema]
    return pa.table(columns, schema.names).cast(schema)


HOSPITAL = make_field("hospital_id", TEXT, "The source's id of the hospital")
PATIENT = make_field("patient_id", TEXT, "The source's id of the person")
STAY = make_field("stay_id", TEXT, "The source's id of the stay, unique within its hospital")
STARTED = make_field("started_at", TIME, "The stay's start; empty where the source has no calendar")
LENGTH = make_field("length_hours", pa.float64(), "From the start to the record's end; empty while the stay is open")
STATICS = [
    make_field("age_years", pa.float64(), "Age at the stay's start"),
    make_field("sex", TEXT, "female, male or empty"),
    make_field("race", TEXT, "As in the source"),
    make_field("gestation_weeks", pa.float64(), "Gestational age at birth"),
    make_field("birth_weight_g", pa.float64(), "Weight at birth"),
    make_field("unit_type", TEXT, "The kind of unit that admitted the patient"),
]
MODEL = [
    make_field("model", TEXT, "The model's name"),
    make_field("model_version", TEXT, "Its folder under models/"),
]

STAYS = pa.schema(
    [
        HOSPITAL,
        PATIENT,
        STAY,
        STARTED,
        make_field("ended_at", TIME, "The stay's end; empty while it is open"),
        LENGTH,
        *STATICS,
        make_field("disposition", TEXT, "How the stay ended, in the source's words"),
        make_field("died", pa.bool_(), "Death in hospital; empty where the outcome is unknown"),
        make_field("transferred", pa.bool_(), "Whether the patient left for another hospital"),
    ]
)

# Times inside a record are whole seconds since the stay's start.
SERIES = pa.struct(
    [
        ("variable", TEXT),
        ("observed", pa.list_(pa.int32())),
        ("available", pa.list_(pa.int32())),
        ("value", pa.list_(pa.float64())),
    ]
)
SPAN = pa.struct(
    [
        ("kind", TEXT),
        ("name", TEXT),
        ("drug_class", TEXT),
        ("start", pa.int32()),
        ("stop", pa.int32()),
        ("available", pa.int32()),
        ("ongoing", pa.bool_()),
    ]
)
RECORD_SPAN = "record"
"""The span `kind` that marks the start of a record whose first hours were not published."""
RECORDS = pa.schema(
    [
        HOSPITAL,
        PATIENT,
        STAY,
        STARTED,
        LENGTH,
        *STATICS,
        make_field("series", pa.list_(SERIES), "Each variable's results in order of observation; times in seconds"),
        make_field("spans", pa.list_(SPAN), "Drug orders, ventilation and care settings; times in seconds"),
    ]
)

OUTCOMES = pa.schema(
    [
        HOSPITAL,
        PATIENT,
        STAY,
        make_field("outcome", TEXT, "What happened: death, or the onset of one of the study's outcomes"),
        make_field("hours", pa.float64(), "When, since the stay's start; empty where the source does not say"),
        make_field("occurred_at", TIME, "The same on the calendar"),
    ]
)

EPISODES = pa.schema(
    [
        HOSPITAL,
        PATIENT,
        STAY,
        make_field("outcome", TEXT, "The outcome whose signs or treatment make this time neither a case nor a control"),
        make_field("start_hours", pa.float64(), "Its first sign, since the stay's start"),
        make_field("end_hours", pa.float64(), "Its end; empty while an order is still running"),
    ]
)

LOCATIONS = pa.schema(
    [
        HOSPITAL,
        PATIENT,
        STAY,
        make_field("unit", TEXT, "The unit's name, as in the source"),
        make_field("bed", TEXT, "The bed, as in the source"),
        make_field("care", TEXT, "nicu, icu, ward or other; empty where the mapping does not classify the unit"),
        make_field("start_hours", pa.float64(), "From when the patient is known to be there, since the stay's start"),
        make_field(
            "end_hours", pa.float64(), "The next move or the stay's end; empty for an open stay's last location"
        ),
        make_field("entered_at", TIME, "`start_hours` on the calendar, where the source has one"),
    ]
)

EXTERNAL_SCORES = pa.schema(
    [
        make_field("score", TEXT, "Its name in the study's `external_scores`"),
        HOSPITAL,
        PATIENT,
        STAY,
        make_field("hours", pa.float64(), "When it became available, since the stay's start"),
        make_field("scored_for", TIME, "That moment on the calendar, where the source has one"),
        make_field("value", pa.float64(), "As in its file: points, a probability or a percentage"),
    ]
)

REJECTS = pa.schema(
    [
        make_field("source_table", TEXT, "The table of the extract"),
        make_field("file", TEXT, "The file, relative to the data folder"),
        make_field("row", pa.int64(), "The row as a spreadsheet numbers it; in Parquet, from 1"),
        make_field(
            "rows", pa.int64(), "How many source rows this stands for: all of a file's rows of an unmapped code"
        ),
        make_field("reason", TEXT, "Why it was left out"),
        make_field("variable", TEXT, "The variable, where it is known"),
        make_field("detail", TEXT, "The code, unit or value in question"),
        STAY,
    ]
)

HOURS = make_field("hours", pa.float64(), "Since the stay's start; data available up to and including then are used")
IS_PROVISIONAL = make_field(
    "is_provisional", pa.bool_(), "True for an open stay's unfinished period; a later run replaces it"
)
HOURS_SINCE_MEASUREMENT = make_field(
    "hours_since_last_measurement", pa.float32(), "Since the latest known observation of any variable; empty before any"
)
SCORES = pa.schema(
    [
        *MODEL,
        HOSPITAL,
        PATIENT,
        STAY,
        HOURS,
        make_field("period", pa.int32(), "The study's period, from 1, that holds that moment"),
        make_field("scored_for", TIME, "That moment on the calendar, where the source has one"),
        make_field("risk", pa.float64(), "The calibrated probability of the outcome"),
        make_field("alert", pa.bool_(), "Whether the risk reaches the model's threshold"),
        make_field("split", TEXT, "train where the model may have learnt from this patient, else test"),
        make_field("in_cohort", pa.bool_(), "Whether the prospective protocol judges this score"),
        IS_PROVISIONAL,
        make_field(
            "input_coverage", pa.float32(), "The share of the model's inputs with a value, weighted by frequency"
        ),
        HOURS_SINCE_MEASUREMENT,
    ]
)

ISSUED_SCORES = pa.schema(
    [
        *SCORES,
        make_field("issued_at", TIME, "When the run that first computed it began"),
        make_field("as_of", TIME, "That run's `--as-of`; empty on the host's clock"),
    ]
)

HELD_OUT_SCORES, LEFT_OUT_SCORES = "held_out_scores", "left_out_scores"

REASONS = pa.schema(
    [
        *MODEL,
        HOSPITAL,
        PATIENT,
        STAY,
        HOURS,
        make_field("rank", pa.int32(), "From 1 for the input that raised the risk most; empty for the last two rows"),
        make_field("input", TEXT, "A variable, drug class or fact; `other` for the rest together; or `baseline`"),
        make_field("reason", TEXT, "In clinical words, with the aspect of it that counted most"),
        make_field("value", pa.float64(), "That aspect's value; empty where it was not measured"),
        make_field("unit", TEXT, "The value's unit"),
        make_field("log_odds", pa.float64(), "The input's share. A score's rows add up to the log odds of its risk"),
    ]
)

TURNING_POINTS = "turning_points"
TURNING_POINT_SCHEMA = pa.schema(
    [
        *MODEL,
        HOSPITAL,
        PATIENT,
        STAY,
        HOURS,
        make_field("turning_point_hours", pa.float64(), "The most probable turning point up to `hours`"),
        make_field("probability", pa.float32(), "The detector's uncalibrated probability of a turning point so far"),
        make_field("is_detected", pa.bool_(), "Whether that one step is more probable than no turning point"),
    ]
)
SCORE_ANNOTATIONS = {"reasons": REASONS, TURNING_POINTS: TURNING_POINT_SCHEMA}
"""The schema of each table that only some models write beside their scores."""

METRICS = pa.schema(
    [
        *MODEL,
        make_field("protocol", TEXT, "prospective, published, left_out or provisional"),
        make_field("metric", TEXT, "The figure's name"),
        make_field("period", pa.int32(), "The study's period; empty for all periods pooled"),
        make_field("stratum", TEXT, "The hospital, group, sensitivity or kind of case that it is for"),
        make_field("value", pa.float64(), "The figure; empty where the data cannot give it"),
        make_field("low", pa.float64(), "The lower end of its 95% interval"),
        make_field("high", pa.float64(), "The upper end of its 95% interval"),
        make_field("n", pa.int64(), "The scores, or stays, behind it"),
        make_field(
            "events", pa.int64(), "Those of them with the outcome; for the burden of alarms, the events themselves"
        ),
        make_field("cases", pa.int64(), "The patients with the outcome behind it, where that limits what it can show"),
        make_field("point", pa.float64(), "For a point of a curve: its threshold, sensitivity, hour or quantile"),
    ]
)

RUNS = pa.schema(
    [
        make_field("stage", TEXT, "ingest, featurize, train, score, evaluate, or another command that wrote"),
        make_field("subject", TEXT, "The feature table or model that it was for"),
        make_field("started_at", TIME, "When it began"),
        make_field("seconds", pa.float64(), "How long it took"),
        make_field("signature", TEXT, "A hash of its inputs and settings"),
        make_field("bedwatch_version", TEXT, "The release that ran it"),
        make_field("study", TEXT, "The whole configuration, as JSON"),
        make_field("table_versions", TEXT, "Each table's Delta version afterwards, as JSON"),
        make_field("counts", TEXT, "What it read and wrote, as JSON"),
        make_field("notes", pa.list_(TEXT), "What it told the user"),
        make_field("run_id", TEXT, "The `userMetadata` of its Delta commits"),
        make_field("table_states", TEXT, "What the next run needs to know of each table, as JSON"),
    ]
)
