"""A progress bar for each stage."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console


class Progress:
    """Prints nothing if `console` is None, and one line per stage if it is not a terminal."""

    def __init__(self, console: Console | None = None) -> None:
        self._bars = bars.Progress(
            bars.TextColumn("{task.description:<26}"),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeElapsedColumn(),
            console=console,
            disable=console is None,
        )
        self._task = bars.TaskID(0)

    @contextmanager
    def track_stage(self, title: str) -> Iterator[None]:
        self._task = self._bars.add_task(title, total=None)
        self._bars.start()
        try:
            yield
            self.set_fraction(1)
        except BaseException:
            self._bars.update(self._task, visible=False)
            raise
        finally:
            self._bars.stop()
            self._bars.remove_task(self._task)

    def set_fraction(self, fraction: float) -> None:
        self._bars.update(self._task, total=1, completed=fraction)
