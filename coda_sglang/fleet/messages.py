"""What the gateway, the router and a replica pass to each other."""

from __future__ import annotations

from typing import NamedTuple

from coda_sglang.fleet.prompts import Prompt

# The key of the encoded `Snapshot` in a replica's routing stats.
SNAPSHOT_KEY = "coda_snapshot"


class HttpRequest(NamedTuple):
    rid: str
    method: str
    # The path and the query.
    target: str
    headers: dict[str, str]
    body: bytes
    prompt: Prompt | None
    client_id: int | None = None


class HttpReply(NamedTuple):
    status: int
    headers: dict[str, str]
    # None for a stream, whose events are yielded after this message.
    body: bytes | None
