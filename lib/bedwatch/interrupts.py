"""Handling of SIGINT and SIGTERM, which libraries can intercept, drop or convert into other exceptions."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_RESEND_DELAY_SECONDS = 0.05


@contextmanager
def handle_interrupts() -> Iterator[None]:
    """Raise KeyboardInterrupt on either signal. Resend one that arrives in a finalizer, where Python discards it."""

    def handle_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        if not is_interrupt(unraisable.exc_value):
            return previous_hook(unraisable)
        timer = threading.Timer(_RESEND_DELAY_SECONDS, os.kill, (os.getpid(), signal.SIGTERM))
        timer.daemon = True
        timer.start()

    with restore_signal_handlers():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        previous_hook, sys.unraisablehook = sys.unraisablehook, handle_unraisable
        try:
            yield
        finally:
            sys.unraisablehook = previous_hook


@contextmanager
def restore_signal_handlers() -> Iterator[None]:
    """Undo the handlers that engines install at startup: PySpark's re-enters the JVM mid-call, and Ray's exits."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {signum: signal.getsignal(signum) for signum in (signal.SIGINT, signal.SIGTERM) if is_main_thread}
    try:
        yield
    finally:
        for signum, handler in handlers.items():
            if handler is not None:  # a handler installed outside Python cannot be restored
                signal.signal(signum, handler)


def is_interrupt(error: BaseException | None) -> bool:
    """Whether `error` is an interrupt or was raised while handling one: an interrupted JVM call can fail the next."""
    if isinstance(error, SystemExit):
        return error.code == signal.SIGTERM  # raised by Ray's handler during startup
    return error is not None and (isinstance(error, KeyboardInterrupt) or is_interrupt(error.__context__))
