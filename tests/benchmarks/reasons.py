"""The time that reasons add to scoring. Run: python tests/benchmarks/reasons.py OUT [MODEL ...]

OUT is a finished output directory. Times exclude reading and writing tables, and Numba's compilation.
"""

import sys
import time
from collections import Counter

import pyarrow as pa

import bedwatch
from bedwatch.registry.model_files import load_model
from bedwatch.scoring.rows import Scorer, apply_scorers
from bedwatch.study.settings import Reasons

BATCH_BYTES = 8 << 20


def time_scoring(scorer, features):
    """Return the seconds to score `features`, and the counts of scores, alerts and reasons."""
    size, counts = max(1, len(features) * BATCH_BYTES // features.nbytes), Counter()
    list(apply_scorers([scorer], [features.slice(0, min(size, 200) // 4 + 1)]))
    start = time.perf_counter()
    for table, rows in apply_scorers([scorer], (features.slice(row, size) for row in range(0, len(features), size))):
        counts[table] += len(rows)
        counts["alerts"] += int(rows["alert"].to_numpy().sum()) if table == "scores" else 0
    return time.perf_counter() - start, counts


if __name__ == "__main__":
    store = bedwatch.TableStore(sys.argv[1])
    for name in sys.argv[2:] or sorted(path.name for path in (store.output_directory / "models").iterdir()):
        if not (stored := load_model(store.output_directory, name)).model_class.explains:
            continue
        features = store.read_table(stored.table)
        keys = [key for key in ("hospital_id", "stay_id", "block", "hours") if key in features.column_names]
        features = features.sort_by([(key, "ascending") for key in keys])
        features = features.append_column("in_cohort", pa.repeat(True, len(features)))
        with_seconds, counts = time_scoring(Scorer(stored, reasons=Reasons()), features)
        without_seconds, _ = time_scoring(Scorer(stored), features)
        microseconds = 1e6 * (with_seconds - without_seconds) / max(counts["alerts"], 1)
        print(
            f"{name}: {counts['scores']:,} scores, {counts['alerts']:,} alerts; {without_seconds:.2f} s without "
            f"reasons, {with_seconds:.2f} s with; {microseconds:.0f} µs per alert"
        )
