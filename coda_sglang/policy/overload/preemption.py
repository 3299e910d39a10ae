"""When a running reply gives way: to keep the bound, or to a higher priority."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from coda_sglang.policy.admission.candidate import C
from coda_sglang.policy.admission.plan import Room, Situation, has_memory


def outranking(picks: Iterable[C], running: Collection[C], least_gap: float) -> list[C]:
    """The picks for which SGLang would preempt a reply, by its own rule for priorities."""
    lowest = min((reply.facts.priority for reply in running), default=0)
    return [request for request in picks if request.facts.priority - lowest > least_gap]


def victim(
    situation: Situation,
    offered: Collection[C],
    decoding: Collection[C],
    bound_ms: float,
) -> C | None:
    """A reply that has run for a whole bound, if pausing it lets a request past the bound start.

    A queue that is long, but moves, has no such reply. None is paused twice.
    """
    head, now_ms = min(offered, key=situation.by_turn, default=None), situation.now_ms
    if head is None or not head.state.is_due or now_ms - head.facts.ready_ms < bound_ms:
        return None
    waits_for_room = not (situation.has_slot and has_memory(head, situation.room))
    is_ready = not (
        head in situation.without_adapter or head.fetch.is_awaited or head.price.is_loading
    )
    if not (waits_for_room and is_ready and situation.affords(head, ())):
        return None
    # A shared prefix stays for the others. The head's own KV counts as free until it starts.
    shared = max(request.price.shared_tokens for request in (head, *decoding))
    cached = max(0, head.facts.context_tokens - head.price.kv_tokens - head.price.shared_tokens)

    def frees_enough(reply: C) -> bool:
        gain = max(0, reply.facts.context_tokens - shared) + reply.progress.output_tokens - cached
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
