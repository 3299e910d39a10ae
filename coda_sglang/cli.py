"""The `coda` command. Commands import what is slow inside their bodies, to keep `--help` quick."""

import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from coda_sglang.commands.calibrate import calibrate
from coda_sglang.commands.check import check
from coda_sglang.commands.compare import compare
from coda_sglang.commands.console import print_error, say
from coda_sglang.commands.explain import explain
from coda_sglang.commands.plan import plan
from coda_sglang.commands.queue import queue
from coda_sglang.commands.replay import replay
from coda_sglang.commands.report import report
from coda_sglang.commands.settings import set_settings
from coda_sglang.commands.simulate import simulate
from coda_sglang.commands.status import status
from coda_sglang.commands.trace import trace
from coda_sglang.config import StartupError
from coda_sglang.errors import BenchError

# Typer does not export Click's UsageError, and newer versions carry their own copy of Click.
_UsageError: type[typer.BadParameter] = typer.BadParameter.__bases__[0]

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(plan)
app.command()(compare)
app.command()(replay)
app.command()(simulate)
app.command()(report)
app.command()(status)
app.command()(queue)
app.command("set")(set_settings)
app.command()(explain)
app.command()(check)
app.add_typer(calibrate, name="calibrate")
app.add_typer(trace, name="trace")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        say(f"coda-sglang {version('coda-sglang')}")
        raise typer.Exit


@app.callback()
def coda(
    _version: Annotated[
        bool, typer.Option("--version", help="Show Coda's version.", callback=_print_version)
    ] = False,
) -> None:
    """Tools for serving coding agents with Coda for SGLang."""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return app(list(arguments) or ["--help"], prog_name="coda", standalone_mode=False) or 0
    except _UsageError as error:
        print_error(error.format_message())
        return 2
    except (BenchError, StartupError) as error:
        print_error(str(error))
        return 1
    except (KeyboardInterrupt, typer.Abort):
        return 130
