"""A builder of small Health Facts extracts, and in-memory ingest and featurization."""

import csv
from collections import defaultdict
from datetime import datetime, timedelta

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from bedwatch.features.feature_sets import build_feature_set
from bedwatch.ingest import account
from bedwatch.ingest.entry_partitions import SAMPLE, EntryPartitioner, sample_entries
from bedwatch.ingest.entry_store import decode_entries, encode_entries
from bedwatch.ingest.extracts import OUTPUTS, ROWS_PER_TASK, Extracts, pack_partition
from bedwatch.ingest.levels import merge_unit_statistics
from bedwatch.ingest.stay_assignment import StayAssigner
from bedwatch.schemas import pad_table
from bedwatch.scoring.rows import apply_scorers
from bedwatch.study.loading import load_study
from bedwatch.training.rows import TableRows

START = datetime(2015, 3, 20, 8)
SMALL_PICU = [
    "split.test_share=0.3",
    "models.ensemble={most_trees: 60, networks: 1, epochs: 2, folds: 2, most_rows: 8000}",
    "models.ensemble.learners=[additive, trees, network]",
    "models={phoenix: null, psofa: null, pelod2: null, pim3: null}",  # test_severity_scores.py fits these
]
COLUMNS = {
    "hf_f_encounter": "encounter_id patient_id hospital_id admitted_dt_tm discharged_dt_tm discharge_disposition_id "
    "age_in_years age_in_months age_in_weeks age_in_days age_in_hours",
    "hf_d_patient": "patient_id patient_sk gender race",
    "hf_d_dischg_disp": "dischg_disp_id dischg_disp_code dischg_disp_code_desc",
    "hf_f_clinical_event": "encounter_id hospital_id event_code_id result_value_num result_units_id event_end_dt_tm "
    "performed_dt_tm verified_dt_tm",
    "hf_d_event_code": "event_code_id event_code_desc",
    "hf_f_lab_procedure": "encounter_id detail_lab_procedure_id numeric_result result_units_id lab_drawn_dt_tm "
    "lab_verified_dt_tm lab_verified_tm_vld_flg lab_order_caresetting_id",
    "hf_d_lab_procedure": "lab_procedure_id lab_procedure_name",
    "hf_d_caresetting": "caresetting_id caresetting_desc",
    "hf_d_unit": "unit_id unit_display",
    "hf_f_medication": "encounter_id medication_id med_entered_dt_tm med_started_dt_tm med_stopped_dt_tm "
    "med_discontinued_dt_tm infusion_rate",
    "hf_d_medication": "medication_id generic_name",
}


def format_time(time):
    """Format a numeric `time`, in hours since START, as a timestamp. Return any other value unchanged."""
    return str(START + timedelta(seconds=round(time * 3600))) if isinstance(time, int | float) else time


class Extract:
    def __init__(self, directory):
        self.directory = directory
        self.rows = defaultdict(list)

    def _get_dictionary_id(self, table, *attributes):
        if attributes[-1] is None:
            return None
        existing_rows = [row[1:] for row in self.rows[table]]
        if list(attributes) not in existing_rows:
            self.rows[table].append([len(existing_rows) + 1, *attributes])
        return [row[1:] for row in self.rows[table]].index(list(attributes)) + 1

    def add_stay(
        self, stay=1, start=0, end=24, outcome="Home", hospital=1, person=None, age=(5, None, None, None, None)
    ):
        patient = self._get_dictionary_id("hf_d_patient", person or f"p{hospital}-{stay}", "Female", "Other")
        disposition = self._get_dictionary_id("hf_d_dischg_disp", 1, outcome)
        self.rows["hf_f_encounter"].append(
            [stay, patient, hospital, format_time(start), format_time(end), disposition, *age]
        )
        return self

    def add_vital(self, name, value, unit, time, verified=None, stay=1, hospital=None):
        code, unit = self._get_dictionary_id("hf_d_event_code", name), self._get_dictionary_id("hf_d_unit", unit)
        self.rows["hf_f_clinical_event"].append(
            [stay, hospital, code, value, unit, format_time(time), format_time(time), format_time(verified)]
        )
        return self

    def add_lab(self, name, value, unit, drawn, verified, stay=1, setting=None, time_valid=1):
        code, unit = self._get_dictionary_id("hf_d_lab_procedure", name), self._get_dictionary_id("hf_d_unit", unit)
        setting = self._get_dictionary_id("hf_d_caresetting", setting)
        self.rows["hf_f_lab_procedure"].append(
            [stay, code, value, unit, format_time(drawn), format_time(verified), time_valid, setting]
        )
        return self

    def add_order(self, drug, start, stop=None, rate=None, entered=None, discontinued=None, stay=1):
        drug = self._get_dictionary_id("hf_d_medication", drug)
        self.rows["hf_f_medication"].append(
            [stay, drug, format_time(entered), format_time(start), format_time(stop), format_time(discontinued), rate]
        )
        return self

    def write(self):
        self.directory.mkdir(exist_ok=True)
        for table, columns in COLUMNS.items():
            with (self.directory / f"{table}.csv").open("w", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows([columns.split(), *self.rows[table]])
        return self.directory

    def ingest(self, *overrides):
        return Ingested(self.write(), "picu", *overrides)


def ingest_in_memory(extracts, study, partition_count):
    """Return ingest's outputs, without Delta."""
    partitions, file_ids = defaultdict(list), extracts.source_files["file_id"]
    tasks = extracts.plan_tasks(extracts.list_splits(), partition_count)
    batches = [staged_rows for reader, table, splits in tasks for staged_rows in reader.read(table, splits)]
    if extracts.patient_tables:
        assigner = StayAssigner((batch.get_rows("stays") for batch in batches), study, extracts.source_files["source"])
        for staged_rows in batches:
            assigner.assign_rows(staged_rows)
    entries = [rows for staged_rows in batches for rows in encode_entries(staged_rows, file_ids)]
    sample = pa.concat_tables([SAMPLE.empty_table(), *(pad_table(rows, SAMPLE) for rows in sample_entries(entries))])
    partitioner = EntryPartitioner(sample, ROWS_PER_TASK, partition_count)
    for rows in entries:
        partition_ids = partitioner.assign_partitions(rows["kind"][0].as_py(), rows).to_numpy()
        for index in set(partition_ids):
            partitions[index].append(rows.filter(partition_ids == index))
    results = [
        pack_partition(decode_entries(partitions[index], file_ids, study.variables), study, extracts.source_files)
        for index in range(partitioner.partition_count)
    ]
    return {name: pa.concat_tables(tables[name] for tables in results) for name in OUTPUTS}


class Ingested:
    def __init__(self, data, preset="picu", *overrides, partition_count=1):
        self.study = load_study(preset, overrides)
        extracts = Extracts(self.study, data)
        self.tables = ingest_in_memory(extracts, self.study, partition_count)
        row_counts = extracts.sum_row_counts(ds.dataset(self.tables["tallies"]))
        account.raise_first_error(
            extracts.find_errors(row_counts, merge_unit_statistics(ds.dataset(self.tables["levels"])))
        )
        self.counts = account.summarize_row_counts(row_counts)
        assert self.counts["read"] == self.counts["kept"] + self.counts["rejected"] + self.counts["unmapped"]

    def __getitem__(self, table):
        return pl.DataFrame(self.tables[table])

    def get_canonical_rows(self):
        return {name: self[name].sort("hospital_id", "stay_id").to_dicts() for name in ("stays", "records", "outcomes")}

    def get_values(self, variable):
        """Return (value, observed hour, available hour) for each result of `variable`."""
        return [
            (value, observed / 3600, available / 3600)
            for record in self.tables["records"].to_pylist()
            for series in record["series"]
            if series["variable"] == variable
            for value, observed, available in zip(series["value"], series["observed"], series["available"], strict=True)
        ]

    def list_reject_reasons(self):
        return self["rejects"].sort("file", "row")["reason"].to_list()

    def compute_features(self, name):
        definition = build_feature_set(name, self.study)
        batches = self.tables[definition.source].combine_chunks().to_batches(64)
        return pa.Table.from_batches(
            (rows for batch in batches for rows in definition.kernel(batch)), definition.schema
        )

    def get_training_rows(self, output_directory, model):
        output_directory.mkdir(parents=True, exist_ok=True)
        pq.write_table(
            self.compute_features(self.study.get_feature_table(model)), output_directory / f"{model}.parquet"
        )
        dataset = ds.dataset(output_directory / f"{model}.parquet")
        return TableRows(
            dataset, tuple(self.tables[name] for name in ("stays", "outcomes", "episodes")), model, self.study
        )

    def featurize_periods(self):
        return pl.DataFrame(self.compute_features("period_features"))


def score_in_batches(scorer, features, batch_size):
    """Score `features` in batches of `batch_size` rows, and return the output rows by table name."""
    rows, outputs = features.append_column("in_cohort", pa.repeat(True, len(features))), defaultdict(list)
    for table, table_rows in apply_scorers(
        [scorer], (rows.slice(offset, batch_size) for offset in range(0, len(rows), batch_size))
    ):
        outputs[table].append(pl.DataFrame(table_rows))
    return {table: pl.concat(frames) for table, frames in outputs.items()}
