"""Mapping of a batch of source rows to staged rows, by table type."""

import polars as pl

from bedwatch.ingest import times
from bedwatch.ingest.columns import MappedBatch, require_id_and_times
from bedwatch.ingest.dictionaries import CODED_DRUG
from bedwatch.ingest.distinct import find_run_starts
from bedwatch.ingest.drug_classes import DrugClasses, is_systemic
from bedwatch.ingest.entries import UNASSIGNED_PATIENT, StagedRows
from bedwatch.ingest.infusion_rates import add_infusion_rates
from bedwatch.ingest.mapped_results import ResultMapper
from bedwatch.ingest.mapped_stays import map_stays, record_rejected_stays
from bedwatch.ingest.patterns import find_first_match, match_pattern
from bedwatch.schemas import STAY_KEY
from bedwatch.study.mapping import MappedSource
from bedwatch.study.settings import Study
from bedwatch.study.tables import DrugOrderTable, EventTable, LocationTable, MeasurementTable, StayTable, Table


def apply_row_filters(rows: pl.DataFrame, table: Table, entries: StagedRows) -> pl.DataFrame:
    """Return the `rows` that pass the table's `only` and `unless`, and count the others in `entries`."""
    for expected, condition in ((True, table.only), (False, table.unless)):
        for name, pattern in condition.items():
            rows = entries.exclude_rows(
                rows, pl.lit(match_pattern(rows[name], pattern) != expected), pl.lit(name), "filtered"
            )
    return rows


class RowMapper:
    def __init__(self, source: MappedSource, study: Study) -> None:
        self._source = source
        self._variables = study.variables
        self.drugs, self._drug_routes = DrugClasses(study.drug_classes), study.drug_routes
        self._used_events = [event for rule in study.outcomes.values() for event in rule.events]

    def is_unused(self, table: Table) -> bool:
        """Whether `table` is optional, and holds only events that none of the study's outcomes uses."""
        return table.optional and isinstance(table, EventTable) and table.events.keys().isdisjoint(self._used_events)

    def map_rows(self, rows: pl.DataFrame, table: Table, entries: StagedRows) -> None:
        all_rows, rows = rows, apply_row_filters(rows, table, entries)
        if isinstance(table, StayTable) and len(rows) < len(all_rows):
            filtered = MappedBatch(all_rows.join(rows, on=["file", "row"], how="anti"), table, self._source)
            record_rejected_stays(filtered.build_rows(patient_id=filtered.get_text(table.patient)), entries)
        if rows.is_empty():
            return
        batch = MappedBatch(rows, table, self._source)
        match table:
            case StayTable():
                map_stays(batch, table, self._source, entries)
            case MeasurementTable():
                self._map_measurements(batch, table, entries)
            case DrugOrderTable():
                self._map_orders(batch, table, entries)
            case LocationTable():
                self._map_locations(batch, table, entries)
            case EventTable():
                rows = batch.build_rows(
                    observed=batch.get_first_time(table.observed), code=batch.get_label(*table.code)
                )
                entries.exclude_rows(rows, pl.lit(~self._map_events(batch, table, rows, entries)), pl.col("code"))

    def _map_measurements(self, batch: MappedBatch, table: MeasurementTable, entries: StagedRows) -> None:
        mapper = ResultMapper(table, self._variables, batch.decimal)
        rows = mapper.build_rows(batch)
        if table.care:
            care_rows = rows.with_columns(unit=batch.join_text(table.care.column))
            # The results of one order all report the same location.
            key = ["file", *STAY_KEY, UNASSIGNED_PATIENT, "observed", "available", "bad_time", "name", "unit"]
            run_starts = find_run_starts(care_rows.select(pl.selectors.by_name(key, require_all=False)))
            care_rows = care_rows[run_starts].filter(pl.col("name") != "unknown")
            # The source rows are counted as results, so these rejects are discarded.
            entries.add_rows("care", require_id_and_times(care_rows, ["observed", "available"], StagedRows()))
        if table.columns:
            mapper.map_wide(batch, rows, entries)
        else:
            mapper.map_long(batch, rows, self._map_events(batch, table, rows, entries), entries)

    def _map_orders(self, batch: MappedBatch, table: DrugOrderTable, entries: StagedRows) -> None:
        drugs = self._classify_drugs(batch, table)
        rows = batch.build_rows(
            code=batch.get_label(*table.drug),
            **drugs.select("name", "drug_class", "is_systemic").to_dict(),
            order_id=batch.get_text(table.order_id),
            observed=batch.get_first_time(table.start),
            stop=times.get_earliest(batch.parse_times(table.stop)),
            available=batch.get_available_time(table.available, table.start),
            ongoing=batch.match_condition(table.ongoing),
            is_stop=batch.match_condition(table.is_stop),
        )
        if table.rate:
            rows = rows.with_columns(
                rate=batch.parse_number(table.rate), rate_unit=batch.get_label(str(table.rate_unit))
            )
        rows = entries.exclude_rows(rows, pl.col("name").is_null(), pl.col("code"))
        rows = entries.exclude_rows(rows, ~pl.col("is_systemic"), pl.col("code"), "not_systemic")
        entries.add_rows("orders", rows := require_id_and_times(rows, ["observed", "available"], entries))
        if table.rate:
            # Some sources repeat the last rate in the row that stops it.
            rate = pl.when("is_stop").then(0.0).otherwise("rate")
            add_infusion_rates(rows.with_columns(rate=rate), self._variables, entries)

    def _classify_drugs(self, batch: MappedBatch, table: DrugOrderTable) -> pl.DataFrame:
        """Return each row's generic `name`, `drug_class` and `is_systemic`."""
        raw_values = pl.DataFrame(
            {
                "written_name": batch.get_text(*table.drug),
                "coded_name": batch.get_text(CODED_DRUG if table.drug_code else None),
                "route": batch.join_text(table.route).cast(pl.String),
            }
        )
        classified = []
        for raw_name, coded_name, route in raw_values.unique().rows():
            if drug := self.drugs.find_drug(raw_name or "") or self.drugs.find_drug(coded_name or ""):
                systemic = is_systemic(*drug, raw_name, route, self._drug_routes)
                classified.append((raw_name, coded_name, route, *drug, systemic))
        schema = dict.fromkeys([*raw_values.columns, "name", "drug_class"], pl.String) | {"is_systemic": pl.Boolean}
        mapping = pl.DataFrame(classified, schema, orient="row")
        return raw_values.join(mapping, on=raw_values.columns, how="left", nulls_equal=True, maintain_order="left")

    def _map_locations(self, batch: MappedBatch, table: LocationTable, entries: StagedRows) -> None:
        start = times.combine_first(batch.parse_latest_times(table.start))
        care_columns = table.care.column if table.care else []
        rows = batch.build_rows(
            code=batch.get_label(*care_columns or table.unit),
            name=batch.match_setting(table.care) if table.care else batch.get_text(),
            unit=batch.get_text(*table.unit) if table.unit else batch.join_text(care_columns),
            bed=batch.get_text(*table.bed),
            observed=start,
            available=start,
            planned=batch.match_condition(table.planned),
        )
        # A move that `care` does not classify is still a change of location, if the mapping names its unit or bed.
        has_location = pl.col("bed").is_not_null() | (pl.col("unit").is_not_null() & bool(table.unit))
        rows = entries.exclude_rows(rows, (pl.col("name") == "unknown").fill_null(~has_location), pl.col("code"))
        entries.add_rows("locations", require_id_and_times(rows, ["observed"], entries))

    def _map_events(
        self, batch: MappedBatch, table: EventTable | MeasurementTable, rows: pl.DataFrame, entries: StagedRows
    ) -> pl.Series:
        """Add the rows that are events to `entries`, and return their mask."""
        if not (patterns := {name: pattern for name, pattern in table.events.items() if name in self._used_events}):
            return pl.repeat(False, len(rows), eager=True)
        event = find_first_match(batch.get_code(*table.code), patterns)
        rows = rows.with_columns(name=event, available="observed").drop_nulls("name")
        entries.add_rows("events", require_id_and_times(rows, ["observed"], entries))
        return event.is_not_null()
