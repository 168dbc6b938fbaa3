"""Distributes the independent tasks of a fit, such as folds, over a worker group's ranks and threads."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed

from bedwatch.models.interface import ProgressCallback, WorkerGroup, ignore_progress
from bedwatch.threads import limit_native_threads


def map_tasks[Task, Result](
    team: WorkerGroup,
    run_task: Callable[[Task, ProgressCallback], Result],
    tasks: Sequence[Task],
    on_progress: ProgressCallback = ignore_progress,
    use_threads: bool = True,
) -> list[Result]:
    """Call `run_task` once for each task, and return all results in order on every rank. All ranks must call this.

    Each task receives a progress callback, which raises CancelledError after an interrupt or another task's failure.
    Clear `use_threads` for tasks that are not thread-safe, such as those that capture CUDA graphs.
    """
    thread_count = team.thread_count if use_threads else 1
    results_by_rank = team.gather(map_threads(run_task, tasks[team.rank :: team.size], thread_count, on_progress))
    return [results_by_rank[index % team.size][index // team.size] for index in range(len(tasks))]


def map_threads[Task, Result](
    run_task: Callable[[Task, ProgressCallback], Result],
    tasks: Sequence[Task],
    thread_count: int,
    on_progress: ProgressCallback = ignore_progress,
) -> list[Result]:
    """Run all `tasks` in this process, on at most `thread_count` threads."""
    fractions, is_cancelled, lock = [0.0] * len(tasks), threading.Event(), threading.Lock()

    def run_indexed_task(index: int) -> Result:
        def report_progress(fraction: float) -> None:
            if is_cancelled.is_set():
                raise CancelledError
            with lock:
                fractions[index] = fraction
                on_progress(sum(fractions) / len(tasks))

        result = run_task(tasks[index], report_progress)
        report_progress(1)
        return result

    if (pool_size := min(thread_count, len(tasks))) <= 1:
        return [run_indexed_task(index) for index in range(len(tasks))]
    with limit_native_threads(thread_count // pool_size), ThreadPoolExecutor(pool_size) as pool:
        try:
            futures = [pool.submit(run_indexed_task, index) for index in range(len(tasks))]
            for future in as_completed(futures):
                future.result()
        finally:
            is_cancelled.set()
            pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]


def scale_progress(on_progress: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """Return a callback that maps the fractions 0 to 1 onto `start` to `end`."""
    return lambda fraction: on_progress(start + fraction * (end - start))
