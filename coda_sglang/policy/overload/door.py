"""Holds cold requests back until the worker can take their sessions in.

A request is cold if its session is new, or has lost its KV. It loses only time by waiting, while a
resident one would come back cold. So when sessions outgrow the cache, the cold take the wait.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from coda_sglang.policy.admission.candidate import C, Candidate, by_age, by_priority_and_age
from coda_sglang.policy.admission.users import turns_of
from coda_sglang.policy.overload.gauge import Gauge
from coda_sglang.policy.overload.rules import Rules
from coda_sglang.policy.overload.traffic import Demand
from coda_sglang.policy.sessions.table import SessionTable

# A session that is let in stays for many turns and grows, and prefills stop its replies too. So the
# door opens only while a decode step takes no more than this share of the target.
_STEP_SHARE = 0.7
# Keeping KV for as long as it takes to compute the whole cache costs as much as losing it. It is
# kept for this many times that, since a session that has lost it must also wait here.
_HORIZON_REFILLS = 3


class _Resident(NamedTuple):
    priority: int
    context_tokens: int
    shared_tokens: int
    is_active: bool


class _Occupancy:
    """What residents take up, counted from the highest priority down to the one asked about."""

    def __init__(self, residents: Iterable[_Resident]) -> None:
        self.uncounted = sorted(residents)
        self.cache = self.batch = Demand()
        # Prefixes of one length are taken to be the same one, which the cache holds once.
        self._prefixes: set[int] = set()

    def count_down_to(self, priority: int) -> None:
        while self.uncounted and self.uncounted[-1].priority >= priority:
            self.add(self.uncounted.pop())

    def add(self, resident: _Resident) -> None:
        _, context, shared, is_active = resident
        self.cache = self.cache.plus(context - shared * (shared in self._prefixes))
        self._prefixes.add(shared)
        if is_active:
            self.batch = self.batch.plus(context)


@dataclass
class Door:
    gauge: Gauge
    sessions: SessionTable
    # What the device and the host tier hold, in a hybrid's states and in tokens.
    capacity: Demand
    prefill_ms: Callable[[int], float]
    # False with a store, which keeps what the cache evicts, and with no cache to protect.
    is_needed: bool = True
    # Prefill time that was charged to the budget, and has not been earned back.
    _spent_ms: float = 0.0
    _let_in: set[Candidate] = field(default_factory=set)
    _busy_ms: float = -math.inf

    @property
    def horizon_ms(self) -> float:
        """An idle session keeps its room while it is expected back within this time."""
        return _HORIZON_REFILLS * self._whole_cache_ms

    def is_cold(self, request: Candidate) -> bool:
        traffic = self.gauge.traffic
        is_missing = request.price.missing_tokens > traffic.light_tokens
        return is_missing and self.is_needed and traffic.has_sessions

    def holds(self, request: Candidate) -> bool:
        return (
            self.is_cold(request)
            and request.progress.admitted_ms is None
            and request not in self._let_in
            and not request.fetch.is_called
        )

    def earn(self, elapsed_ms: float, rules: Rules) -> None:
        self._spent_ms = max(0.0, self._spent_ms - elapsed_ms * rules.budget)

    def review(
        self,
        running: Collection[C],
        waiting: Collection[C],
        due_of: Callable[[Sequence[C]], list[C]],
        rules: Rules,
        now_ms: float,
    ) -> list[C]:
        """Lets in whom it can, and returns the rest."""
        self._let_in.intersection_update(waiting)
        cold = sorted(filter(self.holds, waiting), key=by_priority_and_age)
        if running or len(cold) < len(waiting):
            self._busy_ms = now_ms
        if not cold:
            return []
        for request in due_of(cold):
            if not (rules.is_firm or self._charge(request, rules)):
                break
            self._let_in.add(request)
        inside = [c for c in (*running, *waiting) if not self.holds(c)]
        occupancy = _Occupancy([*map(_resident, inside), *self._back_soon(now_ms)])
        entering = max((request.facts.priority for request in self._let_in), default=-math.inf)
        for request in _in_turn(list(filter(self.holds, cold)), inside, rules, now_ms):
            # The line enters one at a time, so that the worker's load shows each one's effect.
            if request.state.is_parked and entering >= request.facts.priority:
                break
            occupancy.count_down_to(request.facts.priority)
            occupancy.add(_resident(request))
            # Near capacity, budget that nobody at the bound needs spares a newcomer the wait.
            may_pay = not (request.state.is_parked or rules.is_firm)
            can_take = self._can_take(occupancy, rules, now_ms)
            if not (can_take or (may_pay and self._charge(request, rules))):
                break
            self._let_in.add(request)
            entering = max(entering, request.facts.priority)
        return [request for request in cold if request not in self._let_in]

    @property
    def _whole_cache_ms(self) -> float:
        context = max(1, round(self.gauge.traffic.context_tokens))
        sessions = min(self.capacity.requests, self.capacity.tokens / context)
        return max(1.0, sessions * self.prefill_ms(context))

    def _can_take(self, occupancy: _Occupancy, rules: Rules, now_ms: float) -> bool:
        if occupancy.batch.requests == 1 and now_ms - self._busy_ms >= rules.idle_after_ms:
            # The worker has nothing else to do, so computing KV is free.
            return True
        if any(held > most for held, most in zip(occupancy.cache, self.capacity, strict=True)):
            return False
        if not (rules.target.token_ms and self.gauge.can_keep_pace):
            return True
        # The recent batches had lower priorities in them too, which do not count against this one.
        recent_ms = 0.0 if occupancy.uncounted else self.gauge.recent_token_ms
        token_ms = max(self.gauge.traffic.token_ms(occupancy.batch), recent_ms)
        return token_ms <= _STEP_SHARE * rules.target.token_ms

    def _charge(self, request: Candidate, rules: Rules) -> bool:
        """Only so much can be saved up. The last of it pays for one request, however large."""
        if self._spent_ms >= rules.budget * self._whole_cache_ms:
            return False
        self._spent_ms += request.price.cost_ms
        return True

    def _back_soon(self, now_ms: float) -> list[_Resident]:
        horizon_ms = self.horizon_ms
        return [
            _Resident(session.priority, len(session.tokens), session.shared_tokens, is_active=False)
            for session, density in self.sessions.hit_densities(now_ms).items()
            if density * horizon_ms > 1 and session.shared_tokens is not None
        ]


def _in_turn(cold: list[C], inside: Collection[C], rules: Rules, now_ms: float) -> list[C]:
    """Cheap requests go sooner, as room then serves more sessions. Age counts for more than cost:
    one that costs four times as much waits about twice as long."""

    def precedence(request: Candidate) -> tuple[float, ...]:
        waited = 1 + (now_ms - request.facts.ready_ms) / rules.bound_ms
        return request.price.cost_ms / waited**2, *by_age(request)

    turns = turns_of(inside, cold, lambda some: sorted(some, key=precedence))
    return sorted(cold, key=lambda c: (-c.facts.priority, turns.get(c, 0), precedence(c)))


def _resident(request: Candidate) -> _Resident:
    return _Resident(
        request.facts.priority,
        request.facts.context_tokens,
        request.price.shared_tokens,
        is_active=True,
    )
