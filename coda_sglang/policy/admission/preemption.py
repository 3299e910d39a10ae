"""Decides when a running request is paused: to meet the bound, or for a higher priority."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from coda_sglang.policy.admission.candidate import C, Candidate, State
from coda_sglang.policy.admission.plan import Room, Situation, has_memory


def outranking(picks: Iterable[C], running: Collection[C], least_gap: float) -> list[C]:
    """Returns the picks for which SGLang's own priority rule would preempt a running request."""
    lowest = min((reply.facts.priority for reply in running), default=0)
    return [request for request in picks if request.facts.priority - lowest > least_gap]


def victim(
    situation: Situation, offered: Collection[C], decoding: Collection[C], bound_ms: float
) -> C | None:
    """Returns a reply that has run for a whole bound, if pausing it lets a due request start.

    A long queue that keeps moving has no such reply. No reply is paused twice.
    """
    head, now_ms = min(offered, key=situation.by_seniority, default=None), situation.now_ms
    if head is None or not head.progress.is_due:
        return None
    has_room = situation.has_slot and has_memory(head, situation.room)
    is_ready = not (
        head in situation.without_adapter or head.fetch.is_awaited or head.price.is_loading
    )
    if (has_room and head.state is State.QUEUED) or not is_ready:
        return None

    def frees_enough(reply: C) -> bool:
        """Shared prefixes are not freed, and the room still counts `head`'s cached KV as free."""
        rest = set[int]().union(*(c.facts.blocks for c in decoding if c is not reply))
        needed = _unshared_tokens(head, rest) - head.price.kv_tokens
        rest.update(head.facts.blocks)
        gain = _unshared_tokens(reply, rest) + reply.progress.output_tokens - max(0.0, needed)
        return has_memory(head, Room(*(tokens + gain for tokens in situation.room)))

    victims = (
        reply
        for reply in decoding
        if reply.facts.priority <= head.facts.priority
        and not reply.progress.was_paused
        and now_ms - (reply.progress.admitted_ms or 0.0) >= bound_ms
        and frees_enough(reply)
    )
    return min(
        victims,
        key=lambda c: (c.facts.priority, c.progress.admitted_ms, c.facts.arrival),
        default=None,
    )


def _unshared_tokens(request: Candidate, other_blocks: set[int]) -> float:
    blocks = request.facts.blocks
    return request.facts.context_tokens * len(set(blocks) - other_blocks) / max(1, len(blocks))
