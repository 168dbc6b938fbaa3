"""Times each command, from process start to exit, on a copy of a finished output directory.

python tests/benchmarks/commands.py STUDY OUT [--model NAME]... [--set KEY=VALUE]... [--skip COMMAND]...
                                    [--other-data DIR]

STUDY, `--model` and `--set` are those of the run that wrote OUT, whose extracts must still exist. Commands that take
one model get the first. `monitor` fails without open stays, which `bedwatch simulate --open-stays` adds. `simulate` and
`demo` read no output directory, and `fetch` and `setup` download, so none of them is timed.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.dataset as ds

import bedwatch
from bedwatch.cli.quality import PAST_LIMIT_EXIT_STATUS
from bedwatch.storage.runs import get_last_run


def iter_commands(options, out, scratch):
    """Yield each command's title and arguments. Those that change the tables come last."""
    store, study = bedwatch.TableStore(out), [options.study, *(f"--set={setting}" for setting in options.set)]
    data, model = get_last_run(store, "ingest").study["data"], options.model[0]
    stage_options = [*study, *(f"--model={name}" for name in options.model)]
    yield "--help", ["--help"]
    yield "init", ["init", data]
    yield "check", ["check", *study, "--data", data]

    def iter_store_commands():
        yield "run, to bring the copy up to date", ["run", *stage_options]
        yield "run, with nothing new", ["run", *stage_options]
        score = store.open_dataset("scores").head(1, filter=ds.field("model") == model).to_pylist()[0]
        yield "sql", ["sql", "SELECT model, count(*) FROM period_scores GROUP BY 1"]
        yield "plot", ["plot", score["stay_id"], "--hospital", score["hospital_id"], "--to", scratch / "stay.png"]
        yield "catalogue", ["catalogue", "risk"]
        yield "export-fhir", ["export-fhir", "--model", model, "--to", scratch / "risks.ndjson"]
        yield "benchmark", ["benchmark", *study, "--model", model]
        yield "monitor", ["monitor", *stage_options]
        yield "models list", ["models", "list"]
        yield "models export", ["models", "export", model, "--to", scratch / "exported"]
        yield "census", ["census", "--model", model]
        yield "ingest --afresh", ["ingest", *stage_options, "--afresh"]
        yield "featurize", ["featurize", *stage_options]
        yield "score", ["score", *stage_options]
        yield "evaluate", ["evaluate", *stage_options]
        yield "train", ["train", *study, "--model", model, "--no-promote", "--set=seed=1"]
        if (version := get_last_run(store, "train", model).counts["version"]) != score["model_version"]:
            yield "models compare", ["models", "compare", model, version]
            yield "models promote", ["models", "promote", model, version]
            yield "models rollback", ["models", "rollback", model]
        yield "compact", ["compact"]
        yield "vacuum", ["vacuum"]
        yield "forget", ["forget", "--yes", score["patient_id"], "--hospital", score["hospital_id"]]

    for title, arguments in iter_store_commands():
        yield title, [*arguments, "--out", out]
    if options.other_data:
        source = ["--data", options.other_data, "--models-from", options.out]
        yield "recalibrate, from extracts", ["recalibrate", *stage_options, *source, "--out", scratch / "recalibrated"]


def time_command(arguments):
    """Return the seconds, and the last line of standard error if the command failed."""
    start, command = time.perf_counter(), [Path(sys.executable).with_name("bedwatch"), *arguments]
    result = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False)
    seconds, error = time.perf_counter() - start, result.stderr.strip().rpartition("\n")[2]
    return seconds, "" if result.returncode in (0, PAST_LIMIT_EXIT_STATUS) else f"exit {result.returncode}: {error}"


def main(options):
    options.model = options.model or list(bedwatch.load_study(options.study, options.set).models)
    print("| Command | Seconds | Error |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        # A registered census may lie outside the output directory.
        out = shutil.copytree(options.out, Path(scratch, "out"), ignore=shutil.ignore_patterns(".censuses"))
        for title, arguments in iter_commands(options, out, Path(scratch)):
            if arguments[0] not in options.skip:
                seconds, error = time_command(arguments)
                print(f"| {title} | {seconds:.2f} | {error} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("study")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", action="append", default=[], help="only this model; repeatable")
    parser.add_argument("--set", action="append", default=[], help="a setting of the study; repeatable")
    parser.add_argument("--skip", action="append", default=[], help="a command to leave out; repeatable")
    parser.add_argument("--other-data", help="extracts of other patients, without which `recalibrate` is not timed")
    main(parser.parse_args())
