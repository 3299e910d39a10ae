"""`coda set`: changes a running server's settings."""

from typing import Annotated

import typer

from coda_sglang.commands import options
from coda_sglang.commands.status import print_settings
from coda_sglang.config import LIVE_SETTINGS, live_changes
from coda_sglang.errors import BenchError


def set_settings(
    settings: Annotated[
        list[str], typer.Argument(metavar="NAME=VALUE...", help=f"Of {', '.join(LIVE_SETTINGS)}.")
    ],
    url: options.Url = options.DEFAULT_URL,
    api_key: Annotated[
        str | None,
        typer.Option(
            envvar=["SGLANG_ADMIN_API_KEY", "CODA_API_KEY"],
            help="The server's --admin-api-key or, if it has none, its --api-key.",
        ),
    ] = None,
) -> None:
    """Change a running server's settings. `coda set enabled=false` rolls Coda back."""
    import asyncio

    from coda_sglang.bench.endpoint import Endpoint, change_settings

    pairs = [setting.partition("=") for setting in settings]
    if not all(value for _, _, value in pairs):
        raise BenchError("write each setting as NAME=VALUE, such as enabled=false")
    changes = live_changes({name.replace("-", "_"): value for name, _, value in pairs})
    print_settings(asyncio.run(change_settings(Endpoint.parse(url, api_key), changes)))
