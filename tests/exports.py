"""Writers of hospital-specific CSV exports and of a study file that maps them."""

import textwrap

import yaml

from extracts import Ingested

STAYS = """\
site,visit,mrn,came,left,born,sex,how
a,1,p1,2021-03-20 08:00,2021-03-22 08:00,2016-03-20,F,home
"""
VISITS = {
    "holds": "stays",
    "hospital": "site",
    "stay": "visit",
    "patient": "mrn",
    "start": "came",
    "end": "left",
    "birth": "born",
    "sex": "sex",
    "disposition": "how",
    "died": {"how": "^died"},
}


LABS = {
    "holds": "measurements",
    "stay": "visit",
    "observed": "drawn",
    "available": "reported",
    "code": "test",
    "value": "result",
    "unit": "unit",
    "standard_codes": True,
}
LAB_HEADER = "visit,drawn,reported,test,result,unit"


def format_labs(*results, header=LAB_HEADER):
    """Return a file of labs for STAYS, from rows of `test,result,unit`, drawn at hour 1 and reported at hour 2."""
    return "".join([f"{header}\n", *(f"1,2021-03-20 09:00,2021-03-20 10:00,{result}\n" for result in results)])


def write_files(directory, **files):
    for name, text in files.items():
        path = directory / f"{name.replace('__', '/')}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
    return directory


def write_study(directory, tables=None, source=None, **settings):
    source_settings = {"format": "tables", "tables": {"visits": VISITS} | (tables or {})} | (source or {})
    (path := directory / "study.yaml").write_text(
        yaml.safe_dump({"extends": "hospital", "sources": {"own": source_settings}} | settings, sort_keys=False)
    )
    return str(path)


def ingest_exports(directory, tables=None, source=None, settings=None, **files):
    return Ingested(
        write_files(directory, **{"visits": STAYS} | files), write_study(directory, tables, source, **settings or {})
    )
