"""Repeats a command as files arrive, models are promoted and open stays reach their next period."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from bedwatch.errors import BedwatchError, ConcurrentRunError
from bedwatch.ingest.external_scores import find_score_files
from bedwatch.ingest.files import list_files
from bedwatch.interrupts import is_interrupt
from bedwatch.registry.model_files import get_promoted_version
from bedwatch.stages.census_files import has_censuses
from bedwatch.stages.context import StageContext
from bedwatch.stages.pipeline import Pipeline
from bedwatch.storage.locks import acquire_write_lock

_MAX_POLLS, _RETRY_SECONDS, _CENSUS_SECONDS = 6, 300, 300


def watch_inputs(
    create_pipeline: Callable[[], Pipeline],
    command: Callable[[Pipeline], None],
    on_error: Callable[[Exception], None],
    poll_seconds: float,
) -> NoReturn:
    """Run `command` on a new pipeline whenever its inputs change, polling every `poll_seconds`.

    An error in the first run is raised. A later one goes to `on_error`, and leaves the tables unchanged. Census files
    are also rewritten every `_CENSUS_SECONDS`, so that their patients become stale when deliveries stop or fail.
    """
    files, _ = _read_state(pipeline := create_pipeline())
    command(pipeline)
    processed_state, unstable_polls, failed_at = (files, _read_state(pipeline)[1]), 0, None
    census_written_at = time.monotonic()
    while True:
        time.sleep(poll_seconds)
        try:
            if time.monotonic() >= census_written_at + _CENSUS_SECONDS:
                census_written_at = time.monotonic()
                for message in _refresh_censuses(pipeline.context):
                    on_error(BedwatchError(message))
            previous_files, (files, versions) = files, _read_state(pipeline := create_pipeline())
            # Wait for the files to stop changing, to avoid a partial read, but for at most `_MAX_POLLS` polls.
            if unstable_polls := (unstable_polls + 1) % _MAX_POLLS * (files != previous_files):
                continue
            if failed_at:
                should_run = time.monotonic() > failed_at + _RETRY_SECONDS
            else:
                should_run = bool(pipeline.study.database_sources) or _has_stale_features(pipeline.context)
            if should_run or (files, versions) != processed_state:
                processed_state, failed_at = (files, versions), None
                command(pipeline)
        except ConcurrentRunError:
            processed_state = [], []
        except Exception as error:
            if is_interrupt(error):
                raise
            on_error(error)
            failed_at = time.monotonic()


def _refresh_censuses(context: StageContext) -> list[str]:
    """Return a message for each file that failed. Nothing is rewritten while another command holds the lock."""
    if not has_censuses(context.store):
        return []
    with suppress(ConcurrentRunError), acquire_write_lock(context.store) as store:
        return replace(context, store=store).refresh_censuses()
    return []


def _read_state(pipeline: Pipeline) -> tuple[list[str], list[str | None]]:
    """Return the states of the extract files, and the promoted version of each model."""
    context = pipeline.context
    files = list_files(data) if (data := context.find_data_directory()) else []
    scores = context.study.external_scores.values()
    files += [file for score in scores for file in find_score_files(score, data, files)]  # some lie elsewhere
    versions = [get_promoted_version(context.model_store.output_directory, name) for name in context.model_names]
    return [file.change_token for file in files], versions


def _has_stale_features(context: StageContext) -> bool:
    """Return whether the reference time has advanced for any stay."""
    staleness = context.staleness
    stale_stays = (staleness.find_stale_features(staleness.get_feature_set(name)) for name in context.model_names)
    return any(stays is not None and len(stays) for stays in stale_stays)
