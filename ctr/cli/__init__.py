"""The `ctr` command. Each command imports the library when it runs, so that `--help` is quick."""

import errno
import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from ctr import __version__
from ctr.cli.blend import blend
from ctr.cli.compact import compact
from ctr.cli.compile import compile
from ctr.cli.console import reporting
from ctr.cli.evaluate import evaluate
from ctr.cli.explain import explain
from ctr.cli.export import export
from ctr.cli.flags import Flags, running_flags, use_flags, with_flags
from ctr.cli.help import CommandHelp, OverviewHelp
from ctr.cli.inspect import inspect
from ctr.cli.predict import predict
from ctr.cli.recalibrate import recalibrate
from ctr.cli.replay import replay
from ctr.cli.rollback import rollback
from ctr.cli.serve import serve
from ctr.cli.simulate import simulate
from ctr.cli.stream import stream
from ctr.cli.train import train
from ctr.cli.tune import tune
from ctr.errors import CTRError

_MISTAKE = 2
# The machine failed, so the same command may work later. A supervisor should restart after this status.
_MACHINE_FAULT = 4
_MACHINE_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ENFILE, errno.ENOMEM}

_COMMANDS_BY_TASK: dict[str, list[Callable[..., None]]] = {
    "Train and score": [train, predict, tune, blend],
    "Judge and understand a model": [evaluate, replay, recalibrate, explain, inspect],
    "Keep learning, and serve": [stream, rollback, serve, compact],
    "Other tools": [simulate, export, compile],
}

app = typer.Typer(
    cls=OverviewHelp,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _task, _commands in _COMMANDS_BY_TASK.items():
    for _command in _commands:
        app.command(cls=CommandHelp, rich_help_panel=_task)(_command)


def _show_version(requested: bool) -> None:
    if requested:
        print(f"ctr-stack {__version__}")
        raise typer.Exit


@app.callback()
def _start(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version)] = False,
) -> None:
    """Click-through-rate prediction: from a raw log to a calibrated model.

    To start: ctr train log.csv --label click -o model.ctr
    """
    command = context.command.commands[context.invoked_subcommand]  # type: ignore[attr-defined]
    use_flags(Flags(command.params, sys.argv[1:]))


def _stop(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)


def _exit_status(error: BaseException | None) -> int:
    """Tell a fault of the machine, such as a full disk, from a mistake, by the errors behind this one."""
    while error:
        if isinstance(error, OSError) and error.errno in _MACHINE_ERRORS:
            return _MACHINE_FAULT
        error = error.__cause__ or error.__context__
    return _MISTAKE


def main() -> None:
    """Run the command line, and turn expected errors and signals into a message and an exit status."""
    gc.set_threshold(500_000)  # imports make many objects and little garbage
    # Unwinding, rather than dying on the spot, removes half-written files.
    signal.signal(signal.SIGTERM, lambda number, _: _stop("Terminated.", 128 + number))
    try:
        with reporting():
            app(prog_name="ctr")
    except SystemExit as end:
        if end.code == 128 + signal.SIGINT:
            _stop("Interrupted; no unfinished file was written.", end.code)
        raise
    except BrokenPipeError:
        # The reader of stdout has gone. Without this, Python's flush at exit would fail again, noisily.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except CTRError as error:
        _stop(f"error: {with_flags(str(error))}", _exit_status(error))
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}" if error.filename else error
        _stop(f"error: {reason}", _exit_status(error))
    except MemoryError:
        message = "error: out of memory"
        if "memory" in running_flags():
            message += "; lower --memory, which sizes the tables, samples and row cache"
        _stop(message, _MISTAKE)
    finally:
        gc.freeze()  # or Python would search all that has been imported for garbage as it exits
