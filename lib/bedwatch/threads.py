"""A parallel map for work that releases the GIL."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pyarrow as pa
from threadpoolctl import threadpool_limits


def map_in_threads[T, R](
    function: Callable[[T], R], tasks: Sequence[T], report_progress: Callable[[float], None] | None = None
) -> list[R]:
    """Return the results in order, from a thread for each core. An error cancels the tasks that have not started."""
    executor, results = ThreadPoolExecutor(pa.cpu_count()), list[R]()
    try:
        for result in executor.map(function, tasks):
            results.append(result)
            if report_progress:
                report_progress(min(len(results) / len(tasks), 0.99))
    finally:
        executor.shutdown(cancel_futures=True)
    return results


@contextmanager
def limit_native_threads(thread_count: int) -> Iterator[None]:
    """Limit BLAS, and PyTorch if it is imported, whose thread pools would otherwise oversubscribe the cores."""
    with ExitStack() as cleanup:
        if torch := sys.modules.get("torch"):
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(thread_count)
        with threadpool_limits(thread_count, "blas"):
            yield
