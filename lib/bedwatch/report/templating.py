"""The Jinja environment of every HTML page."""

import jinja2

from bedwatch.package import __version__
from bedwatch.report.formatting import format_significant


def create_environment() -> jinja2.Environment:
    """Return an environment over `report/templates` that escapes every value."""
    loader = jinja2.PackageLoader("bedwatch.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, extensions=["jinja2.ext.do"])
    environment.filters["format_significant"] = format_significant
    environment.globals["version"] = __version__
    return environment
