"""DeepPBSMonitor's turning points: the rule, causality, the table and the charts."""

import shutil

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import bedwatch
from bedwatch.evaluation.turning_points import WITHOUT_OUTCOME, measure_turning_points
from bedwatch.models.deeppbs.turning_points import combine_turning_points, locate_turning_points
from bedwatch.report.drawing import apply_style
from bedwatch.report.stay import StayChart
from bedwatch.scoring.rows import Scorer
from bedwatch.statistics.partitions import SinglePartition
from extracts import score_in_batches
from random_monitor import make_segments, make_stored_monitor

KEY = ["stay_id", "hours"]


def test_the_turning_point_is_the_most_probable_step_so_far():
    outputs = locate_turning_points(torch.tensor([[2.0, 1, 5, 1, 7]]).log(), torch.tensor(4.0).log())
    steps_since, probability, is_detected = (tensor[0].tolist() for tensor in outputs)
    assert (steps_since, is_detected) == ([0, 1, 0, 1, 0], [0, 0, 1, 1, 1])
    assert probability == pytest.approx([2 / 6, 3 / 7, 8 / 12, 9 / 13, 16 / 20])


def test_the_turning_point_is_the_median_of_the_networks_and_half_of_them_detect_it():
    steps_since = np.array([[0.0, 0, 0, 0], [1, 0, 1, 0], [2, 1, 2, 0], [3, 3, 2, 3]])
    is_detected = np.tri(4, k=-1)
    columns = combine_turning_points(np.array([1, 2, 3, 10]) * 3600, steps_since, is_detected / 2, is_detected)
    assert {name: values.tolist() for name, values in columns.items()} == {
        "turning_point_hours": [1, 2, 2, 1],
        "probability": [0, 0.125, 0.25, 0.375],
        "is_detected": [False, False, True, True],
    }


def test_a_stored_turning_point_depends_on_no_later_step_and_not_on_the_batch():
    stored, features = make_stored_monitor(folds=2), make_segments()

    def list_turning_points(rows, batch_size=100):
        return score_in_batches(Scorer(stored, turning_points=True), rows, batch_size)["turning_points"]

    expected = list_turning_points(features)
    assert 4 < expected["turning_point_hours"].n_unique() < len(expected) == 60
    assert expected.select(pl.col("hours") - pl.col("turning_point_hours")).to_series().is_between(0, 18).all()
    assert_frame_equal(list_turning_points(features, 1), expected, rel_tol=1e-4)
    for step_count in (1, 4):  # the stay's record ends within its fifth block
        is_last = pl.col("block") == 4
        truncated = pl.DataFrame(features.slice(0, 5)).with_columns(
            pl.when(is_last).then(pl.col("steps").list.head(step_count)).otherwise("steps"),
            pl.when(is_last)
            .then(pl.lit(features["segments"][4].as_py()[: 3000 * step_count]))
            .otherwise("segments")
            .alias("segments"),
        )
        actual = list_turning_points(truncated.to_arrow().cast(features.schema))
        assert_frame_equal(actual, expected.head(24 + step_count), rel_tol=1e-4)


def test_the_summary_matches_manual_calculation():
    rows = pl.DataFrame(
        [
            (0, 9.5, 0.5, "death", 3.0, 0.75, True),
            (0, 9.0, 1.0, "death", 6.0, 0.25, False),
            (1, 40.0, 1.5, "death", 39.0, 1.0, True),
            (1, 11.5, 30.0, "death", 2.0, 1.0, True),
            (2, 5.0, None, "death", 2.0, 1.0, True),
            (3, 5.0, None, None, 1.0, 0.125, False),
        ],
        ["patient", "hours", "lead_hours", "outcome", "turning_point_hours", "probability", "is_detected"],
        orient="row",
    )
    assert [(row.stratum, row.point, row.value) for row in measure_turning_points(SinglePartition(rows))] == [
        *((WITHOUT_OUTCOME, None, value) for value in (0, 0.125)),
        *((None, 1, value) for value in (0.5, 0.5, (7 + 4) / 2)),
        *((None, 2, value) for value in (1, 1, 2.5)),
    ]


def test_every_score_of_deeppbs_has_a_row_that_is_plotted_and_that_forget_erases(nicu, tmp_path):
    scores, rows = (pl.DataFrame(nicu.store.read_table(name)).sort(KEY) for name in ("scores", "turning_points"))
    assert_frame_equal(rows.select("model", *KEY), scores.filter(model="deeppbs").select("model", *KEY))
    assert rows["probability"].is_between(0, 1).all()
    assert "deeppbs" in pl.DataFrame(nicu.store.read_table("metrics")).filter(metric="turning_point_fraction")["model"]

    chart = StayChart.read(nicu.store, "1", model="deeppbs")
    chart.turning_points[-1, "turning_point_hours"], chart.turning_points[-1, "is_detected"] = 2.0, True
    with apply_style():
        risk_axes, detector_axes, *_ = chart.draw_figure().axes
    assert 2 in next(line for line in risk_axes.lines if line.get_label() == "turning point").get_xdata()
    assert detector_axes.lines[0].get_ydata().tolist() == rows.filter(stay_id="1")["probability"].to_list()

    store = bedwatch.TableStore(shutil.copytree(nicu.store.output_directory, tmp_path / "out"))
    bedwatch.forget_patient(store, "1", drop_history=True)
    assert store.count_rows("turning_points") == len(rows.filter(pl.col("patient_id") != "1")) < len(rows)
