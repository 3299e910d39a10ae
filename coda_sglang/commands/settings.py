"""`coda set`: changes a running server's settings."""

from typing import Annotated, Any

import typer

from coda_sglang.commands.endpoint import Endpoint
from coda_sglang.commands.servers import AdminKey, Urls, ask_each
from coda_sglang.commands.status import print_settings
from coda_sglang.config import LIVE_SETTINGS, live_changes
from coda_sglang.errors import CommandError


def set_settings(
    settings: Annotated[
        list[str], typer.Argument(metavar="NAME=VALUE...", help=f"Of {', '.join(LIVE_SETTINGS)}.")
    ],
    url: Urls = None,
    api_key: AdminKey = None,
) -> None:
    """Change running servers' settings. `coda set enabled=false` rolls Coda back."""
    pairs = [setting.partition("=") for setting in settings]
    if not all(value for _, _, value in pairs):
        raise CommandError("write each setting as NAME=VALUE, such as enabled=false")
    changes = live_changes({name.replace("-", "_"): value for name, _, value in pairs})
    ask_each(url, api_key, lambda server: _change(server, changes), print_settings)


def _change(server: Endpoint, changes: dict[str, Any]) -> dict[str, Any]:
    if not server.is_dynamo:
        return server.ask("/coda/settings", dict[str, Any], changes)
    # Dynamo's system port hands a route the body and no header.
    sent = changes | {"admin_key": server.api_key}
    expected = "a Coda worker, and --api-key its --admin-api-key"
    return server.ask("/coda/settings", dict[str, Any], sent, expected)
