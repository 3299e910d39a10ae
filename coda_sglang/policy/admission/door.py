"""The door: holds cold requests back until the worker has room for their sessions.

A request is cold if its session is new, or has lost its KV. Its prefill into a full cache evicts a
session that then comes back cold, so a worker that admits them all does little but prefill.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from coda_sglang.policy.admission.candidate import Candidate, State
from coda_sglang.policy.admission.rules import Rules
from coda_sglang.policy.admission.traffic import Demand, Traffic, demand_of
from coda_sglang.policy.sessions.table import SessionTable

# Keeping KV for as long as it takes to compute the whole cache costs as much as losing it. KV is
# kept for this many times as long, since a session that loses it must also wait at the door.
_HORIZON_BUCKETS = 3
# The device keeps working during a fetch, so only this share of a fetch's time is charged. At this
# share, the default budget runs out before due requests take all of the storage tier's time.
_FETCH_SHARE = 0.1


@dataclass
class Door:
    traffic: Traffic
    sessions: SessionTable
    # The capacity of the device and host tiers: in saved states (for a hybrid), and in tokens.
    capacity: Demand
    prefill_ms: Callable[[int], float]
    has_store: bool = False
    # The budget is a token bucket of prefill time. This much has been charged and not refilled.
    _spent_ms: float = 0.0
    # The bucket's size: the time that it takes to compute the whole cache.
    _bucket_ms: float = math.inf
    _refilled_ms: float = 0.0
    _last_busy_ms: float = -math.inf
    # The waiting requests that have passed the door, and each one's charge (infinite if exempt).
    _passed: dict[Candidate, float] = field(default_factory=dict)

    def is_cold(self, request: Candidate) -> bool:
        """A request that has passed the door, has run before or has been called is not cold."""
        return (
            request.price.missing_tokens > self.traffic.light_tokens
            and request not in self._passed
            and request.progress.admitted_ms is None
            and not request.fetch.is_called
        )

    def holds(self, request: Candidate) -> bool:
        """Whether the request must wait at the door.

        Storage keeps what the cache evicts, so with storage all requests pass while the budget
        lasts. After that fetches still pass, since the storage tier's own queue limits them.
        """
        has_budget = self._spent_ms < self._bucket_ms
        is_open = self.has_store and (has_budget or request.price.fetch_ms > 0)
        return not is_open and self.capacity.tokens > 0 and self.is_cold(request)

    def refill(
        self, rules: Rules, batch: Demand, waiting: Iterable[Candidate], now_ms: float
    ) -> None:
        traffic, share = self.traffic, rules.budget
        context = max(1, round(traffic.context_tokens))
        sessions = min(self.capacity.requests, self.capacity.tokens / context)
        self._bucket_ms = max(1.0, sessions * self.prefill_ms(context))
        held_ms = sum(now_ms - c.facts.ready_ms for c in waiting if self.is_cold(c))
        if rules.target.token_ms and held_ms < self._bucket_ms:
            # Waits at the door are short, so cold requests may use all of the target's slack.
            share = max(share, 1 - traffic.token_ms(batch) / rules.target.token_ms)
        self._spent_ms = max(0.0, self._spent_ms - share * (now_ms - self._refilled_ms))
        self._refilled_ms = now_ms
        if batch.requests:
            self._last_busy_ms = now_ms
        for request, charged_ms in list(self._passed.items()):
            if not (request.state.is_parked or request.state is State.QUEUED):
                del self._passed[request]
            elif _charge_ms(request) > charged_ms:
                # The fetch has failed, so the prefill that replaces it is charged too.
                self._spent_ms += _charge_ms(request) - charged_ms
                self._passed[request] = _charge_ms(request)

    def charge(self, request: Candidate, budget: float) -> bool:
        """Returns whether the budget covers the request, and charges it. Any balance is enough."""
        if budget >= 1:
            self._passed[request] = math.inf
        elif self._spent_ms < self._bucket_ms:
            self._passed[request] = _charge_ms(request)
            self._spent_ms += _charge_ms(request)
        return request in self._passed

    def try_pass(
        self,
        request: Candidate,
        rules: Rules,
        running: Collection[Candidate],
        waiting: Collection[Candidate],
        now_ms: float,
    ) -> bool:
        """Returns whether the request passes: the worker is idle, has room or has budget left."""
        has_been_empty = not running and now_ms - self._last_busy_ms >= rules.idle_after_ms
        is_idle = has_been_empty and all(map(self.is_cold, waiting))
        if is_idle or self._has_room(request, rules, (*running, *waiting), now_ms):
            self._passed[request] = math.inf
            return True
        # A budget of 1 is unlimited, so it is spent only on due requests.
        return rules.limits_waits and rules.budget < 1 and self.charge(request, rules.budget)

    def _has_room(
        self, request: Candidate, rules: Rules, present: Iterable[Candidate], now_ms: float
    ) -> bool:
        """Whether the request fits beside the resident requests and the sessions expected soon.

        Those of a lower priority do not count, since they are evicted first.
        """
        priority, horizon_ms = request.facts.priority, _HORIZON_BUCKETS * self._bucket_ms
        active = [c for c in present if c.facts.priority >= priority and not self.is_cold(c)]
        # If the residents already fill a batch, one more session adds a prefill and no output.
        if self.traffic.token_ms(demand_of(active)) > self.traffic.step_limit_ms(rules.target):
            return False
        residents = [c.facts.blocks for c in active]
        residents += (
            session.blocks
            for session, density in self.sessions.hit_densities(now_ms).items()
            if session.priority >= priority and density * horizon_ms > 1 and session.waits_on
        )
        blocks = set(request.facts.blocks).union(*residents)
        # Sessions grow, so room for one more mean context is left free.
        tokens = len(blocks) * self.sessions.block_tokens + self.traffic.context_tokens
        return len(residents) + 1 <= self.capacity.requests and tokens <= self.capacity.tokens


def _charge_ms(request: Candidate) -> float:
    return request.price.cost_ms - (1 - _FETCH_SHARE) * request.price.fetch_ms
