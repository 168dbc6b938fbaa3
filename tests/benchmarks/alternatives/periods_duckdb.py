"""Period statistics in DuckDB: one file per thread, one aggregation, and a join per variable instead of a pivot."""

import os
from concurrent.futures import ThreadPoolExecutor

import duckdb

PERIOD = 6 * 3600


def run(source, target):
    variables = (source / "variables.txt").read_text().split()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        files = sorted((source / "results").iterdir())
        list(pool.map(lambda file: convert_file(file, source / "stays.parquet", variables, target / file.name), files))


def convert_file(file, stays, variables, target):
    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as db:
        db.execute(f"CREATE TYPE name AS ENUM ({', '.join(map(repr, variables))})")
        db.execute(
            f"""CREATE TABLE cells AS
                SELECT variable::name AS variable, stay, greatest(available - 1, 0) // {PERIOD} + 1 AS period,
                       count(*)::FLOAT AS n, avg(value)::FLOAT AS mean, stddev_samp(value)::FLOAT AS sd,
                       min(value)::FLOAT AS low, max(value)::FLOAT AS high,
                       max(r.file_row_number) AS place, arg_max(value, r.file_row_number)::FLOAT AS newest
                FROM read_parquet('{file}', file_row_number = true) r JOIN '{stays}' USING (stay)
                WHERE available <= seconds GROUP BY ALL;
                -- A late result of an earlier draw does not replace a newer one.
                CREATE TABLE current AS
                SELECT *, CASE WHEN place = max(place) OVER so_far THEN newest END AS latest FROM cells
                WINDOW so_far AS (PARTITION BY variable, stay ORDER BY period ROWS UNBOUNDED PRECEDING);
                CREATE TABLE grid AS
                SELECT stay, unnest(generate_series(1, greatest(ceil(seconds / {PERIOD})::INT, 1)))::INT AS period
                FROM '{stays}' WHERE stay BETWEEN (SELECT min(stay) FROM cells) AND (SELECT max(stay) FROM cells)"""
        )
        joins = " ".join(f"LEFT JOIN (FROM current WHERE variable = '{v}') {v} USING (stay, period)" for v in variables)
        columns = ", ".join(
            f"""coalesce({v}.n, 0) AS {v}_count, coalesce({v}.sd, 0) AS {v}_sd,
                last_value({v}.latest IGNORE NULLS) OVER so_far AS {v}_last, coalesce({v}.mean, {v}_last) AS {v}_mean,
                coalesce({v}.low, {v}_last) AS {v}_min, coalesce({v}.high, {v}_last) AS {v}_max"""
            for v in variables
        )
        db.execute(
            f"""SET disabled_optimizers = 'join_order';
                COPY (SELECT stay, period, {columns} FROM grid {joins}
                      WINDOW so_far AS (PARTITION BY stay ORDER BY period ROWS UNBOUNDED PRECEDING))
                TO '{target}' (COMPRESSION snappy)"""
        )
