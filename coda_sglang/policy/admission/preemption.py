"""When a running reply gives way: to keep the bound, or to a higher priority."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from coda_sglang.policy.admission.candidate import C, Candidate, State
from coda_sglang.policy.admission.plan import Room, Situation, has_memory
from coda_sglang.policy.sessions.footprint import Footprint


def outranking(picks: Iterable[C], running: Collection[C], least_gap: float) -> list[C]:
    """The picks for which SGLang would preempt a reply, by its own rule for priorities."""
    lowest = min((reply.facts.priority for reply in running), default=0)
    return [request for request in picks if request.facts.priority - lowest > least_gap]


def victim(
    situation: Situation, offered: Collection[C], decoding: Collection[C], bound_ms: float
) -> C | None:
    """A reply that has run for a whole bound, if pausing it lets a request that is due start.

    A queue that is long, but moves, has no such reply. None is paused twice.
    """
    head, now_ms = min(offered, key=situation.by_turn, default=None), situation.now_ms
    if head is None or not head.progress.is_due:
        return None
    has_room = situation.has_slot and has_memory(head, situation.room)
    is_ready = not (
        head in situation.without_adapter or head.fetch.is_awaited or head.price.is_loading
    )
    if (has_room and head.state is State.QUEUED) or not is_ready:
        return None

    def frees_enough(reply: C) -> bool:
        """A prefix that others share stays. The head's own KV counts as free until it starts."""
        rest = Footprint.of(c.facts.blocks for c in decoding if c is not reply)
        needed = _own_tokens(head, rest) - head.price.kv_tokens
        rest.add(head.facts.blocks)
        gain = _own_tokens(reply, rest) + reply.progress.output_tokens - max(0.0, needed)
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


def _own_tokens(request: Candidate, others: Footprint) -> float:
    facts = request.facts
    return facts.context_tokens * others.lacks(facts.blocks) / max(1, len(facts.blocks))
