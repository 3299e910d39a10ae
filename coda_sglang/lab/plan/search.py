"""Finds the most sessions that meet a goal, and the flags that carry them, in few runs."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from statistics import fmean
from typing import NamedTuple

from coda_sglang.lab.load.scenario import TIMEOUT_S, Load, Slo, WorkloadOptions
from coda_sglang.lab.simulate.hardware.setup import TOKEN_WEIGHTS, Hardware, System
from coda_sglang.lab.traces.trace import Session

MOST_SESSIONS = 2_000
AGING = "shortest_prefill_aging_factor"
MAX_RUNNING = "max_running_requests"
SHORTEST = "shortest-prefill-first"
STOCK_POLICIES = "fcfs", SHORTEST, "lpm", "hrrn", "uniboost", f"{SHORTEST}:{AGING}=0.1"
# A policy suffix. Under write-back the device and host caches hold different KV, so they add up.
WRITE_BACK = ":hicache_write_policy=write_back"
_STRIDE, _RESOLUTION = 1.25, 1.08
# About how many loads one policy's search takes.
_PROBES = 4
# The share of its time that a worker can be busy before queues make requests late.
_UTILISATION = 0.7
DURATION_S, _WARMUP_S, _RAMP_S = 1500.0, 400.0, 100.0
# Simulating takes a few milliseconds for each of the scheduler's steps, however small it is.
_MOST_STEPS, _LEAST_DURATION_S = 9_000, 30.0


class Probe(NamedTuple):
    policy: str
    sessions: int
    # About how many probes will follow this one.
    later: int


# A search yields probes, is sent whether each met the goal, and returns a policy and its capacity.
Search = Generator[Probe, bool, tuple[str, int]]


class Estimate(NamedTuple):
    sessions: int
    # The mean time from one request of a session to its next.
    cycle_s: float
    # The time of one simulated decode step.
    step_s: float = math.inf
    # The largest batch of average contexts that fits on the GPUs and meets the target.
    batch: int = 1

    @property
    def capped_policies(self) -> list[str]:
        """The second cap leaves about half of the GPUs' cache, or more, to idle sessions."""
        return [capped(cap) for cap in (self.batch, self.batch // 2) if cap]


def capped(max_running: int) -> str:
    """Under this policy cold requests wait for a free slot, so they push out less cached KV."""
    return f"{SHORTEST}:{MAX_RUNNING}={max_running}"


def estimate_capacity(
    sessions: Sequence[Session],
    workload: WorkloadOptions,
    system: System,
    hardware: Hardware,
    slo: Slo,
) -> Estimate:
    """Estimates capacity by Little's law: requests a second, times a session's time per request."""
    rounds = [round_ for session in sessions for round_ in session.rounds]
    context, timing = math.ceil(fmean(r.prompt_len for r in rounds)) or 1, hardware.timing
    batches = range(1, min(system.max_running or 256, system.device_tokens // context) + 1)
    batch = max(
        (n for n in batches if timing.decode_ms([context] * n) <= slo.slo_token_ms), default=1
    )
    reply_s = fmean(r.output_len for r in rounds) * timing.decode_ms([context] * batch) / 1e3
    prefill_s = timing.prefill_ms([1 + round(fmean(r.input_len for r in rounds))], [context]) / 1e3
    gaps_s = (min(r.gap_s, workload.max_gap_s) for s in sessions for r in s.rounds[:-1])
    gap_s = sum(gaps_s) / len(rounds)
    per_second = _UTILISATION / (prefill_s + reply_s / batch)
    cycle_s = gap_s + prefill_s + reply_s
    step_s = TOKEN_WEIGHTS[system.mode] * timing.decode_ms([context] * math.ceil(batch / 2)) / 1e3
    count = max(1, min(round(per_second * cycle_s), MOST_SESSIONS))
    return Estimate(count, cycle_s, step_s, batch)


def load_for(
    sessions: int, estimate: Estimate, duration_s: float | None, max_wait_s: float | None
) -> Load:
    """Returns a probe's load. Without `duration_s`, a run of too many steps is shortened."""
    share = 1.0
    if duration_s is None:
        steps = (_WARMUP_S + DURATION_S) * (sessions / estimate.cycle_s + 1 / estimate.step_s)
        share = min(1.0, max(_MOST_STEPS / steps, _LEAST_DURATION_S / DURATION_S))
        duration_s = float(round(share * DURATION_S))
    return Load(
        sessions=sessions,
        steady=True,
        warmup_s=share * _WARMUP_S,
        ramp_s=share * _RAMP_S,
        duration_s=duration_s,
        timeout_s=max(TIMEOUT_S, 2 * (max_wait_s or 0)),
    )


def search_policies(coda: str, estimate: Estimate, has_host_tier: bool, later: int = 0) -> Search:
    """Searches the stock policies and then Coda, each starting from the best result so far."""
    first, *others = *STOCK_POLICIES, *estimate.capped_policies
    later += has_host_tier
    after_first = later + _PROBES + len(others)
    best = yield from search_load(first, estimate.sessions, after_first + has_host_tier)
    if has_host_tier:
        best = yield from _search_if_better(best, first + WRITE_BACK, after_first)
    write_suffix = best[0].removeprefix(first)
    for number, policy in enumerate(others, start=1):
        best = yield from _search_if_better(best, policy + write_suffix, after_first - number)
    best = yield from search_load(coda + write_suffix, math.ceil(max(1, best[1]) * _STRIDE), later)
    if has_host_tier:
        best = yield from _search_if_better(
            best, coda + ("" if write_suffix else WRITE_BACK), later - 1
        )
    return best


def _search_if_better(best: tuple[str, int], policy: str, later: int) -> Search:
    """Returns `best`, unless `policy` meets the goal at a heavier load and is then searched."""
    if (more := _just_over(best[1])) <= MOST_SESSIONS and (yield Probe(policy, more, later)):
        return (yield from search_load(policy, math.ceil(more * _STRIDE), later, passed=more))
    return best


def _just_over(sessions: int) -> int:
    return max(sessions + 1, math.floor(sessions * _RESOLUTION))


def search_load(policy: str, load: int, later: int = 0, passed: int = 0) -> Search:
    """Starts at `load`, and finds the most sessions that one policy carries."""
    failed, stride, left = MOST_SESSIONS + 1, _STRIDE, _PROBES
    while failed > _just_over(passed) and passed < MOST_SESSIONS:
        load, left = max(passed + 1, min(load, failed - 1)), max(0, left - 1)
        is_met = yield Probe(policy, load, later + left)
        passed, failed = (load, failed) if is_met else (passed, load)
        if passed and failed <= MOST_SESSIONS:
            load = round(math.sqrt(passed * failed))
        else:
            load, stride = round(passed * stride if passed else failed / stride), stride**1.5
    return policy, passed
