"""The options of `coda calibrate`. Unknown options are passed on to SGLang as server flags."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from coda_sglang.errors import CommandError
from coda_sglang.lab.commands.tau import tau

_DEFAULT_COMMAND = "measure"


class _MeasuresByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args or args[0] not in self.commands:
            args = [_DEFAULT_COMMAND, *args]
        return super().parse_args(ctx, args)


calibrate = typer.Typer(cls=_MeasuresByDefault)
calibrate.command()(tau)


@calibrate.callback()
def _group() -> None:
    """Measure a deployment, and write the profile that --coda-profile reads."""


@calibrate.command(
    _DEFAULT_COMMAND,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    options_metavar="--model-path MODEL [SERVER FLAGS] --out PROFILE",
)
def measure(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The profile to write.")],
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Measure again what an earlier run saved.")
    ] = False,
    refit: Annotated[
        bool, typer.Option("--refit", help="Only fit the saved measurements. Needs no device.")
    ] = False,
) -> None:
    """Measure a deployment, and write the profile that --coda-profile reads.

    Give it the flags that the server is started with, on an idle device. An interrupted run
    resumes. `coda calibrate tau` then recommends --coda-tau-ms for your traffic.
    """
    from coda_calibration.files import Files
    from coda_sglang.lab.commands import calibration

    if refit and fresh:
        raise CommandError("--refit measures nothing, so it cannot go with --fresh")
    if not refit and not context.args:
        raise CommandError("give the server's flags, starting with --model-path")
    files = Files(out)
    files.check()
    if not refit:
        calibration.measure(context.args, files, fresh=fresh)
    calibration.fit(files)
