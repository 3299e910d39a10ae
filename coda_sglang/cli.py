"""The `coda` command."""

import sys
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points, version
from typing import Annotated

import typer

from coda_sglang.commands.check import check
from coda_sglang.commands.console import print_error, say
from coda_sglang.commands.explain import explain
from coda_sglang.commands.queue import queue
from coda_sglang.commands.settings import set_settings
from coda_sglang.commands.status import status
from coda_sglang.config import StartupError
from coda_sglang.errors import CommandError

_SERVER_COMMANDS: dict[str, Callable[..., None]] = {
    "status": status,
    "queue": queue,
    "set": set_settings,
    "explain": explain,
    "check": check,
}
# Typer does not export Click's UsageError, and newer versions carry their own copy of Click.
_UsageError: type[typer.BadParameter] = typer.BadParameter.__bases__[0]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        say(f"coda-sglang {version('coda-sglang')}")
        raise typer.Exit


def _coda(
    _version: Annotated[
        bool, typer.Option("--version", help="Show Coda's version.", callback=_print_version)
    ] = False,
) -> None:
    """Tools for serving coding agents with Coda for SGLang."""


def build_app(command: str = "") -> typer.Typer:
    """The laboratory is loaded only if `command` is not one of the server's."""
    help_names = {"help_option_names": ["-h", "--help"]}
    app = typer.Typer(add_completion=False, callback=_coda, context_settings=help_names)
    app.pretty_exceptions_enable = False
    for name, function in _SERVER_COMMANDS.items():
        app.command(name)(function)
    if command not in _SERVER_COMMANDS:
        for entry_point in entry_points(group="coda_sglang.commands"):
            entry_point.load()(app)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        return build_app(words[0])(words, prog_name="coda", standalone_mode=False) or 0
    except _UsageError as error:
        print_error(error.format_message())
        return 2
    except (CommandError, StartupError) as error:
        print_error(str(error))
        return 1
    except ModuleNotFoundError as error:
        print_error(f"this command needs {error.name}; install coda-sglang without --no-deps")
        return 1
    except (KeyboardInterrupt, typer.Abort):
        return 130
