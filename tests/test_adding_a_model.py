"""The manual's example, as it stands on the page."""

import re
import tomllib

import polars as pl

from bedwatch.storage.tables import TableStore
from shell import ROOT, run_subprocess


def test_the_example_is_fitted_and_scored(tmp_path):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/adding-a-model.md").read_text(), re.DOTALL))
    # What installing the package would leave, without touching this environment.
    project, installed = tomllib.loads(blocks["toml"])["project"], tmp_path / "site" / "shock_index-1.dist-info"
    installed.mkdir(parents=True)
    (installed.parent / "shock_index.py").write_text(blocks["python"])
    (installed / "METADATA").write_text(f"Name: {project['name']}\n")
    [(group, points)] = project["entry-points"].items()
    (installed / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, points.items())]))

    result = run_subprocess("sh", "-ec", f'cd "$0"\n{blocks["sh"]}', tmp_path, PYTHONPATH=str(installed.parent))
    assert result.returncode == 0, result.stderr
    assert "or death within 12 hours" in result.stdout
    store = TableStore(tmp_path / "out")
    assert store.count_rows("scores") == store.count_rows("vital_sets")
    metrics = pl.DataFrame(store.read_table("metrics")).filter(
        pl.col("stratum").is_null(), model="shock_index", metric="auroc"
    )
    assert metrics["value"].item() > 0.65
