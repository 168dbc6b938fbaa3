"""The demo's index page, which links its reports and censuses."""

from pathlib import Path

from bedwatch.report.templating import create_environment
from bedwatch.storage.paths import write_atomically


def write_index(output_directory: Path, cohort_directories: dict[str, Path]) -> Path:
    """Write `index.html`, and return it. `cohort_directories` has the directory under `output_directory` by title."""
    links = {title: path.relative_to(output_directory).as_posix() for title, path in cohort_directories.items()}
    page = create_environment().get_template("index.html.jinja").render(links=links)
    write_atomically(file := output_directory / "index.html", page.encode())
    return file
