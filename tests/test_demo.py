"""The demo's second process. test_commands.py runs the whole demo."""

import psutil
import pytest
import typer

from bedwatch import __version__
from bedwatch.cli.demo import run_in_background


def test_the_subprocess_output_follows_that_of_the_block(capsys):
    with run_in_background("--version"):
        print("first")
    assert capsys.readouterr().out == f"first\nbedwatch {__version__}\n"


def test_a_failed_subprocess_gives_its_message_and_exit_code(capsys):
    with pytest.raises(typer.Exit) as raised, run_in_background("no-such-command"):
        pass
    assert raised.value.exit_code == 2
    assert "no-such-command" in capsys.readouterr().err


def test_an_error_in_the_block_terminates_the_subprocess(tmp_path):
    existing_children = set(psutil.Process().children())
    with pytest.raises(ValueError, match="block"), run_in_background("simulate", "picu", f"--out={tmp_path}"):
        (child,) = set(psutil.Process().children()) - existing_children
        raise ValueError("block")
    assert not child.is_running()
    assert not list(tmp_path.glob("*.parquet"))
