"""Adds the laboratory's commands to `coda`, which finds `add_commands` through an entry point."""

import typer

from coda_sglang.lab.commands.calibrate import calibrate
from coda_sglang.lab.commands.compare import compare
from coda_sglang.lab.commands.plan import plan
from coda_sglang.lab.commands.replay import replay
from coda_sglang.lab.commands.report import report
from coda_sglang.lab.commands.simulate import simulate
from coda_sglang.lab.commands.trace import trace


def add_commands(app: typer.Typer) -> None:
    for command in (plan, compare, replay, simulate, report):
        app.command()(command)
    app.add_typer(calibrate, name="calibrate")
    app.add_typer(trace, name="trace")
