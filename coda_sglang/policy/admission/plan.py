"""Plans one prefill batch. SGLang's adder still checks each pick, and may refuse it."""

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
# A chunked prefill keeps at least one part in this many of each batch's tokens.
_CHUNK_SHARE = 8
_OVERDUE_CHUNK_SHARE = 2


class Room(NamedTuple):
    """Free KV tokens: `total` deducts SGLang's reserve for running replies, and `now` does not."""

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
    # The chunked prefill in progress. Its price covers only its remaining tokens.
    chunked: Candidate | None = None
    # The tokens that `chunked` can leave to riders: whole requests that share its batch.
    spare_tokens: int | None = None
    is_idle: bool = False
    # The paper's starvation guard covers only requests that fit, so a large one could starve. If
    # this is set, younger requests wait until an overdue one fits, unless they are light.
    reserves_for_overdue: bool = False
    light_tokens: float = 0.0
    # The longest that this pass's prefills may stall the running decodes.
    longest_stall_ms: float = math.inf
    # `chunked` can be put back in the queue without losing the KV that it has computed.
    may_set_aside: bool = False
    # How many requests the running batch may grow by.
    free_slots: int = 1
    # The requests whose LoRA adapter cannot be loaded beside those in use.
    without_adapter: Container[Candidate] = ()
    user_ranks: UserRanks = NO_USER_RANKS

    @property
    def has_slot(self) -> bool:
        return self.free_slots > 0

    def by_seniority(self, candidate: Candidate) -> tuple[float, ...]:
        """The sort key for highest priority first, then lowest user rank, then oldest."""
        return -candidate.facts.priority, self.user_ranks.get(candidate, 0), *by_age(candidate)


@dataclass(frozen=True)
class Plan(Generic[C]):
    picks: Sequence[C] = ()
    # A cap on the next chunk of the chunked prefill, to leave room for the picks.
    chunk_limit: int | None = None
    # The chunked prefill skips this pass, so that a decode step can run.
    holds_chunk: bool = False
    # The chunked prefill returns to the queue, so that the pick can be chunked instead.
    sets_chunk_aside: bool = False


def beside_chunk(situation: Situation, chunked: Candidate) -> Situation:
    """Returns the situation after deducting what `chunked` needs, since SGLang resumes it first."""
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
    """Whether the request may fit in memory. SGLang's own check is stricter."""
    if candidate.facts.has_exact_length:
        return candidate.price.kv_tokens < room.now
    return candidate.price.kv_tokens + candidate.price.decode_tokens < room.total


def needs_as_much_memory(candidate: Candidate, other: Candidate) -> bool:
    """Whether `candidate` needs at least `other`'s memory, counting `other`'s cached prefix too."""
    return (
        candidate.facts.has_exact_length == other.facts.has_exact_length
        and candidate.price.kv_tokens >= other.price.kv_tokens + other.price.matched.device
        and candidate.price.decode_tokens >= other.price.decode_tokens
    )


def has_reservation(situation: Situation, candidate: Candidate) -> bool:
    return situation.reserves_for_overdue and situation.order.is_overdue(
        candidate, situation.now_ms
    )


def fits(situation: Situation, candidate: Candidate) -> bool:
    is_ready = candidate.state is State.QUEUED and not candidate.fetch.is_awaited
    return is_ready and fits_once_ready(situation, candidate)


def fits_once_ready(situation: Situation, candidate: Candidate) -> bool:
    if candidate.price.stall_ms > situation.longest_stall_ms:
        return False
    # An idle worker offers SGLang every request, so that one that can never fit is rejected.
    if situation.is_idle:
        return True
    if not has_memory(candidate, situation.room) or candidate in situation.without_adapter:
        return False
    spare_tokens = situation.spare_tokens
    if situation.now_ms - candidate.progress.refused_ms < RECHECK_MS and (
        # If SGLang refuses a rider again, the chunk has been shortened for nothing.
        spare_tokens is not None or has_reservation(situation, candidate)
    ):
        return False
    can_ride = spare_tokens is None or candidate.price.prefill_tokens <= spare_tokens
    is_overdue = situation.order.is_overdue(candidate, situation.now_ms)
    return can_ride or is_overdue or _displaces_chunk(situation, candidate)


def _displaces_chunk(situation: Situation, candidate: Candidate) -> bool:
    """Whether the request is too long to ride, and should replace the chunked prefill instead.

    Costs only fall as prefills advance, so two requests never keep displacing each other.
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
    """Plans the next prefill batch from `frontier`, the part of `waiting` with fresh prices."""
    order, now_ms, chunked = situation.order, situation.now_ms, situation.chunked
    picks = order.order((c for c in frontier if fits(situation, c)), now_ms, situation.user_ranks)
    # No memory is held free for a request that is still waiting for a fetch.
    ready = [c for c in waiting if c.state is State.QUEUED and not c.fetch.is_awaited]
    if picks and (higher := [c for c in ready if c.facts.priority > picks[-1].facts.priority]):
        # As in SGLang, a request that does not fit blocks all requests of a lower priority.
        held_up = (c.facts.priority for c in higher if not fits(situation, c))
        least_priority = max(held_up, default=-math.inf)
        picks = [c for c in picks if c.facts.priority >= least_priority]
    blocked = (c for c in ready if has_reservation(situation, c) and not fits(situation, c))
    by_seniority = situation.by_seniority
    if picks and (first := min(blocked, key=by_seniority, default=None)):
        older = [c for c in picks if by_seniority(c) < by_seniority(first)]
        younger = [c for c in picks if by_seniority(c) > by_seniority(first)]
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
    # SGLang admits no request beside a skipped chunk, so the chunk gets one page instead.
    left = page if is_held else situation.chunk_tokens - sum(c.price.prefill_tokens for c in riders)
    return Plan(riders, left // page * page)


def _affordable(situation: Situation, picks: Iterable[C], stall_ms: float = 0.0) -> list[C]:
    """Returns the picks that fit within the longest stall, of which `stall_ms` is already used."""
    taken = []
    for candidate in picks:
        if stall_ms + candidate.price.stall_ms <= situation.longest_stall_ms:
            stall_ms += candidate.price.stall_ms
            taken.append(candidate)
        elif has_reservation(situation, candidate):
            break
    return taken


def _backfill(
    situation: Situation, blocked: C, younger: Sequence[C], running: Collection[C]
) -> list[C]:
    """Returns the light requests that may pass `blocked`, an overdue request that lacks memory.

    As long as `blocked` and all light requests fit together, it waits only for larger ones to end.
    """
    passed = [c for c in running if c.facts.context_tokens <= situation.light_tokens]
    room = situation.pool_tokens - sum(map(_footprint, (blocked, *passed)))
    light = [c for c in younger if c.facts.context_tokens <= situation.light_tokens]
    return light[: sum(total < room for total in accumulate(map(_footprint, light)))]


def _footprint(candidate: Candidate) -> int:
    return candidate.facts.context_tokens + candidate.price.decode_tokens
