"""`coda explain`: why one request waited."""

from typing import Annotated

import typer

from coda_sglang.commands import options
from coda_sglang.commands.console import say
from coda_sglang.commands.losses import CAUSES, CHANGES
from coda_sglang.commands.servers import worker_name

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
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ApiKey = None,
) -> None:
    """Say how long a recent request waited, for what, and where its KV came from."""
    import asyncio

    from coda_sglang.bench.endpoint import Endpoint, fetch_story

    story = asyncio.run(fetch_story(Endpoint.parse(url, api_key), request_id))
    verdict = {True: ", on time", False: ", late", None: ""}[story["on_time"]]
    say(f"{story['state'].capitalize()} on {worker_name(story)}{verdict}.")
    if task := story.get("task"):
        say(_place_in(task))
    say(f"It waited {story['waited_ms'] / 1e3:.1f} s.")
    for reason, ms in story["waited_for_ms"].items():
        if ms:
            say(f"{ms / 1e3:9.1f} s {REASONS.get(reason, reason)}")
    if story["kv_tokens"]:
        tiers = ", ".join(f"{tier} {tokens:,}" for tier, tokens in story["kv_tokens"].items())
        say(f"Its prompt's tokens: {tiers}. {story['recomputed_tokens']:,} were computed again.")
    for cause, tokens in (story.get("lost_tokens") or {}).items():
        if tokens:
            say(f"{tokens:9,} {CAUSES.get(cause, cause)}")
    if rewrite := story.get("rewrite"):
        change = CHANGES.get(rewrite["kind"], rewrite["kind"])
        say(f"It left its session's history at token {rewrite['at_token']:,}, through {change}.")
    if story.get("side"):
        say(f"The server of the other side knows it as {story['room']}.")


def _place_in(task: dict[str, int]) -> str:
    if not task["earlier_requests"]:
        return "It began a task."
    allowed = f" of the {task['allowed_ms'] / 1e3:,.1f} s allowed" * bool(task["allowed_ms"])
    return (
        f"It was request {task['earlier_requests'] + 1} of its task. "
        f"Those before it took {task['taken_ms'] / 1e3:,.1f} s{allowed}."
    )
