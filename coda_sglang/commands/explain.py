"""`coda explain`: why one request waited."""

from typing import Annotated, Any
from urllib.parse import quote

import typer

from coda_sglang.commands.console import say
from coda_sglang.commands.endpoint import Endpoint
from coda_sglang.commands.losses import CAUSES, CHANGES
from coda_sglang.commands.servers import DEFAULT_URL, ApiKey, Url, worker_name

REASONS = {
    "parked": "parked, behind shorter tasks or until the worker had room for its session",
    "memory": "for GPU memory",
    "fetch": "for its KV to come from storage",
    "prefill": "behind other prefills",
    "batch": "for a place among the running replies",
    "queue": "in the queue",
    "peer": "for the server of the other side",
}


def explain(
    request_id: Annotated[
        str, typer.Argument(help="A session's id, a reply's id, or a request-id header.")
    ],
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Say how long a recent request waited, for what, and where its KV came from."""
    server, route = Endpoint.parse(url, api_key), f"/coda/requests/{quote(request_id, safe='')}"
    # This refuses a server of another release.
    server.status()
    log = server.ask(route, dict[str, Any], expected="the server that recently had it")
    verdict = {True: ", on time", False: ", late", None: ""}[log["on_time"]]
    say(f"{log['state'].capitalize()} on {worker_name(log)}{verdict}.")
    if task := log["task"]:
        say(_place_in(task))
    say(f"It waited {log['waited_ms'] / 1e3:.1f} s.")
    for reason, ms in log["waited_for_ms"].items():
        if ms:
            say(f"{ms / 1e3:9.1f} s {REASONS[reason]}")
    if log["kv_tokens"]:
        tiers = ", ".join(f"{tier} {tokens:,}" for tier, tokens in log["kv_tokens"].items())
        say(f"Its prompt's tokens: {tiers}. {log['recomputed_tokens']:,} were computed again.")
    for cause, tokens in (log["lost_tokens"] or {}).items():
        if tokens:
            say(f"{tokens:9,} {CAUSES[cause]}")
    if rewrite := log["rewrite"]:
        change = CHANGES[rewrite["kind"]]
        say(f"It left its session's history at token {rewrite['at_token']:,}, through {change}.")
    if log["side"]:
        say(f"The server of the other side knows it as {log['room']}.")


def _place_in(task: dict[str, int]) -> str:
    if not task["earlier_requests"]:
        return "It began a task."
    allowed = f" of the {task['allowed_ms'] / 1e3:,.1f} s allowed" * bool(task["allowed_ms"])
    return (
        f"It was request {task['earlier_requests'] + 1} of its task. "
        f"Those before it took {task['taken_ms'] / 1e3:,.1f} s{allowed}."
    )
