"""No leakage from the future: truncating a stay or changing its outcome changes no earlier score of any model."""

from functools import cache

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from bedwatch.stages import Pipeline
from bedwatch.study.loading import load_study
from bedwatch.study.model_plugins import MODELS
from timelines import SCORE_NAMES
from truncation import CUT, truncate_nicu, truncate_picu, truncate_ward

KEY = ["stay_id", "hours"]


TRUNCATORS = {"picu": truncate_picu, "nicu": truncate_nicu, "ward": truncate_ward}


@pytest.fixture(scope="module")
def scores_until_cut(tmp_path_factory):
    @cache
    def compute_scores(complete, data):
        cut_data, out = tmp_path_factory.mktemp("cut"), tmp_path_factory.mktemp("out")
        stays, hours = TRUNCATORS[complete.study.name](data, cut_data)
        cuts = pl.DataFrame({"stay_id": stays.cast(str), "cut": hours + 1e-9})
        cut = Pipeline(load_study(complete.study.name), out, cut_data, models_from=complete.store.output_directory)
        cut.run()
        assert not (out / "models").exists()
        scores = (
            pl.DataFrame(pipeline.store.read_table("scores")).join(cuts, on="stay_id") for pipeline in (complete, cut)
        )
        return [rows.filter(pl.col("hours") <= CUT).sort(KEY) for rows in scores]

    return compute_scores


# A severity score's risk is a function of its points, which test_severity_scores.py tests on the same truncation.
# test_hypotension.py tests `latest_pressure`.
@pytest.mark.parametrize("name", [name for name in MODELS if name not in (*SCORE_NAMES, "latest_pressure")])
def test_truncating_a_stay_or_changing_its_outcome_changes_no_earlier_score(name, scores_until_cut, request):
    presets = [preset for preset in TRUNCATORS if name in load_study(preset).models]
    assert presets, "every model must be in a simulated cohort's preset"
    for preset in presets:
        score_tables = scores_until_cut(request.getfixturevalue(preset), request.getfixturevalue(f"{preset}_data"))
        complete, cut = (rows.filter(model=name) for rows in score_tables)
        assert len(complete) > 500
        if preset == "picu":  # an open stay has no period after that of its latest data
            assert len(cut) > 0.99 * len(complete)
            # A stay that ends within a period is scored then too, and an open one at its latest data.
            cut = cut.filter(~pl.col("is_provisional"), (pl.col("hours") % 6 == 0) | (CUT - pl.col("hours") > 1e-6))
            complete = complete.join(cut, on=KEY, how="semi", maintain_order="left")
        # The monitor networks compute in single precision.
        assert_frame_equal(cut, complete, rel_tol=1e-5 if preset == "nicu" else 1e-10, abs_tol=0)
