"""Deterministic reproductions of the ways in which libraries mask an interrupt. Real signals hit these rarely."""

import signal
import sys
import time
import weakref

import pytest
import typer

from bedwatch.cli.options import handle_errors
from bedwatch.interrupts import restore_signal_handlers
from bedwatch.stages import Pipeline
from bedwatch.stages.follow import watch_inputs
from bedwatch.study.loading import load_study


def raise_error_during_cleanup():
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        raise ConnectionError("Answer from Java side is empty")


def raise_signal_in_finalizer():
    weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
    time.sleep(10)


def raise_signal_during_startup():
    with restore_signal_handlers():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(number))
        signal.raise_signal(signal.SIGTERM)


def raise_signal_after_startup():
    with restore_signal_handlers():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    "interrupt",
    [raise_error_during_cleanup, raise_signal_in_finalizer, raise_signal_during_startup, raise_signal_after_startup],
)
def test_an_interrupt_exits_with_130_and_one_line(interrupt, capsys):
    with pytest.raises(typer.Exit) as exit_info, handle_errors():
        interrupt()
    assert exit_info.value.exit_code == 130
    assert capsys.readouterr().err == "bedwatch: stopped; the tables are as the last whole stage left them\n"


def test_follow_does_not_treat_an_interrupt_as_an_invalid_delivery(extract, tmp_path):
    pipeline = Pipeline(load_study("picu"), tmp_path / "out", extract.add_stay(1).write())
    iterations = iter([lambda: extract.add_stay(2).write(), raise_error_during_cleanup])
    with pytest.raises(typer.Exit) as exit_info, handle_errors():
        watch_inputs(
            lambda: pipeline, lambda _: next(iterations)(), lambda error: pytest.fail("follow continued"), 0.01
        )
    assert exit_info.value.exit_code == 130
