"""Who a request says it is from. Only hashes of the ids are ever held."""

from __future__ import annotations

from typing import NamedTuple


class ClientIds(NamedTuple):
    # One id may cover several conversations, such as an agent and its sub-agents.
    session: int | None = None
    user: int | None = None


def may_be_same(one: int | None, other: int | None) -> bool:
    """Two ids are never one session, but a request with no id may be anyone's."""
    return one is None or other is None or one == other
