"""Overload control by deadline. This is not in the paper.

With long contexts a larger batch adds little throughput and slows every token. So under overload,
requests that can still be on time go first, in batches that keep them so, and those that are late
whatever happens take the long wait, up to a bound.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from coda_sglang.policy.admission.candidate import C, Candidate, by_age
from coda_sglang.policy.admission.order import Order, TieredAging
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


@dataclass(frozen=True, slots=True)
class _CheapestFirst(TieredAging):
    """The bound takes the place of aging."""

    def is_overdue(self, candidate: Candidate, now_ms: float) -> bool:
        return candidate.is_due


@dataclass
class Pacing:
    target: Target
    bound_ms: float
    traffic: Traffic
    gauge: Gauge
    # What it costs to get back a context of this length that has left the host tier.
    refill_ms: Callable[[int], float]
    reason_off: None = None
    # The oldest request while it is due, and since when it has been so.
    _head: Candidate | None = None
    _head_since_ms: float = 0.0

    @property
    def engaged(self) -> bool:
        return self.gauge.engaged

    @property
    def average_load(self) -> float:
        return self.gauge.average_load

    def order(self, usual: Order) -> Order:
        is_for_throughput = self.engaged or not self.target.token_ms
        return _CheapestFirst(math.inf, math.inf) if is_for_throughput else usual

    def mark(self, running: Collection[C], waiting: Collection[C], moment: Moment) -> None:
        now_ms = moment.now_ms
        self.traffic.observe_sharing(demand_of(running), moment.held_tokens)
        self.gauge.update(demand_of((*running, *waiting)), now_ms)
        oldest_first = sorted(waiting, key=by_age)
        due = self._count_due(oldest_first, now_ms)
        for place, request in enumerate(oldest_first):
            request.is_parked = self._is_late(request, now_ms)
            request.is_due, request.is_next = place < due, False
        if first_parked := next((c for c in oldest_first[due:] if c.is_parked), None):
            first_parked.is_next = True
        head = oldest_first[0] if due else None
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
        return min(
            running, key=lambda request: (request.admitted_ms, request.arrival), default=None
        )

    def affords(self, running: Collection[C], offered: Collection[C], moment: Moment) -> Affords:
        now_ms, target, batch = moment.now_ms, self.target, demand_of(running)
        if not target.token_ms:
            return lambda *_: True
        replies = [request for request in running if request.output_tokens]
        slacks = (target.slack_ms(request, now_ms) for request in replies)
        spare_ms = min((ms for ms in slacks if ms > -_GRACE * target.base_ms), default=math.inf)
        paused_ms = now_ms - max(
            moment.decoded_ms, min((c.admitted_ms or 0 for c in replies), default=now_ms)
        )
        needs_a_step = paused_ms > _STEPS_OF_PREFILL * self.traffic.token_ms(batch)
        keeps_pace, light_tokens = (
            self.engaged and self.gauge.can_keep_pace,
            self.traffic.light_tokens,
        )
        someone_on_time = any(
            not self._is_late(c, now_ms) and (running or not c.awaits_fetch) for c in offered
        )

        def affords(request: Candidate, beside: Sequence[Candidate]) -> bool:
            if needs_a_step:
                return False
            if now_ms - request.ready_ms + request.cost_ms >= self.bound_ms:
                return True
            is_new = request not in running
            is_optional = self._is_late(request, now_ms) and not request.is_due
            if is_new and is_optional and someone_on_time:
                return False
            stall_ms = request.stall_ms + sum(other.stall_ms for other in beside)
            if not keeps_pace:
                # Prefill has at least half of the time, or one slow reply could empty the batch.
                return stall_ms <= max(spare_ms, now_ms - moment.prefilled_ms)
            if is_new and (running or beside) and request.context_tokens > light_tokens:
                joining = demand_of([request, *(c for c in beside if c not in running)])
                share = _LATE_STEP_SHARE if is_optional else _STEP_SHARE
                if (
                    self.traffic.token_ms(batch.plus(joining.tokens, joining.requests))
                    > share * target.token_ms
                ):
                    return False
            is_yielding = is_optional and (is_new or self._head is None)
            return stall_ms + is_yielding * _RESERVE * target.base_ms <= spare_ms

        return affords

    @property
    def _lead_ms(self) -> float:
        return min(max(self.traffic.reply_ms, self.target.base_ms), _MOST_LEAD * self.bound_ms)

    def _is_late(self, request: Candidate, now_ms: float) -> bool:
        if not self.engaged or request.context_tokens <= self.traffic.light_tokens:
            return False
        slack_ms = self.target.slack_ms(request, now_ms) - request.cost_ms
        return request.is_parked or slack_ms < -_GRACE * self.target.base_ms

    def _count_due(self, oldest_first: Sequence[Candidate], now_ms: float) -> int:
        """How many must go first for all to start within the bound, if they went in turn."""
        due, turn_ms, lost = 0, self.traffic.turn_ms, self.gauge.lost_share
        start_ms = now_ms + self._lead_ms
        for count, request in enumerate(oldest_first if self.bound_ms < math.inf else (), start=1):
            # A parked request is not matched again, so its price may be out of date.
            start_ms += max(request.cost_ms, lost and lost * self.refill_ms(request.context_tokens))
            if start_ms - request.ready_ms >= self.bound_ms:
                due = count
            start_ms += turn_ms
        return due
