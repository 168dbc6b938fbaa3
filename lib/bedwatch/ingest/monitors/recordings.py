"""Reads a recording, wide, long or WFDB, as batches of timed samples."""

import math
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import polars as pl

from bedwatch.errors import BedwatchError
from bedwatch.ingest import times
from bedwatch.ingest.cells import get_decimal_mark, to_number, to_text
from bedwatch.ingest.file_rows import MALFORMED, find_header, read_rows
from bedwatch.ingest.files import BATCH_ROWS, FileSplit, MissingFileError
from bedwatch.ingest.monitors.wfdb_records import open_local_record
from bedwatch.storage.blocks import BEATS
from bedwatch.study.mapping import MonitorSource
from bedwatch.study.patterns import normalize_name

_MILLISECONDS = {"seconds": 1000, "minutes": 60_000, "hours": 3_600_000}


@dataclass(frozen=True)
class Channel:
    """One signal's values in a batch."""

    signal: str | None
    """None for a long file's unmapped code."""
    label: str
    unit: str | None
    is_present: np.ndarray
    values: np.ndarray
    """NaN where a value is blank or not numeric."""


@dataclass(frozen=True)
class Samples:
    rows: pl.DataFrame
    """`row`, MALFORMED, `time` or `elapsed` milliseconds, and `stay_id` and `hospital_id` if the file has them."""
    channels: list[Channel]
    unused_names: list[str]
    """The file's other columns or signals."""


def read_samples(split: FileSplit, source: MonitorSource) -> Generator[Samples]:
    if not split.file.is_wfdb:
        yield from _read_table_samples(split, source)
    elif not split.file.path.is_file():
        raise MissingFileError(split.file)
    else:
        with open_local_record(split.file.path) as record:
            yield from _read_wfdb_samples(record, source)


def read_first_timestamp(split: FileSplit, source: MonitorSource) -> int | None:
    """Return the recording's first time in milliseconds since the epoch, or None if it has only elapsed times."""
    with closing(read_samples(split, source)) as batches:
        rows = next((samples.rows for samples in batches if len(samples.rows)), pl.DataFrame())
    return next(map(int, _to_milliseconds(rows, source)), None) if "time" in rows.columns else None


def read_time_range(split: FileSplit, source: MonitorSource) -> tuple[int, int] | None:
    """Return the recording's earliest and latest timestamp or elapsed time, in milliseconds. None if it has none."""
    batches = (_to_milliseconds(samples.rows, source) for samples in read_samples(split, source))
    limits = [limit for batch in batches if len(batch) for limit in (batch.min(), batch.max())]
    return (math.floor(min(limits)), math.ceil(max(limits))) if limits else None


def _to_milliseconds(rows: pl.DataFrame, source: MonitorSource) -> np.ndarray:
    """Return the valid times of `rows`: since the epoch, or elapsed."""
    zone = source.timezone or "UTC"
    time = times.to_utc("time", [zone]).dt.epoch("ms") if "time" in rows.columns else pl.col("elapsed").round(3)
    values = rows.filter(~pl.col(MALFORMED)).with_columns(zone=pl.lit(zone)).select(time).to_series().to_numpy()
    return values[np.isfinite(values)]


def _match_signal(label: str, source: MonitorSource) -> str | None:
    return next(
        (name for name, pattern in source.signals.items() if re.fullmatch(pattern, normalize_name(label))), None
    )


def read_stay_keys(split: FileSplit, source: MonitorSource) -> Iterator[tuple[str | None, str]]:
    """Yield the hospital and stay ids in the columns of a tabular recording."""
    _, columns = _match_columns(split, source)
    ids = {role: columns[role] for role in ("hospital", "stay") if role in columns}
    for rows in read_rows(split, list(ids.values())) if "stay" in ids else ():
        keys = rows.select(**{"hospital": None} | {role: to_text(rows[name]) for role, name in ids.items()})
        yield from keys.drop_nulls("stay").unique().rows()


def _match_columns(split: FileSplit, source: MonitorSource) -> tuple[list[str], dict[str, str]]:
    """Return all normalized column names, and the column of each role or signal."""
    roles = {role: getattr(source, role) for role in ("stay", "hospital", "time", "code", "value", "unit")}
    roles.update([*source.elapsed.items(), *source.signals.items()])
    any_role = re.compile("|".join(f"(?:{pattern})" for pattern in roles.values()))
    names = [normalize_name(name) for name in find_header(split.file, any_role.fullmatch, 2).names]
    columns = {role: name for role, pattern in roles.items() for name in reversed(names) if re.fullmatch(pattern, name)}
    return names, columns


def _read_table_samples(split: FileSplit, source: MonitorSource) -> Iterator[Samples]:
    names, columns = _match_columns(split, source)
    is_long = "code" in columns and "value" in columns
    if not is_long and not columns.keys() & source.signals.keys():
        raise BedwatchError("no column is a known signal")
    time_role = next((role for role in ("time", *source.elapsed) if role in columns), None)
    if time_role is None and (BEATS not in columns or "stay" in columns or split.first_row > 1):
        raise BedwatchError("no column is a known time")

    last_beat_ms = 0.0
    time_column: dict[str, pl.Expr]
    for rows in read_rows(split, list(dict.fromkeys(columns.values()))):
        decimal = get_decimal_mark(rows, source.decimal)
        if is_long:
            channels = _split_channels(rows, columns, source, decimal)
        else:
            channels = [_parse_channel(key, rows[columns[key]], decimal) for key in source.signals if key in columns]
        if time_role == "time":
            parsed = times.parse_times(rows[columns[time_role]], source.date_order, source.numeric_dates)
            time_column = {"time": pl.when(~parsed["date_only"]).then(times.combine_first([parsed]))}
        elif time_role:
            time_column = {"elapsed": pl.lit(to_number(rows[columns[time_role]], decimal)) * _MILLISECONDS[time_role]}
        else:  # intervals alone: each beat follows the one before
            elapsed = last_beat_ms + np.nancumsum(next(item.values for item in channels if item.signal == BEATS))
            time_column, last_beat_ms = {"elapsed": pl.lit(elapsed)}, elapsed[-1] if len(elapsed) else last_beat_ms
        ids = {f"{role}_id": to_text(rows[columns[role]]) for role in ("stay", "hospital") if role in columns}
        yield Samples(
            rows.select("row", MALFORMED, **time_column, **ids), channels, sorted(set(names) - {"", *columns.values()})
        )


def _parse_channel(signal: str, raw_values: pl.Series, decimal: str | None) -> Channel:
    is_present = raw_values.fill_nan(None).is_not_null() if raw_values.dtype.is_float() else raw_values.is_not_null()
    values = raw_values.cast(pl.Float64) if raw_values.dtype.is_numeric() else to_number(raw_values, decimal)
    return Channel(signal, raw_values.name, None, is_present.to_numpy(), values.to_numpy())


def _split_channels(
    rows: pl.DataFrame, columns: dict[str, str], source: MonitorSource, decimal: str | None
) -> list[Channel]:
    column = _parse_channel("", rows[columns["value"]], decimal)
    unit = to_text(rows[columns["unit"]]) if "unit" in columns else pl.lit(None, pl.String)
    labels = rows.select(code=to_text(rows[columns["code"]]).fill_null(""), unit=unit).with_row_index()
    channels = []
    for code, code_unit, indices in labels.group_by("code", "unit").agg("index").iter_rows():
        mask = np.zeros(len(rows), bool)
        mask[indices] = True
        channels.append(Channel(_match_signal(code, source), code, code_unit, mask & column.is_present, column.values))
    return channels


def _read_wfdb_samples(record: str, source: MonitorSource) -> Iterator[Samples]:
    import wfdb  # slow to import, and most archives are not WFDB

    try:
        header = wfdb.read_header(record)
        start = header.base_datetime
        # The sample count is optional. Without it, wfdb reads to the end of the signal file.
        for first in range(0, header.n_frames or 1, BATCH_ROWS):
            stop = min(first + BATCH_ROWS, header.n_frames) if header.n_frames else None
            part = wfdb.read_record(record, layout="uniform", start=first, stop=stop)
            index = np.arange(first, first + len(part.signals.values))
            rows = pl.DataFrame({"row": index + 1, MALFORMED: False, "elapsed": np.round(index * 1000 / header.fs)})
            if start:
                local = pl.lit(start, times.INSTANT) + pl.duration(milliseconds=pl.col("elapsed"), time_unit="ms")
                rows = rows.with_columns(time=pl.struct(utc=pl.lit(None, times.INSTANT), local=local)).drop("elapsed")
            channels = [
                Channel(signal, spec.name, spec.units, ~np.isnan(values), values)
                for spec, values in zip(part.metadata.signals, part.signals.values.T, strict=True)
                if (signal := _match_signal(spec.name, source))
            ]
            if not channels:
                raise BedwatchError("no signal is a known one")
            yield Samples(
                rows, channels, [spec.name for spec in part.metadata.signals if not _match_signal(spec.name, source)]
            )
    except BedwatchError:
        raise
    except Exception:  # wfdb defines no exception class
        raise BedwatchError("the WFDB record is cut short or damaged") from None
