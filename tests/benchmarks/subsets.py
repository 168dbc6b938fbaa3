"""Fits and evaluates models on subsets of a featurized study's patients."""

from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from sklearn.metrics import average_precision_score, roc_auc_score

from bedwatch.features.cohort import is_evaluated
from bedwatch.models.interface import WorkerGroup, get_model_class
from bedwatch.models.logistic import fitted_line, to_log_odds
from bedwatch.schemas import STAY_KEY
from bedwatch.statistics.alarms import compute_alert_gains
from bedwatch.training.rows import TableRows


@dataclass
class Subset:
    rows: TableRows
    directory: TemporaryDirectory

    @classmethod
    def create(cls, all_rows, patient_ids):
        """Copy the rows of `patient_ids`, so that a fit cannot read any others."""
        directory, is_selected = TemporaryDirectory(), ds.field("patient_id").isin(pa.array(patient_ids, pa.string()))
        pq.write_table(all_rows.features.to_table(filter=is_selected), f"{directory.name}/rows", use_dictionary=False)
        stays, *others = all_rows.label_tables
        tables = stays.filter(is_selected), *others
        return cls(replace(all_rows, features=ds.dataset(directory.name), label_tables=tables), directory)

    def fit_model(self, name):
        study = self.rows.study
        return get_model_class(name).fit(study.models[name], study, replace(self.rows, model=name), WorkerGroup())

    def read_features(self):
        features = self.rows.features.to_table(filter=self.rows.is_in_cohort(self.rows.features.schema.names))
        return features.sort_by([(key, "ascending") for key in (*STAY_KEY, "hours")])

    def label_scores(self, features, risk):
        """Return the evaluated rows of `features`, with their `risk` and `label`."""
        labels, scores = self.rows.labels, pl.DataFrame(features.select([*STAY_KEY, "hours", "complete", "had_icu"]))
        scores = scores.with_columns(risk=risk).filter(is_evaluated(self.rows.study.cohort, pl.col, scores.columns))
        return labels.add_labels(labels.join_stays(scores)).drop_nulls("label")


def compute_metrics(scores, alerts, threshold=None):
    """Return the discrimination of `scores` and, if they are calibrated and have a `threshold`, their other metrics."""
    label, risk = scores["label"].to_numpy(), scores["risk"].to_numpy()
    metrics = {"AUROC": roc_auc_score(label, risk), "AUPRC": average_precision_score(label, risk)}
    if threshold is not None:
        metrics["slope"] = fitted_line(to_log_odds(risk), label)[1]
        metrics["O/E"] = label.sum() / risk.sum()
        if alerts.utility:
            gains = compute_alert_gains(alerts.utility, label, scores["lead_hours"].to_numpy())
            metrics["utility"] = gains[risk >= threshold].sum() / gains[gains > 0].sum()
    return metrics


def print_means(results, *keys):
    """Print the mean over the draws of each metric in `results`, for each value of `keys`."""
    means = pl.DataFrame(results).group_by(keys, maintain_order=True).agg(pl.all().mean().round(3), draws=pl.len())
    print(means.write_csv(separator="\t"), flush=True)
