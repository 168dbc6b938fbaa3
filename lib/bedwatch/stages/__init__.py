"""A function for each stage, and `Pipeline`, which calls them in order."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bedwatch.stages.pipeline import Pipeline

__all__ = ["Pipeline"]


def __getattr__(name: str) -> Any:
    """Import `Pipeline` on first use, so that a command which runs no stage does not load them all."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from bedwatch.stages.pipeline import Pipeline

    return Pipeline
