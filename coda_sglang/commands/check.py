"""`coda check`: does Coda fit the installed SGLang?"""

import logging
import warnings

import typer

from coda_sglang.commands.console import say


def check() -> None:
    """Say whether Coda fits the installed SGLang. Run it after an upgrade, before a restart."""
    from coda_sglang.engine.check import findings

    # Importing SGLang warns of every kernel that this machine lacks.
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        found = list(findings())
    logging.disable(logging.NOTSET)
    for holds, finding in found:
        say(f"{'ok  ' if holds else 'FAIL'}  {finding}")
        if not holds:
            raise typer.Exit(1)
