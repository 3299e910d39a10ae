"""Finds the most sessions that meet a goal, in few runs."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from statistics import fmean
from typing import NamedTuple

from coda_sglang.bench.scenario import Load, Slo, WorkloadOptions
from coda_sglang.engine.offline.sim.setup import Hardware, System
from coda_sglang.traces.trace import Session

MOST_SESSIONS = 2_000
STOCK_POLICIES = ("fcfs", "shortest-prefill-first", "lpm")
_STRIDE, _RESOLUTION = 1.25, 1.08
# The share of its time that a worker can be busy before queues make requests late.
_UTILISATION = 0.7
DURATION_S, _WARMUP_S, _RAMP_S = 1500.0, 400.0, 100.0
# Simulating takes a few milliseconds for each request, however small it is.
_MOST_REQUESTS, _LEAST_DURATION_S = 10_000, 30.0

# It yields a policy and a load to run, and is sent whether that met the goal.
Search = Generator[tuple[str, int], bool, int]


class Guess(NamedTuple):
    sessions: int
    # From one of a session's requests to its next.
    cycle_s: float


def first_guess(
    sessions: Sequence[Session],
    workload: WorkloadOptions,
    system: System,
    hardware: Hardware,
    slo: Slo,
) -> Guess:
    """Little's law: sessions are requests a second, times the time from one to a session's next."""
    rounds = [round_ for session in sessions for round_ in session.rounds]
    context, timing = math.ceil(fmean(r.prompt_len for r in rounds)) or 1, hardware.timing
    batches = range(1, min(256, system.device_tokens // context) + 1)
    batch = max(
        (n for n in batches if timing.decode_ms([context] * n) <= slo.slo_token_ms), default=1
    )
    reply_s = fmean(r.output_len for r in rounds) * timing.decode_ms([context] * batch) / 1e3
    prefill_s = timing.prefill_ms([1 + round(fmean(r.input_len for r in rounds))], [context]) / 1e3
    gap_s = sum(min(r.gap_s, workload.max_gap_s) for s in sessions for r in s.rounds[:-1]) / len(
        rounds
    )
    per_second = _UTILISATION / (prefill_s + reply_s / batch)
    cycle_s = gap_s + prefill_s + reply_s
    return Guess(max(1, min(round(per_second * cycle_s), MOST_SESSIONS)), cycle_s)


def load_for(sessions: int, cycle_s: float, duration_s: float | None, max_wait_s: float) -> Load:
    """Unless `duration_s` is given, traffic of very many small requests gets shorter runs."""
    share = 1.0
    if duration_s is None:
        requests = sessions * (_WARMUP_S + DURATION_S) / cycle_s
        share = min(1.0, max(_MOST_REQUESTS / requests, _LEAST_DURATION_S / DURATION_S))
        duration_s = float(round(share * DURATION_S))
    return Load(
        sessions=sessions,
        steady=True,
        warmup_s=share * _WARMUP_S,
        ramp_s=share * _RAMP_S,
        duration_s=duration_s,
        timeout_s=max(600.0, 2 * max_wait_s),
    )


def search_policies(coda: str, guess: int) -> Search:
    """Each policy starts from the last one's answer. A stock one must beat it to be searched."""
    most = yield from _search(STOCK_POLICIES[0], guess)
    for policy in STOCK_POLICIES[1:]:
        if (more := _just_over(most)) <= MOST_SESSIONS and (yield policy, more):
            most = yield from _search(policy, math.ceil(more * _STRIDE), passed=more)
    return (yield from _search(coda, math.ceil(max(1, most) * _STRIDE)))


def _just_over(sessions: int) -> int:
    return max(sessions + 1, math.floor(sessions * _RESOLUTION))


def _search(policy: str, load: int, passed: int = 0) -> Search:
    failed, stride = MOST_SESSIONS + 1, _STRIDE
    while failed > _just_over(passed) and passed < MOST_SESSIONS:
        load = max(passed + 1, min(load, failed - 1))
        passed, failed = (load, failed) if (yield policy, load) else (passed, load)
        if passed and failed <= MOST_SESSIONS:
            load = round(math.sqrt(passed * failed))
        else:
            load, stride = round(passed * stride if passed else failed / stride), stride**1.5
    return passed
