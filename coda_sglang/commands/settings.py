"""`coda set`: changes a running server's settings."""

from typing import Annotated

import typer

from coda_sglang.commands.servers import AdminKey, Urls, ask_each
from coda_sglang.commands.status import print_settings
from coda_sglang.config import LIVE_SETTINGS, live_changes
from coda_sglang.errors import BenchError


def set_settings(
    settings: Annotated[
        list[str], typer.Argument(metavar="NAME=VALUE...", help=f"Of {', '.join(LIVE_SETTINGS)}.")
    ],
    url: Urls = None,
    api_key: AdminKey = None,
) -> None:
    """Change running servers' settings. `coda set enabled=false` rolls Coda back."""
    from coda_sglang.bench.endpoint import change_settings

    pairs = [setting.partition("=") for setting in settings]
    if not all(value for _, _, value in pairs):
        raise BenchError("write each setting as NAME=VALUE, such as enabled=false")
    changes = live_changes({name.replace("-", "_"): value for name, _, value in pairs})
    ask_each(url, api_key, lambda endpoint: change_settings(endpoint, changes), print_settings)
