"""How many sessions a policy carries on one hardware choice, with a confidence interval."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import msgspec

from coda_sglang.config import POLICY_NAME
from coda_sglang.errors import CommandError
from coda_sglang.lab.load.results import Run
from coda_sglang.lab.load.tasks import judged_tasks
from coda_sglang.lab.plan.search import AGING, MAX_RUNNING
from coda_sglang.lab.simulate.hardware.setup import server_keywords

# Late tasks come in bursts, so the standard error of their share is estimated from its spread
# between this many parts of each run. With so few parts, a 95% interval is 2.3 standard errors.
_PARTS, _STANDARD_ERRORS = 5, 2.3


class Goal(msgspec.Struct, frozen=True, kw_only=True):
    """What a load must meet to be carried. The methods take the runs of one load, one a seed."""

    on_time: float = 0.9
    max_wait_s: float | None = None
    # What `on_time` is a share of. Only a plan of an earlier release counts "requests".
    of: str = "tasks"

    def __post_init__(self) -> None:
        if not 0 < self.on_time <= 1:
            raise CommandError(f"--on-time is a share above 0 and up to 1, not {self.on_time}")
        if self.max_wait_s is not None and not 1 <= self.max_wait_s <= 86_400:
            raise CommandError(f"--max-wait-s must be from 1 to 86,400, not {self.max_wait_s}")

    def __str__(self) -> str:
        wait = f" and no wait over {self.max_wait_s:g} s" if self.max_wait_s else ""
        return f"{self.on_time * 100:g}% of {self.of} on time{wait}"

    def is_met(self, runs: Sequence[Run], margin: float = 0.0) -> bool:
        waits_are_short = max(map(_wait_s, runs)) <= (self.max_wait_s or math.inf)
        return waits_are_short and fmean(map(_share, runs)) - margin >= self.on_time

    def is_surely_met(self, runs: Sequence[Run]) -> bool:
        return self.is_met(runs, share_margin(runs))

    def is_surely_missed(self, runs: Sequence[Run]) -> bool:
        is_slow = min(map(_wait_s, runs)) > (self.max_wait_s or math.inf)
        return is_slow or fmean(map(_share, runs)) + share_margin(runs) < self.on_time


class Variant(msgspec.Struct, frozen=True, kw_only=True):
    """A policy, with the flags that a plan tries it with."""

    policy: str
    # SGLang's --hicache-write-policy, if it is not the default.
    write_policy: str | None = None
    # SGLang's --shortest-prefill-aging-factor.
    aging_factor: float = 0.0
    # SGLang's --max-running-requests, if the plan chose it.
    max_running_requests: int | None = None

    @property
    def name(self) -> str:
        name = self.policy + " with aging" * bool(self.aging_factor)
        cap = self.max_running_requests and f"at most {self.max_running_requests} running"
        writing = self.write_policy and self.write_policy.replace("_", "-")
        return ", ".join(part for part in (name, cap, writing) if part)


def variant_fields(policy: str) -> dict[str, Any]:
    """Returns a `Variant`'s fields, for a policy that is written as `name[:keyword=value]...`."""
    keywords = server_keywords(policy)
    return {
        "policy": keywords["schedule_policy"],
        "write_policy": keywords.get("hicache_write_policy"),
        "aging_factor": keywords.get(AGING, 0.0),
        "max_running_requests": keywords.get(MAX_RUNNING),
    }


class Capacity(Variant, frozen=True, kw_only=True):
    """One policy's capacity. Each `*_range` field has the lowest and the highest seed's value."""

    # The heaviest load that met the goal. If 0, the other figures are for the lightest load run.
    sessions: int
    sessions_range: tuple[int, int]
    # The range in which the true capacity probably lies: from the heaviest load that met the goal
    # by more than the margin of error (or 0), to the lightest that missed it by as much (or None).
    sessions_interval: tuple[int, int | None] = (0, None)
    # The lightest load above `sessions` that was run, and so missed the goal.
    fails_at: int | None
    task_slo_share: float | None = None
    slo_share: float
    slo_share_range: tuple[float, float]
    ttft_max_s: float
    ttft_max_s_range: tuple[float, float]
    output_tps: float
    output_tps_range: tuple[float, float]
    timing: str

    @property
    def is_coda(self) -> bool:
        return self.policy.partition(" ")[0] == POLICY_NAME

    @property
    def interval(self) -> str:
        low, high = self.sessions_interval
        if high is None:
            return f"{low} or more" if low else "not known"
        return f"{low} to {high}"

    def is_surely_above(self, other: Capacity) -> bool:
        return self.sessions_interval[0] >= (other.sessions_interval[1] or math.inf)


def share_margin(runs: Sequence[Run]) -> float:
    """Returns the margin of error of the share of tasks on time, at 95% confidence."""
    parts: defaultdict[tuple[int, int], list[bool]] = defaultdict(list)
    for number, run in enumerate(runs):
        for task in judged_tasks(run.records, run.window, run.slo):
            since_s = task.requests[-1].end_s - run.window.window_start_s
            part = min(int(_PARTS * since_s / (run.window.length_s or 1)), _PARTS - 1)
            parts[number, part].append(not task.is_late(run.slo))
    if len(parts) < 2:
        return 1.0
    tasks = sum(map(len, parts.values()))
    share = sum(map(sum, parts.values())) / tasks
    squares = sum((sum(part) - share * len(part)) ** 2 for part in parts.values())
    error = math.sqrt(squares * len(parts) / (len(parts) - 1)) / tasks
    # The parts may agree by chance, so the error is at least that of independent tasks.
    least_error = math.sqrt(max(share * (1 - share), 1 / tasks) / tasks)
    return _STANDARD_ERRORS * max(error, least_error)


def _share(run: Run) -> float:
    # With no task in the window, none was late.
    return 1.0 if run.metrics.task_slo_share is None else run.metrics.task_slo_share


def _wait_s(run: Run) -> float:
    return run.metrics.ttft_max_s or 0.0


def _heaviest_met(runs: Iterable[Run], goal: Goal) -> tuple[int, dict[int, list[Run]]]:
    loads = defaultdict(list)
    for run in runs:
        loads[run.load.sessions or 0].append(run)
    return max((load for load in loads if goal.is_met(loads[load])), default=0), loads


def capacity_of(policy: str, runs: Sequence[Run], goal: Goal) -> Capacity:
    sessions, loads = _heaviest_met(runs, goal)
    seeds = {run.workload.seed for run in runs}
    by_seed = [
        _heaviest_met((r for r in runs if r.workload.seed == seed), goal)[0] for seed in seeds
    ]
    # A load cannot be the lower bound if a lighter load missed the goal.
    first_miss = min((load for load in loads if not goal.is_met(loads[load])), default=math.inf)
    sure = (load for load in loads if load < first_miss and goal.is_surely_met(loads[load]))
    missed = (load for load in loads if load > sessions and goal.is_surely_missed(loads[load]))
    shown = loads[sessions or min(loads)]
    shares = [1.0 if run.metrics.slo_share is None else run.metrics.slo_share for run in shown]
    waits_s = list(map(_wait_s, shown))
    outputs = [run.metrics.output_tps for run in shown]
    return Capacity(
        policy=policy,
        sessions=sessions,
        sessions_range=(min(by_seed), max(by_seed)),
        sessions_interval=(max(sure, default=0), min(missed, default=None)),
        fails_at=min((load for load in loads if load > sessions), default=None),
        task_slo_share=fmean(map(_share, shown)),
        slo_share=fmean(shares),
        slo_share_range=(min(shares), max(shares)),
        ttft_max_s=max(waits_s),
        ttft_max_s_range=(min(waits_s), max(waits_s)),
        output_tps=fmean(outputs),
        output_tps_range=(min(outputs), max(outputs)),
        timing=shown[0].labels.timing,
    )
