"""How many sessions a policy carries on one hardware choice, and what follows from that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

import msgspec

from coda_sglang.bench.results import Run
from coda_sglang.config import POLICY_NAME
from coda_sglang.errors import BenchError

# Smaller gains than these are within the noise of a few seeds, or not worth a purchase.
_CLEAR_GAIN, _WORTH_BUYING = 1.1, 1.15


class Goal(msgspec.Struct, frozen=True, kw_only=True):
    on_time: float = 0.9
    max_wait_s: float = 300.0

    def __post_init__(self) -> None:
        if not 0 < self.on_time <= 1:
            raise BenchError(f"--on-time is a share above 0 and up to 1, not {self.on_time}")
        if not 1 <= self.max_wait_s <= 86_400:
            raise BenchError(f"--max-wait-s must be from 1 to 86,400, not {self.max_wait_s}")

    def __str__(self) -> str:
        return f"{self.on_time * 100:g}% of requests on time and no wait over {self.max_wait_s:g} s"

    def is_met(self, runs: Sequence[Run]) -> bool:
        """`runs` are one load's seeds."""
        return (
            fmean(map(_share, runs)) >= self.on_time and max(map(_wait_s, runs)) <= self.max_wait_s
        )


class Capacity(msgspec.Struct, frozen=True, kw_only=True):
    """A range is the lowest and the highest seed's."""

    policy: str
    # The most that met the goal. At 0, the other figures are of the lightest load that was run.
    sessions: int
    sessions_range: tuple[int, int]
    # The lightest load above that which did not, if one was run.
    fails_at: int | None
    slo_share: float
    slo_share_range: tuple[float, float]
    ttft_max_s: float
    ttft_max_s_range: tuple[float, float]
    output_tps: float
    output_tps_range: tuple[float, float]
    timing: str

    @property
    def is_coda(self) -> bool:
        return self.policy.partition(":")[0] == POLICY_NAME


class PlanSummary(msgspec.Struct, frozen=True, kw_only=True):
    """What a report takes from a plan file."""

    goal: Goal
    verdict: str
    launch: str
    notes: list[str]


def _share(run: Run) -> float:
    # With no request in the window, nobody was late.
    return 1.0 if run.metrics.slo_share is None else run.metrics.slo_share


def _wait_s(run: Run) -> float:
    return run.metrics.ttft_max_s or 0.0


def _most(runs: Iterable[Run], goal: Goal) -> tuple[int, dict[int, list[Run]]]:
    loads = defaultdict(list)
    for run in runs:
        loads[run.load.sessions or 0].append(run)
    return max((load for load in loads if goal.is_met(loads[load])), default=0), loads


def capacity_of(policy: str, runs: Sequence[Run], goal: Goal) -> Capacity:
    sessions, loads = _most(runs, goal)
    seeds = {run.workload.seed for run in runs}
    by_seed = [_most((r for r in runs if r.workload.seed == seed), goal)[0] for seed in seeds]
    shown = loads[sessions or min(loads)]
    shares, waits_s = list(map(_share, shown)), list(map(_wait_s, shown))
    outputs = [run.metrics.output_tps for run in shown]
    return Capacity(
        policy=policy,
        sessions=sessions,
        sessions_range=(min(by_seed), max(by_seed)),
        fails_at=min((load for load in loads if load > sessions), default=None),
        slo_share=fmean(shares),
        slo_share_range=(min(shares), max(shares)),
        ttft_max_s=max(waits_s),
        ttft_max_s_range=(min(waits_s), max(waits_s)),
        output_tps=fmean(outputs),
        output_tps_range=(min(outputs), max(outputs)),
        timing=shown[0].labels.timing,
    )


def best_of(capacities: Sequence[Capacity]) -> Capacity:
    """Coda has to be clearly ahead."""
    return max(
        capacities, key=lambda c: (c.sessions / (_CLEAR_GAIN if c.is_coda else 1), -c.is_coda)
    )


def recommended(choices: dict[str, list[Capacity]]) -> str:
    """Of hardware choices, cheapest first, the first that no dearer one clearly beats."""
    most = max(best_of(capacities).sessions for capacities in choices.values())
    return next(n for n, c in choices.items() if best_of(c).sessions * _WORTH_BUYING >= most)


def verdict(choices: dict[str, list[Capacity]]) -> str:
    name, cheapest = recommended(choices), next(iter(choices))
    best = best_of(choices[name])
    if not best.sessions:
        return "No load that was run meets the target; loosen it, or try faster hardware."
    where = f" with {name}" * bool(name)
    count = (
        "at least " * (best.fails_at is None)
        + f"{best.sessions} session"
        + "s" * (best.sessions > 1)
    )
    rivals = [c for c in choices[name] if c.is_coda != best.is_coda]
    rival = max(rivals, key=lambda c: c.sessions, default=None)
    if rival is None:
        text = f"{best.policy} carries {count}{where}."
    elif best.is_coda:
        text = f"Coda carries {count}{where}, against {rival.sessions} for {rival.policy}."
    else:
        text = f"Coda won't help you: {best.policy} carries {count}{where}; Coda, {rival.sessions}."
    if name != cheapest:
        text += (
            f" Buy the memory: with {cheapest}, the most is {best_of(choices[cheapest]).sessions}."
        )
    elif len(choices) > 1:
        text += " More memory would add little."
    return text
