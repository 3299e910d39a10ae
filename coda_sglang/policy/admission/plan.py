"""Who fits, and what one prefill pass tries to admit. SGLang's adder has the last word."""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, NamedTuple

from coda_sglang.policy.admission.candidate import C, Candidate, State, by_age
from coda_sglang.policy.admission.order import NO_USER_RANKS, TieredAging, UserRanks

# SGLang's reserve for running requests shrinks as they decode, which no event announces.
RECHECK_MS = 250.0
# A chunked prefill keeps one part in this many of each batch.
_CHUNK_SHARE = 8
_OVERDUE_CHUNK_SHARE = 2


class Room(NamedTuple):
    """Free tokens after the reserve for running replies, and without it."""

    total: float
    now: float


class Situation(NamedTuple):
    now_ms: float
    order: TieredAging
    room: Room
    page_tokens: int
    pool_tokens: int
    # The tokens that one batch may compute, if there is a limit.
    chunk_tokens: int | None = None
    # A prefill that is half done, priced by what is left of it.
    chunked: Candidate | None = None
    # What it can give of this batch to riders: whole requests that share the batch.
    spare_tokens: int | None = None
    is_idle: bool = False
    # The paper's guard covers only requests that fit, so a large one could starve. With this,
    # younger ones wait until an overdue request fits, unless they are no larger than that.
    makes_room: bool = False
    light_tokens: float = 0.0
    # The longest that this pass's prefills may stop the running replies.
    longest_stall_ms: float = math.inf
    # The half-done prefill could go back to the queue, and would keep what it has computed.
    may_set_aside: bool = False
    # How many requests the running batch may grow by.
    free_slots: int = 1
    # The requests whose LoRA adapter cannot be loaded beside those in use.
    without_adapter: Container[Candidate] = ()
    user_ranks: UserRanks = NO_USER_RANKS

    @property
    def has_slot(self) -> bool:
        return self.free_slots > 0

    def by_turn(self, candidate: Candidate) -> tuple[float, ...]:
        """The sort key for the highest priority first, then users in turn, then the oldest."""
        return -candidate.facts.priority, self.user_ranks.get(candidate, 0), *by_age(candidate)


@dataclass(frozen=True)
class Plan(Generic[C]):
    picks: Sequence[C] = ()
    # A cap on the next chunk of a half-done prefill, to leave room for the picks.
    chunk_limit: int | None = None
    # That prefill waits, so that the running replies move on.
    holds_chunk: bool = False
    # It goes back to the queue, so that the pick can be computed in chunks instead.
    sets_chunk_aside: bool = False


def beside_chunk(situation: Situation, chunked: Candidate) -> Situation:
    """What is left for others while `chunked` is resumed, which SGLang does first."""
    (total, now), budget, page = situation.room, situation.chunk_tokens, situation.page_tokens
    spare_tokens = None
    # A hybrid's prefill is cut where a state is saved, even with no limit on chunks.
    if budget is not None and chunked.price.prefill_tokens > budget:
        is_overdue = situation.order.is_overdue(chunked, situation.now_ms)
        pages, share = budget // page, _OVERDUE_CHUNK_SHARE if is_overdue else _CHUNK_SHARE
        spare_tokens = max(0, pages - max(1, pages // share)) * page
    room = Room(total - chunked.price.kv_tokens, now - chunked.price.kv_tokens)
    return situation._replace(room=room, chunked=chunked, spare_tokens=spare_tokens)


def has_memory(candidate: Candidate, room: Room) -> bool:
    """A necessary condition only."""
    if candidate.facts.has_exact_length:
        return candidate.price.kv_tokens < room.now
    return candidate.price.kv_tokens + candidate.price.decode_tokens < room.total


def needs_no_less(candidate: Candidate, other: Candidate) -> bool:
    """Of memory, even if all of `other`'s cached prefix had to be kept from eviction for it."""
    return (
        candidate.facts.has_exact_length == other.facts.has_exact_length
        and candidate.price.kv_tokens >= other.price.kv_tokens + other.price.matched.device
        and candidate.price.decode_tokens >= other.price.decode_tokens
    )


def is_owed_room(situation: Situation, candidate: Candidate) -> bool:
    return situation.makes_room and situation.order.is_overdue(candidate, situation.now_ms)


def fits(situation: Situation, candidate: Candidate) -> bool:
    is_ready = candidate.state is State.QUEUED and not candidate.fetch.is_awaited
    return is_ready and fits_once_ready(situation, candidate)


def fits_once_ready(situation: Situation, candidate: Candidate) -> bool:
    if candidate.price.stall_ms > situation.longest_stall_ms:
        return False
    # An idle server asks SGLang about everyone, so that it can refuse for good.
    if situation.is_idle:
        return True
    if not has_memory(candidate, situation.room) or candidate in situation.without_adapter:
        return False
    spare_tokens = situation.spare_tokens
    if situation.now_ms - candidate.progress.refused_ms < RECHECK_MS and (
        # Room kept for a rider that SGLang refuses is lost to the chunk.
        spare_tokens is not None or is_owed_room(situation, candidate)
    ):
        return False
    can_ride = spare_tokens is None or candidate.price.prefill_tokens <= spare_tokens
    is_overdue = situation.order.is_overdue(candidate, situation.now_ms)
    return can_ride or is_overdue or _displaces_chunk(situation, candidate)


def _displaces_chunk(situation: Situation, candidate: Candidate) -> bool:
    """Whether it is too long to ride, and yet should not wait for the half-done prefill to end.

    Costs only fall as prefills go on, so two requests never take turns at displacing each other.
    """
    chunked, spare_tokens = situation.chunked, situation.spare_tokens
    if chunked is None or spare_tokens is None or not situation.may_set_aside:
        return False
    is_too_long = candidate.price.prefill_tokens > spare_tokens and not candidate.price.is_loading
    return is_too_long and (-candidate.facts.priority, candidate.price.cost_ms) < (
        -chunked.facts.priority,
        chunked.price.cost_ms,
    )


def choose(
    situation: Situation, frontier: Iterable[C], waiting: Collection[C], running: Collection[C]
) -> Plan[C]:
    """`frontier` is the part of `waiting` whose prices are fresh."""
    order, now_ms, chunked = situation.order, situation.now_ms, situation.chunked
    picks = order.order((c for c in frontier if fits(situation, c)), now_ms, situation.user_ranks)
    # Room is of no use to a request until its KV has been fetched.
    ready = [c for c in waiting if c.state is State.QUEUED and not c.fetch.is_awaited]
    if picks and (higher := [c for c in ready if c.facts.priority > picks[-1].facts.priority]):
        # As in SGLang, nobody passes a higher priority, even one that does not fit.
        held_up = (c.facts.priority for c in higher if not fits(situation, c))
        least_priority = max(held_up, default=-math.inf)
        picks = [c for c in picks if c.facts.priority >= least_priority]
    blocked = (c for c in ready if is_owed_room(situation, c) and not fits(situation, c))
    by_turn = situation.by_turn
    if picks and (first := min(blocked, key=by_turn, default=None)):
        older = [c for c in picks if by_turn(c) < by_turn(first)]
        younger = [c for c in picks if by_turn(c) > by_turn(first)]
        picks = older + _backfill(situation, first, younger, running)
    if chunked is None:
        return Plan(_affordable(situation, picks))
    is_held, page = chunked.price.stall_ms > situation.longest_stall_ms, situation.page_tokens
    if situation.chunk_tokens is None or situation.spare_tokens is None:
        return Plan(_affordable(situation, picks, chunked.price.stall_ms), holds_chunk=is_held)
    loaded = (c for c in picks if not c.price.is_loading)
    riders = _affordable(situation, order.riders(loaded, chunked, situation.spare_tokens, now_ms))
    if not riders:
        if shorter := [c for c in picks if _displaces_chunk(situation, c)]:
            return Plan(shorter[:1], sets_chunk_aside=True)
        return Plan(holds_chunk=is_held)
    # SGLang admits nobody beside a prefill that is held, so it gets one page to let the riders in.
    left = page if is_held else situation.chunk_tokens - sum(c.price.prefill_tokens for c in riders)
    return Plan(riders, left // page * page)


def _affordable(situation: Situation, picks: Iterable[C], stall_ms: float = 0.0) -> list[C]:
    """Those whose prefills, after `stall_ms` of another's, the running replies can bear."""
    taken = []
    for candidate in picks:
        if stall_ms + candidate.price.stall_ms <= situation.longest_stall_ms:
            stall_ms += candidate.price.stall_ms
            taken.append(candidate)
        elif is_owed_room(situation, candidate):
            break
    return taken


def _backfill(
    situation: Situation, blocked: C, younger: Sequence[C], running: Collection[C]
) -> list[C]:
    """The light requests that may pass one for which room is being made.

    As long as it and all the light ones fit together, it waits only for larger requests to end.
    """
    passed = [c for c in running if c.facts.context_tokens <= situation.light_tokens]
    room = situation.pool_tokens - sum(map(_footprint, (blocked, *passed)))
    light = [c for c in younger if c.facts.context_tokens <= situation.light_tokens]
    return light[: sum(total < room for total in accumulate(map(_footprint, light)))]


def _footprint(candidate: Candidate) -> int:
    return candidate.facts.context_tokens + candidate.price.decode_tokens
