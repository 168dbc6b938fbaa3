"""What the statics and age alone achieve on a run's test steps. Run: python tests/benchmarks/statics_and_age.py OUT

On a cohort from `simulate nicu --no-informative`, no model should do better.
"""

import sys
from pathlib import Path

from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from bedwatch.notebook.query import run_query
from bedwatch.storage.tables import TableStore

QUERY = """
    SELECT split, died AND length_hours - hours <= 6 AS label, gestation_weeks - 27 AS weeks,
           birth_weight_g / 300 - 3 AS weight, ln(1 + hours) - 3 AS age, age * age AS age_squared
    FROM scores JOIN stays USING (hospital_id, stay_id)
    WHERE model = 'clock' AND hours < length_hours AND NOT (transferred AND length_hours - hours < 6)"""

if __name__ == "__main__":
    with run_query(TableStore(Path(sys.argv[1])), QUERY) as rows:
        steps = rows.read_pandas()
    train, test = (steps[steps["split"] == split] for split in ("train", "test"))
    model = LogisticRegression().fit(train.iloc[:, 2:], train["label"])
    print(f"AUROC {roc_auc_score(test['label'], model.decision_function(test.iloc[:, 2:])):.3f}")
