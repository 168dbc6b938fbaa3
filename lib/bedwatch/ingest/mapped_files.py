"""The reader for sources with a YAML mapping: assigns files to tables and prepares their columns for RowMapper."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import polars as pl

from bedwatch.errors import BedwatchError
from bedwatch.ingest.dictionaries import apply_lookup, build_drug_dictionary, read_dictionary
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.file_rows import group_files_by_type, read_batches, read_header, split_table_file
from bedwatch.ingest.files import DataFile, FileSplit, JsonLayout, group_files_by_table, validate_formats
from bedwatch.ingest.mapped_rows import RowMapper
from bedwatch.ingest.patterns import match_pattern, with_parts
from bedwatch.ingest.reader import Reader, prefix_errors, record_read_rows
from bedwatch.study.mapping import MappedSource
from bedwatch.study.settings import Study
from bedwatch.study.tables import PATH, DrugOrderTable, Lookup, Table


class MappedReader(Reader):
    def __init__(self, source: MappedSource, study: Study, files: Sequence[DataFile]) -> None:
        self.source, self._mapper = source, RowMapper(source, study)
        lookups = [lookup for table in source.tables.values() for lookup in table.lookups]
        names = [table.from_table or name for name, table in source.tables.items()]
        names += [lookup.table for lookup in lookups] + source.ignore
        type_field = source.type_field
        grouped = group_files_by_type(files, names, type_field) if type_field else group_files_by_table(files, names)
        for name in source.unquoted:
            grouped[name] = [replace(file, is_unquoted=True) for file in grouped.get(name, [])]
        self.tables = self._assign_files(files, grouped)
        self.claimed_names = {file.name for group in (*grouped.values(), *self.tables.values()) for file in group}

        used = {name: source.tables[name].lookups for name in self._list_mapped_tables()}
        required = [lookup for name in used for lookup in used[name] if grouped[lookup.table] or not lookup.optional]
        self.dictionary_files = {lookup.table: grouped[lookup.table] for lookup in required}
        layouts = [(name, group, *self._list_columns(name)) for name, group in self.tables.items()]
        for lookup in required:
            group = self._with_json_layout(grouped, lookup.table, lookup)
            layouts.append((lookup.table, group, lookup.list_file_columns(), lookup.optional_columns))
        _validate_layouts(layouts, "NDJSON" if type_field else "CSV or Parquet")

        @cache
        def load_dictionary(settings: str) -> pl.DataFrame:
            lookup = Lookup.model_validate_json(settings)
            return read_dictionary(lookup, self._with_json_layout(grouped, lookup.table, lookup), source)

        self._dictionaries = {
            name: [(lookup, load_dictionary(lookup.model_dump_json(exclude={"by"}))) for lookup in used[name]]
            for name in used
        }
        for name, table in source.tables.items():
            if isinstance(table, DrugOrderTable) and table.drug_code and name in used:
                self._dictionaries[name].append(
                    build_drug_dictionary(table, self.tables.get(name, []), self._mapper.drugs)
                )
        self._dictionary_hashes = {
            name: str([rows.hash_rows().sum() for _, rows in dictionaries])
            for name, dictionaries in self._dictionaries.items()
        }

    def list_splits(self, table: str, file: DataFile) -> Iterable[FileSplit]:
        return split_table_file(file, *self._list_columns(table))

    def get_fingerprint(self, table: str, file: DataFile) -> str:
        """Include the table's dictionaries. All MEDS tables come from the same files, so all of theirs count."""
        hashes = (value for name, value in self._dictionary_hashes.items() if name == table or name not in self.tables)
        return " ".join([file.change_token, *hashes])

    def list_tables_beyond_stays(self) -> list[str]:
        return [name for name, table in self.source.tables.items() if table.beyond_stays]

    def read(self, table: str, splits: Sequence[tuple[int, FileSplit]]) -> Iterator[StagedRows]:
        paths = {index: split.file.name for index, split in splits}
        for location, rows in self._iter_batches(table, splits):
            entries = StagedRows()
            rows = record_read_rows(rows, entries)
            if any(PATH in (*mapping.parts, *mapping.list_mapped_columns()) for mapping in self.source.tables.values()):
                rows = rows.with_columns(pl.col("file").replace_strict(paths, return_dtype=pl.String).alias(PATH))
            with prefix_errors(location):
                self._map_batch(table, rows, entries)
            yield entries

    def _assign_files(self, files: Sequence[DataFile], grouped: dict[str, list[DataFile]]) -> dict[str, list[DataFile]]:
        tables = self.source.tables
        assigned = {
            name: self._with_json_layout(grouped, table.from_table or name, table) for name, table in tables.items()
        }
        used = {name: files for name, files in assigned.items() if not self._mapper.is_unused(tables[name])}
        return {name: files for name, files in used.items() if files or not tables[name].optional}

    def _with_json_layout(
        self, grouped: dict[str, list[DataFile]], name: str, mapping: Table | Lookup
    ) -> list[DataFile]:
        """Return the files of the table `name`, with the `paths` of `mapping` set in those that are NDJSON."""
        paths = tuple((column, tuple(column_paths)) for column, column_paths in mapping.paths.items())
        for_each = tuple(mapping.for_each) if isinstance(mapping, Table) else ()
        layout = JsonLayout(paths, for_each, self.source.type_field, name)
        return [replace(file, json_layout=layout) if paths and file.is_json else file for file in grouped[name]]

    def _list_mapped_tables(self) -> list[str]:
        return list(self.tables)

    def _list_columns(self, table: str) -> tuple[list[str], list[str]]:
        """Return the columns to read, and the optional ones among them."""
        mapping = self.source.tables[table]
        return mapping.list_file_columns(), mapping.list_optional_columns()

    def _iter_batches(self, table: str, splits: Sequence[tuple[int, FileSplit]]) -> Iterator[tuple[str, pl.DataFrame]]:
        code_columns = self.source.tables[table].list_code_columns() if table in self.source.tables else []
        return read_batches(splits, *self._list_columns(table), code_columns)

    def _map_batch(self, table: str, rows: pl.DataFrame, entries: StagedRows) -> None:
        self._mapper.map_rows(self._prepare_rows(table, rows), self.source.tables[table], entries)

    def _prepare_rows(self, table: str, rows: pl.DataFrame) -> pl.DataFrame:
        """Apply the table mapping's `blanks`, `parts` and `lookups`."""
        mapping = self.source.tables[table]
        blanks = mapping.blanks.items()
        rows = rows.with_columns(pl.when(~match_pattern(rows[name], pattern)).then(name) for name, pattern in blanks)
        rows = with_parts(rows, mapping.parts)
        for lookup, dictionary_rows in self._dictionaries[table]:
            rows = apply_lookup(rows, lookup, dictionary_rows)
        return rows


def _validate_layouts(layouts: list[tuple[str, list[DataFile], list[str], list[str]]], format_name: str) -> None:
    """Raise BedwatchError listing all tables without files, or else all missing columns."""
    if missing := dict.fromkeys(name for name, files, *_ in layouts if not files):
        raise BedwatchError(f"no {format_name} file for {', '.join(missing)} under the data directory")
    validate_formats(file for _, files, *_ in layouts for file in files)
    errors = []
    for _, files, columns, optional in layouts:
        try:
            read_header(files[0], columns, optional)
        except BedwatchError as error:
            errors.append(str(error))
    if errors:
        raise BedwatchError("; ".join(dict.fromkeys(errors)))
