"""SGLang's own policies, one of which orders the queue whenever Coda does not."""

from __future__ import annotations

from collections.abc import Callable

from coda_sglang.config import CHOICES, POLICY_NAME
from coda_sglang.engine import compat
from coda_sglang.engine.contract import Queue, Ranker, Scheduler

FIRST_COME = "fcfs"


class Rankers:
    def __init__(self, scheduler: Scheduler, init_ranker: Callable[[Scheduler], None]) -> None:
        """`init_ranker` is SGLang's, and gives a scheduler the ranker of its `schedule_policy`."""
        self._scheduler = scheduler
        self._stock = {name: self._make(name, init_ranker) for name in _usable(scheduler)}
        # Even `fcfs` matches the waiting queue now and then, which Coda's frontier already does.
        self._idle = self._make(FIRST_COME, init_ranker)
        self._idle.calc_priority = _leave_as_it_is
        scheduler.schedule_policy = POLICY_NAME
        self.use(FIRST_COME)

    def usable(self, policy: str) -> str:
        return policy if policy in self._stock else FIRST_COME

    def use(self, policy: str | None) -> None:
        """Installs a policy's ranker. None installs one that keeps Coda's order."""
        compat.set_ranker(self._scheduler, self._idle if policy is None else self._stock[policy])

    def _make(self, policy: str, init_ranker: Callable[[Scheduler], None]) -> Ranker:
        self._scheduler.schedule_policy = policy
        init_ranker(self._scheduler)
        return compat.ranker_of(self._scheduler)


def _usable(scheduler: Scheduler) -> list[str]:
    """Only `fcfs` works without a prefix cache, and SGLang refuses `hrrn` with priorities."""
    names = [FIRST_COME] if scheduler.tree_cache.disable else CHOICES["fallback_policy"]
    return [name for name in names if name != "hrrn" or not scheduler.enable_priority_scheduling]


def _leave_as_it_is(queue: Queue, *_: object, **__: object) -> Queue:
    return queue
