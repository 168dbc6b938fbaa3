"""report.html: a self-contained file with no scripts or external resources."""

import polars as pl
from markupsafe import Markup

from bedwatch.evaluation import description, provisional
from bedwatch.evaluation.decisions import IN_USE
from bedwatch.evaluation.stays import GROUPS
from bedwatch.features.cohort import list_stay_rules
from bedwatch.models.common.published import CONFUSION
from bedwatch.models.interface import get_model_class
from bedwatch.report.comparison import draw_comparison_charts
from bedwatch.report.drawing import apply_style, to_svg
from bedwatch.report.papers import draw_drift_charts, draw_paper_charts
from bedwatch.report.privacy import CountFormatter
from bedwatch.report.ranking import rank_comparisons
from bedwatch.report.results import Results, suppress_small_samples
from bedwatch.report.stay import StayChart
from bedwatch.report.templating import create_environment
from bedwatch.report.verdict import LARGE_DRIFT, compute_verdict
from bedwatch.schemas import STAY_KEY
from bedwatch.statistics.discrimination import SENSITIVITIES
from bedwatch.storage.runs import get_last_run
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Cohort, Study
from bedwatch.threads import map_in_threads


def render_report(store: TableStore, study: Study) -> str:
    metrics = suppress_small_samples(pl.DataFrame(store.read_table("metrics")), study.report.smallest_count)
    outcomes: dict[str, list[Results]] = {}
    ordered_names = sorted(
        study.models, key=lambda name: (study.is_comparator(name), not get_model_class(name).explains)
    )
    for name in dict.fromkeys([*ordered_names, *study.external_scores, *sorted(set(metrics["model"]))]):
        # A model evaluated by an earlier release lacks most metrics until it is evaluated again.
        if (evaluation := get_last_run(store, "evaluate", name)) and "card" in evaluation.counts:
            results = Results(metrics.filter(model=name), evaluation)
            outcomes.setdefault(results.outcome, []).append(results)

    environment = create_environment()
    environment.globals |= {
        "study": study,
        "formatter": CountFormatter(study.report.smallest_count),
        "description": description,
        "provisional": provisional,
        "compute_verdict": lambda results: compute_verdict(results, study.report),
        "list_stay_rules": lambda cohort: list_stay_rules(Cohort.model_validate(cohort or {})),
        "rank_comparisons": rank_comparisons,
        "draw_comparison_charts": draw_comparison_charts,
        "draw_drift_charts": draw_drift_charts,
        "draw_paper_charts": draw_paper_charts,
        "draw_example_stays": lambda results: _draw_example_stays(store, results, study.report.identify),
        "CONFUSION": CONFUSION,
        "GROUPS": GROUPS,
        "IN_USE": IN_USE,
        "LARGE_DRIFT": LARGE_DRIFT,
        "SENSITIVITIES": SENSITIVITIES,
    }
    return environment.get_template("page.html.jinja").render(outcomes=outcomes, ingest=get_last_run(store, "ingest"))


def _draw_example_stays(store: TableStore, results: Results, identify: bool) -> dict[str, Markup]:
    evaluation, score_run = results.evaluation, get_last_run(store, "score", results.name)
    is_current = score_run and score_run.signature == evaluation.signature
    if not is_current or evaluation.counts.get("examples_from") != [
        store.get_data_version("stays"),
        store.count_rows("stays"),
    ]:
        return {}  # the stored row indices of the examples are stale
    keys, examples = pl.DataFrame(store.read_table("stays", STAY_KEY)).sort(STAY_KEY), evaluation.counts["examples"]
    example_keys, charts = [keys.row(index) for index in examples.values()], {}
    stays = map_in_threads(lambda key: StayChart.read(store, key[1], key[0], results.name), example_keys)
    with apply_style():
        for title, (hospital, stay_id), stay in zip(examples, example_keys, stays, strict=True):
            caption = f"{title}: stay {stay_id} at hospital {hospital}" if identify else title
            charts[caption] = to_svg(stay.draw_figure())
    return charts
