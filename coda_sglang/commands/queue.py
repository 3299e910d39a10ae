"""`coda queue`: who waits, and the operator's two ways to change that."""

from functools import partial
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import typer

from coda_sglang.commands.console import printable, say
from coda_sglang.commands.endpoint import Endpoint
from coda_sglang.commands.explain import REASONS
from coda_sglang.commands.servers import AdminKey, Urls, ask_each
from coda_sglang.errors import CommandError
from coda_sglang.http.queue import QUEUE_ROUTE, SESSIONS_ROUTE, Listing, Waiting

T = TypeVar("T")
_HEADINGS = (
    *("Worker", "Place", "Waited", "Starts in", "Reason", "Tokens", "Priority", "Task"),
    *("Session", "User"),
)


def queue(
    admit: Annotated[
        str | None,
        typer.Option(metavar="WHO", help="Let this session or user in now, until its task ends."),
    ] = None,
    priority: Annotated[
        str | None,
        typer.Option(metavar="USER=N", help="Give a user a standing priority. USER=none ends it."),
    ] = None,
    session: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Say where this session stands. It needs no admin key."),
    ] = None,
    url: Urls = None,
    api_key: AdminKey = None,
) -> None:
    """List who waits on live servers, let someone in, or give a user a priority."""
    if sum(option is not None for option in (admit, priority, session)) > 1:
        raise CommandError("give only one of --admit, --priority and --session")
    if session is not None:
        route = SESSIONS_ROUTE + quote(session, safe="")
        ask_each(url, api_key, lambda server: _ask(server, route, dict[str, Any]), _print_session)
        return
    action = None if priority is None else _priority_action(priority)
    action = action if admit is None else {"admit": admit}
    ask = partial(_ask, route=QUEUE_ROUTE, kind=Listing, sent=action)
    # A session waits on only one of several servers.
    ask_each(url, api_key, ask, _print_listing, needs_all=admit is None)


def _ask(server: Endpoint, route: str, kind: type[T], sent: Any = None) -> T:
    if server.is_dynamo:
        raise CommandError("Dynamo serves none of the queue's routes; use coda status")
    return server.ask(route, kind, sent)


def _priority_action(text: str) -> dict[str, Any]:
    user, _, number = text.rpartition("=")
    try:
        priority = None if number.strip().lower() == "none" else int(number)
    except ValueError:
        user = ""
    if not user.strip():
        raise CommandError("write --priority as USER=N with a whole number, or as USER=none")
    return {"user": user, "priority": priority}


def duration(ms: float) -> str:
    return f"{ms / 1e3:.0f} s" if ms < 90_000 else f"{ms / 60_000:,.0f} min"


def _print_session(state: dict[str, Any]) -> None:
    if state["state"] != "waiting":
        is_running = state["state"] == "running"
        say("The server is answering." if is_running else "This session has no request here now.")
        return
    wait_ms = state["expected_wait_ms"]
    forecast = "" if wait_ms is None else f", about {duration(wait_ms)}"
    say(f"Waiting for the server: {state['ahead']} ahead{forecast}")
    say(f"It has waited {duration(state['waited_ms'])}, at present {REASONS[state['reason']]}.")


def _print_listing(listing: Listing) -> None:
    if listing.reason_off:
        say(f"There is no forecast: {listing.reason_off}.")
    if listing.waiting:
        # Not a `rich` table, which would cut the ids short on a narrow terminal.
        rows = [_HEADINGS, *(tuple(map(printable, _cells(entry))) for entry in listing.waiting)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            say("  ".join(map(str.ljust, row, widths)).rstrip())
    else:
        say("Coda lists nobody." if listing.reason_off else "Nobody is waiting.")
    for standing in listing.priorities:
        say(f"Standing priority {standing.priority}: {standing.user_name or standing.user}")


def _cells(entry: Waiting) -> tuple[str, ...]:
    return (
        str(entry.dp_rank),
        str(entry.place),
        duration(entry.waited_ms),
        "-" if entry.expected_wait_ms is None else duration(entry.expected_wait_ms),
        entry.reason,
        f"{entry.prompt_tokens:,}",
        "let in" if entry.is_admitted else str(entry.priority),
        duration(entry.task_ms),
        entry.session or entry.rid,
        entry.user_name or entry.user or "-",
    )
