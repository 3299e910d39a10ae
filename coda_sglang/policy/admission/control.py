"""Overload control: when not all can start, the longest tasks wait. This is not in the paper."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from coda_sglang.policy.admission.batch import ProjectedBatch
from coda_sglang.policy.admission.candidate import C, Candidate, State, by_age
from coda_sglang.policy.admission.door import Door
from coda_sglang.policy.admission.order import TieredAging, UserRanks
from coda_sglang.policy.admission.rules import Rules, Target
from coda_sglang.policy.admission.traffic import demand_of


@dataclass
class Control:
    rules: Rules
    door: Door
    is_on = True

    def due(self, waiting: Collection[C], running: Collection[C], now_ms: float) -> set[C]:
        """Returns the requests that are near the bound. A cold one counts only if budget remains.

        This also refills the budget, and charges it for those cold requests.
        """
        rules, door = self.rules, self.door
        door.refill(rules, demand_of(running), waiting, now_ms)
        since_ms = now_ms - rules.due_after_ms
        bounded = (c for c in waiting if self.door.traffic.has_sessions or c.progress.was_parked)
        oldest = (c for c in bounded if c.facts.ready_ms <= since_ms)
        return {
            request
            for request in sorted(oldest, key=lambda c: (-c.facts.priority, by_age(c)))
            if not door.is_cold(request) or door.charge(request, rules.budget)
        }

    def review(
        self,
        reviewed: Collection[C],
        order: TieredAging,
        running: Collection[C],
        waiting: Collection[C],
        now_ms: float,
    ) -> dict[C, State]:
        """Returns the new state of each request in `reviewed`, which is a subset of `waiting`."""
        states = dict.fromkeys(reviewed, State.QUEUED)
        traffic, door, target = self.door.traffic, self.door, self.rules.target
        if not (reviewed and traffic.has_sessions):
            # One-shot requests have no cache to protect, and no task is longer than another.
            return states
        user_ranks = order.user_ranks(running, reviewed, now_ms)
        limit_ms = self._limit_ms(order, running, waiting, now_ms)
        batch = ProjectedBatch(order, traffic, limit_ms, running)
        # Once the batch is full, requests with a higher group key than this are parked.
        last_group: tuple[float, ...] = (math.inf,)
        is_door_shut, fetches_ms = False, 0.0
        for request in self.in_order(reviewed, order, user_ranks, now_ms):
            facts, price = request.facts, request.price
            group = order.group_key(request, now_ms, user_ranks)
            if request.fetch.is_called or facts.context_tokens <= traffic.light_tokens:
                continue
            is_held = door.holds(request)
            if group > last_group or (is_held and is_door_shut):
                states[request] = State.PARKED
            elif is_held and not door.try_pass(request, self.rules, running, waiting, now_ms):
                states[request], is_door_shut = State.NEXT, True
            elif price.fetch_ms and price.missing_tokens > traffic.light_tokens:
                # Storage serves one fetch at a time, so a long queue there would undo this order. A
                # fetch does not occupy the device, so the requests behind it may still start.
                if fetches_ms > target.base_ms and not price.is_loading:
                    states[request] = State.PARKED
                elif request.state.is_parked:
                    states[request] = State.NEXT
                fetches_ms += price.fetch_ms
            elif batch.is_too_slow_with(request):
                states[request], last_group = State.NEXT, ()
            elif batch.is_too_large_with(request):
                # This is an estimate, so SGLang is still offered the requests of this group.
                last_group = group
            else:
                batch.add(request)
        return states

    def _limit_ms(
        self, order: TieredAging, running: Collection[C], waiting: Collection[C], now_ms: float
    ) -> float:
        """Returns the step limit. It is lifted if all requests fit and one has waited W_max."""
        all_fit = self.door.traffic.fullness(demand_of([*running, *waiting])) <= 1
        if all_fit and any(now_ms - c.facts.ready_ms >= order.max_wait_ms for c in waiting):
            return math.inf
        return self.door.traffic.step_limit_ms(self.rules.target)

    def in_order(
        self, waiting: Iterable[C], order: TieredAging, user_ranks: UserRanks, now_ms: float
    ) -> list[C]:
        """Sorts the requests. Those at the door go by cost once any of them is past the bound.

        They are then late in any order, and short tasks first would get less output from each
        prefill, since a long task reuses its KV more often than a new one.
        """
        ordered = order.order(waiting, now_ms, user_ranks)
        held = dict.fromkeys(filter(self.holds, ordered))
        if all(now_ms - c.facts.ready_ms < self.rules.bound_ms for c in held):
            return ordered
        cheapest = iter(replace(order, task_unit_ms=math.inf).order(held, now_ms, user_ranks))
        return [next(cheapest) if request in held else request for request in ordered]

    def holds(self, request: Candidate) -> bool:
        return self.door.holds(request)

    def hit_densities(self, parked: Iterable[C]) -> dict[C, float]:
        """Values parked requests' KV above any idle session's, and the longest task's the lowest.

        Requests at the door are left out, so what remains of their KV is evicted first.
        """
        return {c: 1 + 1 / (1 + c.facts.task_ms) for c in parked if not self.holds(c)}


class NoControl:
    """Overload control switched off, as in the paper: no request is parked and no prefill paced."""

    is_on = False
    rules = Rules(Target(0.0, 0.0, 0.0), math.inf, budget=1.0)

    def due(self, *_: object) -> set[Any]:
        return set()

    def review(self, *_: object) -> dict[Any, Any]:
        return {}

    def in_order(
        self, waiting: Iterable[C], order: TieredAging, user_ranks: UserRanks, now_ms: float
    ) -> list[C]:
        return order.order(waiting, now_ms, user_ranks)

    def holds(self, _: object) -> bool:
        return False

    hit_densities = review


Overload = Control | NoControl
