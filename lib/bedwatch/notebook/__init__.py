"""Queries, views and plots of an output directory."""

from bedwatch.notebook.output import Output

__all__ = ["Output"]
