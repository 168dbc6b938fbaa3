"""A writer of small NICU extracts, and in-memory monitor ingest and featurization."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.ingest import account
from bedwatch.ingest.extracts import Extracts
from bedwatch.ingest.monitors.assembly import assemble_blocks, index_stays, read_fragments
from bedwatch.ingest.monitors.fragments import FRAGMENTS
from bedwatch.storage.blocks import BLOCK_SECONDS, OVERLAP_SECONDS, SIGNAL_BLOCKS, unpack_array
from extracts import Ingested

ADMITTED = datetime(2015, 3, 20, 8)


def write_infants(directory, hours=(24,)):
    """Write stays 1, 2, ... with the lengths in `hours` (None: an open stay). Return the monitor directory."""
    (directory / "monitors").mkdir(parents=True, exist_ok=True)
    lines = ["hospital_id,stay_id,patient_id,admitted_at,discharged_at,sex,gestation_weeks,birth_weight_g,disposition"]
    for stay, length in enumerate(hours, 1):
        end = "" if length is None else ADMITTED + timedelta(hours=length)
        lines.append(f"1,{stay},{stay},{ADMITTED},{end},F,26+3,800,Discharged")
    (directory / "infants.csv").write_text("\n".join(lines))
    (directory / "observations.csv").write_text("hospital_id,stay_id,observed_at,reported_at,name,value,unit\n")
    (directory / "medications.csv").write_text("hospital_id,stay_id,drug,started_at,stopped_at\n")
    return directory / "monitors"


class Streams(Ingested):
    def __init__(self, data, preset="nicu", *overrides):
        super().__init__(data, preset, *overrides)
        stay_timing = index_stays(self.tables["clocks"])
        fragments, split_outputs = [], []
        for archive in Extracts(self.study, data).archives:
            for split in (split for file in archive.recordings for split in archive.list_sample_splits(file)):
                split_outputs.append({})
                fragments += read_fragments(archive, split, stay_timing, split_outputs[-1])
        sorted_rows = pa.Table.from_batches(fragments, FRAGMENTS).sort_by(
            [("stay", "ascending"), ("block", "ascending")]
        )
        self.signals = pa.Table.from_batches(assemble_blocks(sorted_rows.to_batches(), stay_timing), SIGNAL_BLOCKS)
        self.tables["signals"] = self.signals
        self.rejects, row_counts = (
            pl.DataFrame(pa.concat_tables(outputs[name] for outputs in split_outputs))
            for name in ("rejects", "tallies")
        )
        row_counts = account.sum_row_counts(ds.dataset(row_counts.to_arrow()), {})
        account.raise_first_error(account.find_row_errors(row_counts, self.study.limits))
        self.counts = account.summarize_row_counts(row_counts)
        assert self.counts["read"] == self.counts["kept"] + self.counts["rejected"] + self.counts["unmapped"]

    def get_samples(self, signal, stay="1"):
        """Return the samples of `signal`, keyed by seconds since the start of `stay`."""
        samples = {}
        for row, (stay_id, block) in enumerate(
            zip(*(self.signals[name].to_pylist() for name in ("stay_id", "block")), strict=True)
        ):
            if stay_id == stay and (values := unpack_array(self.signals[signal][row])) is not None:
                for index in np.flatnonzero(~np.isnan(values)).tolist():
                    samples[block * BLOCK_SECONDS - OVERLAP_SECONDS + index + 1] = float(values[index])
        return samples
