"""The version, and the location of the package and of its presets and defaults."""

import shutil
from pathlib import Path

__version__ = "0.5.0"

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries conf/ inside the package; a checkout keeps it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def copy_package(directory: Path) -> Path:
    """Copy the package into `directory`, with CONF inside it as in a wheel, and return the copy's path."""
    package = shutil.copytree(_PACKAGE, directory / _PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(CONF, package / "conf", dirs_exist_ok=True)
    return package
