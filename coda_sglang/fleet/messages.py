"""What the gateway, the router and a replica pass to each other."""

from __future__ import annotations

from typing import NamedTuple

from coda_sglang.fleet.prompts import Prompt

# In a replica's routing stats.
SNAPSHOT_KEY = "coda_snapshot"


class Call(NamedTuple):
    rid: str
    method: str
    # The path and the query.
    target: str
    headers: dict[str, str]
    body: bytes
    prompt: Prompt | None
    client_id: int | None = None


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    # None for a stream, whose pieces follow.
    body: bytes | None
