"""Which running reply is paused, when nothing else would keep the bound."""

from __future__ import annotations

from collections.abc import Collection

from coda_sglang.policy.admission.candidate import C, by_turn
from coda_sglang.policy.admission.plan import Room, Situation, has_memory


def victim(
    situation: Situation,
    offered: Collection[C],
    decoding: Collection[C],
    bound_ms: float,
    *,
    has_slot: bool,
) -> C | None:
    """A reply that has run for a whole bound, if pausing it lets a request past the bound start.

    A queue that is long, but moves, has no such reply. None is paused twice.
    """
    head, now_ms = min(offered, key=by_turn, default=None), situation.now_ms
    if head is None or not head.is_due or now_ms - head.ready_ms < bound_ms:
        return None
    waits_for_room = not (has_slot and has_memory(head, situation.room))
    is_ready = head.has_adapter and not (head.awaits_fetch or head.is_loading)
    if not (waits_for_room and is_ready and situation.affords(head, ())):
        return None
    # A shared prefix stays for the others. The head's own KV counts as free until it starts.
    shared = max(request.shared_tokens for request in (head, *decoding))
    cached = max(0, head.context_tokens - head.kv_tokens - head.shared_tokens)

    def frees_enough(reply: C) -> bool:
        gain = max(0, reply.context_tokens - shared) + reply.output_tokens - cached
        return has_memory(head, Room(*(tokens + gain for tokens in situation.room)))

    victims = (
        reply
        for reply in decoding
        if reply.rank <= head.rank
        and not reply.was_paused
        and now_ms - (reply.admitted_ms or 0.0) >= bound_ms
        and frees_enough(reply)
    )
    return min(victims, key=lambda c: (c.rank, c.admitted_ms, c.arrival), default=None)
