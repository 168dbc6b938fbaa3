"""Dynamic clinical risk scores from EHR extracts, on Spark, Delta and Ray.

These names are the public API. Each is imported on first use, so that `bedwatch --help` loads no library.
"""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bedwatch.api.census import CensusResult as CensusResult, write_census as write_census
    from bedwatch.api.export import export_model as export_model
    from bedwatch.api.fhir import export_risk_assessments as export_risk_assessments
    from bedwatch.api.frames import (
        RiskModel as RiskModel,
        compute_period_features as compute_period_features,
        load_model as load_model,
    )
    from bedwatch.api.quality import (
        BenchmarkResult as BenchmarkResult,
        MonitoringResult as MonitoringResult,
        benchmark_mortality as benchmark_mortality,
        monitor_models as monitor_models,
    )
    from bedwatch.api.results import (
        EvaluationResult as EvaluationResult,
        FeatureResult as FeatureResult,
        IngestResult as IngestResult,
        PipelineResult as PipelineResult,
        ScoringResult as ScoringResult,
        TrainingResult as TrainingResult,
    )
    from bedwatch.api.service import (
        CompactionResult as CompactionResult,
        ErasureResult as ErasureResult,
        compact_tables as compact_tables,
        compare_model_versions as compare_model_versions,
        forget_patient as forget_patient,
        list_model_versions as list_model_versions,
        promote_model as promote_model,
        rollback_model as rollback_model,
        vacuum_tables as vacuum_tables,
    )
    from bedwatch.api.stages import (
        StageOptions as StageOptions,
        build_features as build_features,
        evaluate_models as evaluate_models,
        follow_pipeline as follow_pipeline,
        ingest_sources as ingest_sources,
        recalibrate_models as recalibrate_models,
        run_pipeline as run_pipeline,
        score_patients as score_patients,
        train_models as train_models,
    )
    from bedwatch.errors import BedwatchError as BedwatchError
    from bedwatch.notebook import Output as Output
    from bedwatch.onboarding.check import CheckResult as CheckResult, check_study as check_study
    from bedwatch.onboarding.draft import draft_study as draft_study
    from bedwatch.onboarding.fetch import fetch_data_set as fetch_data_set
    from bedwatch.package import __version__ as __version__
    from bedwatch.progress import Progress as Progress
    from bedwatch.simulation.nicu import simulate_nicu as simulate_nicu
    from bedwatch.simulation.picu import simulate_picu as simulate_picu
    from bedwatch.simulation.ward import simulate_ward as simulate_ward
    from bedwatch.stages.monitor import ModelStatus as ModelStatus
    from bedwatch.storage.tables import TableStore as TableStore
    from bedwatch.study.loading import load_study as load_study
    from bedwatch.study.settings import Study as Study

_EXPORTS = {
    "api.stages": "StageOptions build_features evaluate_models follow_pipeline ingest_sources "
    "recalibrate_models run_pipeline score_patients train_models",
    "api.results": "EvaluationResult FeatureResult IngestResult PipelineResult ScoringResult TrainingResult",
    "api.census": "CensusResult write_census",
    "api.quality": "BenchmarkResult MonitoringResult benchmark_mortality monitor_models",
    "api.export": "export_model",
    "api.frames": "RiskModel compute_period_features load_model",
    "api.service": "CompactionResult ErasureResult compact_tables compare_model_versions "
    "forget_patient list_model_versions promote_model rollback_model vacuum_tables",
    "api.fhir": "export_risk_assessments",
    "errors": "BedwatchError",
    "notebook": "Output",
    "onboarding.check": "CheckResult check_study",
    "onboarding.draft": "draft_study",
    "onboarding.fetch": "fetch_data_set",
    "simulation.nicu": "simulate_nicu",
    "simulation.picu": "simulate_picu",
    "simulation.ward": "simulate_ward",
    "progress": "Progress",
    "package": "__version__",
    "stages.monitor": "ModelStatus",
    "storage.tables": "TableStore",
    "study.loading": "load_study",
    "study.settings": "Study",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULES)

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'bedwatch' has no attribute {name!r}")
    return getattr(import_module(f"bedwatch.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
