"""Overload control by deadline. This is not in the paper.

With long contexts a larger batch adds little throughput and slows every token. So under overload,
requests that can still be on time go first, in batches that keep them so, and those that are late
whatever happens take the long wait, up to a bound.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from coda_sglang.policy.admission.candidate import C, Candidate, by_age
from coda_sglang.policy.admission.order import Order, TieredAging
from coda_sglang.policy.admission.users import requests_by_user
from coda_sglang.policy.overload.control import Affords, Moment
from coda_sglang.policy.overload.gauge import Gauge
from coda_sglang.policy.overload.target import Target
from coda_sglang.policy.overload.traffic import Traffic, demand_of

# These two are multiples of the target's base. A reply that runs faster than the target makes up
# for a start this late...
_GRACE = 0.4
# ...and a late request's prefill leaves the replies this much slack, for on-time arrivals to spend.
_RESERVE = 1.0
# The share of the target that a step may take with one more request. The base covers a little over,
# and a late request leaves some room for the next on-time one.
_STEP_SHARE, _LATE_STEP_SHARE = 1.1, 0.9
# After prefills as long as this many decode steps, the replies get one.
_STEPS_OF_PREFILL = 40
# A request falls due a reply's time before the bound, but no more than this share of it.
_MOST_LEAD = 0.25
# A user crowds another out with this many times its requests.
_CROWDING_RATIO = 3


@dataclass(frozen=True, slots=True)
class _CheapestFirst(TieredAging):
    """The bound takes the place of aging."""

    def is_overdue(self, candidate: Candidate, now_ms: float) -> bool:
        return candidate.is_due


@dataclass(frozen=True, slots=True)
class _MostCachedFirst(_CheapestFirst):
    """Cheapest first lets all sessions grow together, past the cache. This ends some first."""

    def aged_cost_ms(self, candidate: Candidate, now_ms: float) -> float:
        return candidate.prefill_tokens - candidate.context_tokens


@dataclass
class Pacing:
    target: Target
    bound_ms: float
    traffic: Traffic
    gauge: Gauge
    # The device's time and the store's to get back a context that has left the host tier.
    refill_ms: Callable[[int], tuple[float, float]]
    reason_off: None = None
    # The oldest request while it is due, and since when it has been so.
    _head: Candidate | None = None
    _head_since_ms: float = 0.0
    # The fewest requests of a user who was parked within the last bound, and when.
    _lightest_parked: tuple[float, float] = math.inf, 0.0

    @property
    def engaged(self) -> bool:
        return self.gauge.engaged

    @property
    def average_load(self) -> float:
        return self.gauge.average_load

    def order(self, usual: Order) -> Order:
        if self.target.token_ms:
            return _CheapestFirst(math.inf, math.inf) if self.engaged else usual
        return (_MostCachedFirst if self.gauge.lost_share else _CheapestFirst)(math.inf, math.inf)

    def mark(self, running: Collection[C], waiting: Collection[C], moment: Moment) -> None:
        now_ms = moment.now_ms
        self.traffic.observe_sharing(demand_of(running), moment.held_tokens)
        self.gauge.update(demand_of((*running, *waiting)), now_ms)
        crowding = self._crowding_users(running, waiting, now_ms)
        lowest = min((request.rank for request in (*running, *waiting)), default=0)
        in_turn = sorted(waiting, key=lambda request: (-request.rank, *by_age(request)))
        for rank, group in groupby(in_turn, key=lambda request: request.rank):
            oldest_first = list(group)
            due = self._count_due(oldest_first, now_ms)
            for place, request in enumerate(oldest_first):
                is_late = request.user in crowding or self._is_late(request, now_ms)
                request.is_parked = is_late and rank == lowest and self._may_park(request)
                request.is_due, request.is_next = place < due, False
        if first_parked := next((c for c in in_turn if c.is_parked and not c.is_due), None):
            first_parked.is_next = True
        head = in_turn[0] if in_turn and in_turn[0].is_due else None
        if head is not self._head:
            self._head, self._head_since_ms = head, now_ms

    def victim(self, running: Collection[C], now_ms: float) -> C | None:
        """Only when the queue is stuck. One that is long, but moves, would only lose by it."""
        head = self._head
        is_stuck = now_ms - self._head_since_ms >= self._lead_ms
        if (
            head is None
            or head.awaits_fetch
            or not is_stuck
            or now_ms - head.ready_ms < self.bound_ms
        ):
            return None
        no_higher = (request for request in running if request.rank <= head.rank)
        return min(no_higher, key=lambda c: (c.rank, c.admitted_ms, c.arrival), default=None)

    def affords(self, running: Collection[C], offered: Collection[C], moment: Moment) -> Affords:
        """A request spares the replies of its own priority, and at any cost those of a higher."""
        if not self.target.token_ms:
            return lambda *_: True

        @cache
        def limits(rank: int) -> tuple[Affords, float]:
            peers, rivals = ([c for c in some if c.rank >= rank] for some in (running, offered))
            higher = (request for request in running if request.rank > rank)
            return self._among_peers(peers, rivals, moment), self._spare_ms(higher, moment.now_ms)

        def affords(request: Candidate, beside: Sequence[Candidate]) -> bool:
            among_peers, spare_ms = limits(request.rank)
            if spare_ms < math.inf and (
                _stall_ms(request, beside) > spare_ms
                or (self.keeps_pace and self._is_too_slow(request, beside, running, _STEP_SHARE))
            ):
                return False
            return among_peers(request, beside)

        return affords

    def _among_peers(
        self, running: Collection[C], offered: Collection[C], moment: Moment
    ) -> Affords:
        now_ms, spare_ms = moment.now_ms, self._spare_ms(running, moment.now_ms)
        began_ms = min((c.admitted_ms or 0 for c in running if c.output_tokens), default=now_ms)
        paused_ms = now_ms - max(moment.decoded_ms, began_ms)
        if paused_ms > _STEPS_OF_PREFILL * self.traffic.token_ms(demand_of(running)):
            return lambda *_: False
        someone_on_time = any(
            not self._is_late(c, now_ms) and (running or not c.awaits_fetch) for c in offered
        )

        def affords(request: Candidate, beside: Sequence[Candidate]) -> bool:
            if now_ms - request.ready_ms + request.cost_ms >= self.bound_ms:
                return True
            is_new = request not in running
            is_optional = self._is_late(request, now_ms) and not request.is_due
            if is_new and is_optional and someone_on_time:
                return False
            stall_ms = _stall_ms(request, beside)
            if not self.keeps_pace:
                # Prefill has at least half of the time, or one slow reply could empty the batch.
                return stall_ms <= max(spare_ms, now_ms - moment.prefilled_ms)
            share = _LATE_STEP_SHARE if is_optional else _STEP_SHARE
            if self._is_too_slow(request, beside, running, share):
                return False
            is_yielding = is_optional and (is_new or self._head is None)
            return stall_ms + is_yielding * _RESERVE * self.target.base_ms <= spare_ms

        return affords

    def _spare_ms(self, running: Iterable[Candidate], now_ms: float) -> float:
        """The longest pause that keeps on time every reply that still can be."""
        slacks = (self.target.slack_ms(c, now_ms) for c in running if c.output_tokens)
        return min((ms for ms in slacks if ms > -_GRACE * self.target.base_ms), default=math.inf)

    def _is_too_slow(
        self, request: Candidate, beside: Sequence[Candidate], running: Collection[C], share: float
    ) -> bool:
        """Whether a decode step with it would pass this share of the target."""
        if request in running or not (running or beside) or not self._may_park(request):
            return False
        batch = demand_of([*running, request, *(c for c in beside if c not in running)])
        return self.traffic.token_ms(batch) > share * self.target.token_ms

    def _crowding_users(
        self, running: Collection[C], waiting: Collection[C], now_ms: float
    ) -> set[int | None]:
        """Once a user has had to take the long wait, those with far more requests take it too."""
        counts = requests_by_user((*running, *waiting))
        if now_ms - self._lightest_parked[1] > self.bound_ms:
            self._lightest_parked = math.inf, now_ms
        parked = (counts[c.user] or 1 for c in waiting if c.is_parked)
        if (fewest := min(parked, default=math.inf)) <= self._lightest_parked[0]:
            self._lightest_parked = fewest, now_ms
        most = _CROWDING_RATIO * self._lightest_parked[0]
        return {user for user, count in counts.items() if count > most}

    @property
    def keeps_pace(self) -> bool:
        return self.engaged and self.gauge.can_keep_pace

    @property
    def _lead_ms(self) -> float:
        return min(max(self.traffic.reply_ms, self.target.base_ms), _MOST_LEAD * self.bound_ms)

    def _may_park(self, request: Candidate) -> bool:
        return self.engaged and request.context_tokens > self.traffic.light_tokens

    def _is_late(self, request: Candidate, now_ms: float) -> bool:
        if not self._may_park(request):
            return False
        slack_ms = self.target.slack_ms(request, now_ms) - request.cost_ms
        return request.is_parked or slack_ms < -_GRACE * self.target.base_ms

    def _count_due(self, oldest_first: Sequence[Candidate], now_ms: float) -> int:
        """How many must go first for all to start within the bound, if they went in turn."""
        due, turn_ms, lost = 0, self.traffic.turn_ms, self.gauge.lost_share
        start_ms = fetched_ms = now_ms + self._lead_ms
        for count, request in enumerate(oldest_first if self.bound_ms < math.inf else (), start=1):
            # A parked request is not matched again, so its price may be out of date.
            device_ms, store_ms = self.refill_ms(request.context_tokens) if lost else (0, 0)
            # The store works while the device serves those before.
            fetched_ms += max(request.fetch_ms, lost * store_ms)
            start_ms = max(start_ms, fetched_ms)
            start_ms += max(request.cost_ms - request.fetch_ms, lost * device_ms)
            if start_ms - request.ready_ms >= self.bound_ms:
                due = count
            start_ms += turn_ms
        return due


def _stall_ms(request: Candidate, beside: Sequence[Candidate]) -> float:
    return request.stall_ms + sum(other.stall_ms for other in beside)
