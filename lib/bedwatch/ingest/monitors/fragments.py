"""Splits a recording's samples into fragments: one signal's valid samples within one block of one stay."""

from collections.abc import Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.errors import BedwatchError
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.file_rows import MALFORMED
from bedwatch.ingest.files import FileSplit
from bedwatch.ingest.monitors.archive import Archive
from bedwatch.ingest.monitors.recordings import Channel, Samples, read_samples
from bedwatch.ingest.stays import AMBIGUOUS, find_stays
from bedwatch.ingest.times import get_source_zone, to_utc, validate_zones
from bedwatch.storage import blocks
from bedwatch.storage.blocks import BEATS, BLOCK_SECONDS, OVERLAP_SECONDS
from bedwatch.study.variables import normalize_unit

FRAGMENTS = pa.schema(
    [
        ("stay", pa.int32()),
        ("block", pa.int32()),
        ("signal", pa.string()),
        ("times", pa.binary()),
        ("values", pa.binary()),
    ]
)
"""`times` are uint16 indices into the block's array of seconds; for beats, uint32 milliseconds."""
_STATUSES = [
    "kept",
    "malformed_row",
    "unknown_stay",
    "stay_id_in_two_hospitals",
    "unreadable_time",
    "before_stay",
    "after_stay",
    "unmapped",
    "unknown_unit",
    "not_a_number",
    "lost_signal",
    "out_of_range",
]
_RETAINED, _BEFORE_MS = _STATUSES.index("kept"), -OVERLAP_SECONDS * 1000


def _classify_rows(default: str, **masks: np.ndarray) -> np.ndarray:
    """Return for each row the first status whose mask is true, or else `default`, as an index into _STATUSES."""
    codes = [np.int8(_STATUSES.index(name)) for name in (*masks, default)]
    return np.select(list(masks.values()), codes[:-1], codes[-1])


class Fragmenter:
    """Reads one file split. Each non-null value counts as a source row."""

    def __init__(self, archive: Archive, split: FileSplit, timing: pl.DataFrame) -> None:
        self.staged = StagedRows()
        self._archive, self._split, self._timing = archive, split, timing
        max_hours = archive.limits.longest_stay_days * 24
        self._length_ms = np.round(timing["length_hours"].fill_null(max_hours).to_numpy() * 3_600_000)
        zone = pl.coalesce(get_source_zone(archive.source, pl.col("hospital_id")), "zone")
        self._zones = timing.with_columns(zone=zone)["zone"]
        self._first_ms: float | None = None

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for samples in read_samples(self._split, self._archive.source):
            if not samples.rows.is_empty():
                unused = pl.Series("detail", samples.unused_names, pl.String).to_frame()
                self.staged.add_rows(
                    "rejects",
                    unused.with_columns(file=0, row=samples.rows["row"][0], rows=0, reason=pl.lit("unmapped")),
                )
                yield from self._build_fragments(samples)

    def _build_fragments(self, samples: Samples) -> Iterator[pa.RecordBatch]:
        rows = samples.rows
        stay = self._match_stays(rows)
        ms = self._compute_offsets(rows, np.maximum(stay, 0), stay >= 0)
        malformed = rows[MALFORMED].to_numpy()
        row_status = _classify_rows(
            "kept",
            malformed_row=malformed,
            unknown_stay=stay < AMBIGUOUS,
            stay_id_in_two_hospitals=stay == AMBIGUOUS,
            unreadable_time=np.isnan(ms),
            before_stay=ms <= _BEFORE_MS,
            after_stay=ms > self._length_ms[np.maximum(stay, 0)],
        )
        self._record_counts(rows, Channel(None, "", None, malformed, ms), row_status)
        channels = [(channel.signal, *self._check_values(rows, channel, row_status)) for channel in samples.channels]

        retained = np.flatnonzero(row_status == _RETAINED)
        # Rounding up keeps a sample from being available early.
        second = np.ceil(np.nan_to_num(ms) / 1000).astype(np.int64)
        key = (stay[retained].astype(np.int64) << 32) + np.maximum(second[retained] - 1, 0) // BLOCK_SECONDS
        order = np.argsort(key, kind="stable")
        retained, key = retained[order], key[order]
        starts = np.flatnonzero(np.diff(key, prepend=-1))
        fragments = []
        for block_key, indices in zip(key[starts].tolist(), np.split(retained, starts[1:]), strict=False):
            stay_index, block = divmod(block_key, 1 << 32)
            end = (block + 1) * BLOCK_SECONDS
            has_next_block = end * 1000 < self._length_ms[stay_index]
            overlap = indices[second[indices] > end - OVERLAP_SECONDS] if has_next_block else indices[:0]
            for target, members in ((block, indices), (block + 1, overlap)):
                origin = target * BLOCK_SECONDS - OVERLAP_SECONDS
                for signal, valid, values in channels:
                    if len(selected := members[valid[members]]):
                        if signal == BEATS:
                            offsets = np.ceil(ms[selected] - origin * 1000).astype(np.uint32)
                        else:
                            offsets = (second[selected] - origin - 1).astype(np.uint16)
                        fragments.append((stay_index, target, signal, offsets, values[selected].astype(np.float32)))
        if fragments:
            *keys, times, amounts = zip(*fragments, strict=True)
            yield pa.record_batch([*keys, blocks.pack_arrays(times), blocks.pack_arrays(amounts)], schema=FRAGMENTS)

    def _match_stays(self, rows: pl.DataFrame) -> np.ndarray:
        """Return each row's index in the stay timing table, or a value below AMBIGUOUS if no stay matches."""
        path_ids = dict(zip(("hospital_id", "stay_id"), self._archive.parse_ids(self._split.file), strict=True))
        if "stay_id" in rows.columns and self._archive.source.own_stays and rows["stay_id"].n_unique() > 1:
            raise BedwatchError("it holds several stays, which needs a table of stays in place of own_stays")
        id_columns = [] if self._archive.source.own_stays else [name for name in path_ids if name in rows.columns]
        ids = (rows if id_columns else rows.head(1)).with_columns(
            pl.lit(value, pl.String).alias(name) for name, value in path_ids.items() if name not in id_columns
        )
        indices = find_stays(ids.select(*path_ids), self._timing)["stay"].fill_null(AMBIGUOUS - 1).to_numpy()
        return np.broadcast_to(indices, len(rows))

    def _compute_offsets(self, rows: pl.DataFrame, stay: np.ndarray, is_matched: np.ndarray) -> np.ndarray:
        """Return each row's milliseconds since its stay's start, or NaN if it has no time."""
        source, start_ms = self._archive.source, self._timing["start"].to_numpy()
        if "elapsed" in rows.columns:
            return rows["elapsed"].to_numpy().round(3) - (start_ms[stay] if source.whole_stays else 0)
        stay_indices = np.flatnonzero(np.bincount(stay))
        zones = self._zones.gather(stay_indices).unique().to_list()
        if zones != ["UTC"]:
            rows = rows.with_columns(zone=pl.lit(zones[0]) if len(zones) == 1 else self._zones.gather(stay))
            validate_zones(rows.filter(is_matched), ["time"])
        instants = rows.select(to_utc("time", zones).dt.epoch("ms").cast(pl.Float64))["time"]
        if source.whole_stays or not source.own_stays or start_ms[stay_indices].any():
            return instants.to_numpy() - start_ms[stay]
        if self._first_ms is None:
            self._first_ms = instants.drop_nulls().first()  # type: ignore[assignment]
        return instants.to_numpy() - (self._first_ms or 0)

    def _check_values(
        self, rows: pl.DataFrame, channel: Channel, statuses: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask of the valid samples of `channel`, and its values in the variable's unit."""
        values = channel.values
        if channel.signal is None:
            status = np.full(len(rows), _STATUSES.index("unmapped"), np.int8)
        else:
            variable = self._archive.variables[channel.signal]
            unit = channel.unit or self._archive.source.units.get(channel.signal) or variable.unit  # type: ignore[call-overload]
            factor, offset = variable.get_conversions().get(normalize_unit(unit), (np.nan, np.nan))
            values = values if (factor, offset) == (1, 0) else values * factor + offset
            status = statuses.copy()
            is_in_range = (values >= variable.range[0]) & (values <= variable.range[1])
            invalid = np.flatnonzero(channel.is_present & (status == _RETAINED) & ~is_in_range)
            raw_values = channel.values[invalid]
            status[invalid] = _classify_rows(
                "out_of_range",
                unknown_unit=np.full(len(raw_values), np.isnan(factor)),
                not_a_number=np.isnan(raw_values),
                lost_signal=raw_values == 0,  # monitors write zero when a probe is off
            )
        self._record_counts(rows, channel, status)
        return channel.is_present & (status == _RETAINED), values

    def _record_counts(self, rows: pl.DataFrame, channel: Channel, status: np.ndarray) -> None:
        counts = np.bincount(status[channel.is_present], minlength=1)
        row_counts = [(name, count) for name, count in (("read", counts.sum()), ("kept", counts[_RETAINED])) if count]
        frame = pl.DataFrame(row_counts, ["fate", "rows"], orient="row")
        self.staged.add_rows("tallies", frame.with_columns(file=0, variable=pl.lit(channel.signal)))
        for code in np.flatnonzero(counts[1:]) + 1:
            first = int(np.argmax(channel.is_present & (status == code)))
            detail = {
                "unmapped": channel.label,
                "unknown_unit": channel.unit,
                "out_of_range": f"{channel.values[first]:g}",
            }
            reject = {"file": 0, "row": rows["row"][first], "rows": counts[code], "reason": _STATUSES[code]}
            self.staged.add_rows(
                "rejects", pl.DataFrame([reject | {"variable": channel.signal, "detail": detail.get(_STATUSES[code])}])
            )
