"""Who fits, and what one prefill pass tries to admit. SGLang's adder has the last word."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, NamedTuple

from coda_sglang.policy.admission.candidate import C, Candidate, by_turn
from coda_sglang.policy.admission.order import Order

# SGLang's reserve for running requests shrinks as they decode, which no event announces.
RECHECK_MS = 250.0
# A chunked prefill keeps one part in this many of each batch.
_CHUNK_SHARE = 8
_OVERDUE_CHUNK_SHARE = 2

# Whether the running replies can bear a request's prefill and decoding, after those given.
Affords = Callable[[Candidate, Sequence[Candidate]], bool]


class Room(NamedTuple):
    """Free tokens after the reserve for running replies, and without it."""

    total: float
    now: float


class Situation(NamedTuple):
    now_ms: float
    order: Order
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
    affords: Affords = lambda *_: True
    # The half-done prefill could go back to the queue, and would keep what it has computed.
    may_set_aside: bool = False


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
    if budget is not None and chunked.prefill_tokens > budget:
        is_overdue = situation.order.is_overdue(chunked, situation.now_ms)
        pages, share = budget // page, _OVERDUE_CHUNK_SHARE if is_overdue else _CHUNK_SHARE
        spare_tokens = max(0, pages - max(1, pages // share)) * page
    room = Room(total - chunked.kv_tokens, now - chunked.kv_tokens)
    return situation._replace(room=room, chunked=chunked, spare_tokens=spare_tokens)


def has_memory(candidate: Candidate, room: Room) -> bool:
    """A necessary condition only."""
    if candidate.has_exact_length:
        return candidate.kv_tokens < room.now
    return candidate.kv_tokens + candidate.decode_tokens < room.total


def is_owed_room(situation: Situation, candidate: Candidate) -> bool:
    return situation.makes_room and situation.order.is_overdue(candidate, situation.now_ms)


def fits(situation: Situation, candidate: Candidate) -> bool:
    if candidate.awaits_fetch or not situation.affords(candidate, ()):
        return False
    # An idle server asks SGLang about everyone, so that it can refuse for good.
    if situation.is_idle:
        return True
    if not (has_memory(candidate, situation.room) and candidate.has_adapter):
        return False
    spare_tokens = situation.spare_tokens
    if situation.now_ms - candidate.refused_ms < RECHECK_MS and (
        # Room kept for a rider that SGLang refuses is lost to the chunk.
        spare_tokens is not None or is_owed_room(situation, candidate)
    ):
        return False
    can_ride = spare_tokens is None or candidate.prefill_tokens <= spare_tokens
    is_overdue = situation.order.is_overdue(candidate, situation.now_ms)
    return can_ride or is_overdue or _displaces_chunk(situation, candidate)


def _displaces_chunk(situation: Situation, candidate: Candidate) -> bool:
    """Whether it is too long to ride, and yet should not wait for the half-done prefill to end.

    Costs only fall as prefills go on, so two requests never take turns at displacing each other.
    """
    chunked, spare_tokens = situation.chunked, situation.spare_tokens
    if chunked is None or spare_tokens is None or not situation.may_set_aside or chunked.is_due:
        return False
    is_too_long = candidate.prefill_tokens > spare_tokens and not candidate.is_loading
    return is_too_long and (-candidate.rank, candidate.cost_ms) < (-chunked.rank, chunked.cost_ms)


def choose(
    situation: Situation, frontier: Iterable[C], waiting: Collection[C], running: Collection[C]
) -> Plan[C]:
    """`frontier` is the part of `waiting` whose prices are fresh."""
    order, now_ms, chunked = situation.order, situation.now_ms, situation.chunked
    picks = order.order((c for c in frontier if fits(situation, c)), now_ms)
    if picks and (higher := [c for c in waiting if c.rank > picks[-1].rank]):
        # As in SGLang, nobody passes a higher priority, even one that does not fit.
        held_up = (c.rank for c in higher if not (c.awaits_fetch or fits(situation, c)))
        least_rank = max(held_up, default=-math.inf)
        picks = [c for c in picks if c.rank >= least_rank]
    # Room is of no use to a request until its KV has been fetched.
    owed = (c for c in waiting if is_owed_room(situation, c) and not c.awaits_fetch)
    blocked = (c for c in owed if not fits(situation, c))
    if picks and (first := min(blocked, key=by_turn, default=None)):
        older = [c for c in picks if by_turn(c) < by_turn(first)]
        younger = [c for c in picks if by_turn(c) > by_turn(first)]
        picks = older + _backfill(situation, first, younger, running)
    if chunked is None:
        return Plan(_affordable(situation, picks))
    is_held, page = not situation.affords(chunked, ()), situation.page_tokens
    if situation.chunk_tokens is None or situation.spare_tokens is None:
        return Plan(holds_chunk=True) if is_held else Plan(_affordable(situation, picks, chunked))
    loaded = (c for c in picks if not c.is_loading)
    riders = _affordable(situation, order.riders(loaded, chunked, situation.spare_tokens, now_ms))
    if not riders:
        if shorter := [c for c in picks if _displaces_chunk(situation, c)]:
            return Plan(shorter[:1], sets_chunk_aside=True)
        return Plan(holds_chunk=is_held)
    # SGLang admits nobody beside a prefill that waits, so that goes on by a page.
    left = page if is_held else situation.chunk_tokens - sum(c.prefill_tokens for c in riders)
    return Plan(riders, left // page * page)


def _affordable(situation: Situation, picks: Iterable[C], *beside: Candidate) -> list[C]:
    taken: list[C] = []
    for candidate in picks:
        if situation.affords(candidate, [*beside, *taken]):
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
    passed = [c for c in running if c.context_tokens <= situation.light_tokens]
    room = situation.pool_tokens - sum(c.footprint_tokens for c in (blocked, *passed))
    light = [c for c in younger if c.context_tokens <= situation.light_tokens]
    return light[: sum(total < room for total in accumulate(c.footprint_tokens for c in light))]
