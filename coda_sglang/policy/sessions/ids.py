"""The session, user and task ids that a client sends with a request, as hashes."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple


class Speaker(IntEnum):
    """Who a request's last message is from."""

    # The request begins a task. A side request, such as for a title, counts as this too.
    PERSON = 1
    # The request continues a task: a tool's result, a sub-agent's instructions or a compaction.
    AGENT = 2
    # The request opens a conversation under a session id, and continues that id's task, if any.
    OPENING = 3


class ClientIds(NamedTuple):
    # One id may cover several conversations, such as an agent and its sub-agents.
    session: int | None = None
    user: int | None = None
    task: int | None = None
    # A `Speaker`.
    speaker: int | None = None
