"""Who a request says it is from. Only hashes of the ids are held here."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple


class Speaker(IntEnum):
    """Who a request's last message is from."""

    # It begins a task. So does a request on the side, such as for a title.
    PERSON = 1
    # It goes on with a task: a tool's result, a sub-agent's brief or a compaction.
    AGENT = 2
    # It opens a conversation under a session id, and goes on with that id's task if there is one.
    OPENING = 3


class ClientIds(NamedTuple):
    # One id may cover several conversations, such as an agent and its sub-agents.
    session: int | None = None
    user: int | None = None
    task: int | None = None
    # A `Speaker`.
    speaker: int | None = None


def may_be_same(one: int | None, other: int | None) -> bool:
    """Two ids are never one session, but a request with no id may be anyone's."""
    return one is None or other is None or one == other
