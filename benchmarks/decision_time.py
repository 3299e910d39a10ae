"""Times admission in SGLang's real scheduler, under Coda and under stock policies.

    python benchmarks/decision_time.py

Each waiting request has a 100K-token prompt, of which 99K are cached in host memory. The model is
never run, so the figures are the scheduler's own CPU time. Coda's clock moves on by a GPU's step
time at each step, so that its periodic work is counted as often as it would be done.
"""

from __future__ import annotations

import multiprocessing
import statistics
import time
from array import array
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

from coda_sglang.policy.admission.control import NoControl
from coda_sglang.policy.sessions.table import MAX_SESSIONS, SessionTable

HISTORIES, HISTORY_TOKENS, NEW_TOKENS = 64, 99_000, 1_000
POOL_TOKENS, CONVERSATIONS = 370_000, 320
DECISIONS, STEPS, STEP_S = 40, 1_500, 0.02
# Policies take turns, so that a slow spell of the machine does not land on one of them.
ROUNDS = 3


class Bench:
    def __init__(self, policy: str) -> None:
        from coda_sglang.engine.scheduler.clock import CLOCK
        from coda_sglang.lab.simulate.engine.embedded import EmbeddedScheduler

        self.now_s = 0.0
        CLOCK.read_seconds = lambda: self.now_s
        self.rng = np.random.default_rng(0)
        self.server = EmbeddedScheduler(
            lambda batch: [20] * len(batch.reqs),
            context_length=POOL_TOKENS,
            schedule_policy=policy,
            max_total_tokens=POOL_TOKENS,
            max_running_requests=16,
            chunked_prefill_size=8192,
            enable_hierarchical_cache=True,
            hicache_ratio=20.0,
        )
        self.scheduler = self.server.scheduler
        self.histories = [self.tokens(HISTORY_TOKENS) for _ in range(HISTORIES)]
        for number, history in enumerate(self.histories):
            self.server.submit(f"history{number}.", history, 1)
            self.steps(20)

    def tokens(self, count: int) -> array[int]:
        return array("q", self.rng.integers(32, 1000, count).tobytes())

    def steps(self, count: int) -> float:
        """Returns the mean milliseconds of a step."""
        step = Stopwatch(self.server.step)
        for _ in range(count):
            self.now_s += STEP_S
            step()
        return step.ms / count

    def queue_up_to(self, waiting: int) -> None:
        for number in range(len(self.scheduler.waiting_queue), waiting):
            prompt = self.histories[number % HISTORIES] + self.tokens(NEW_TOKENS)
            self.server.submit(f"waiting{number}.", prompt, 500)
        self.steps(1)
        assert len(self.scheduler.waiting_queue) == waiting

    def fork(self) -> float:
        """Median milliseconds to serve a prefix's fork, once such forks fill Coda's table."""
        prefix, times = self.tokens(3_000), []
        for number in range(MAX_SESSIONS + 100):
            self.server.submit(f"fork{number}.", prefix + self.tokens(20), 1)
            times.append(3 * self.steps(3))
        return statistics.median(times[MAX_SESSIONS:])

    def decision(self) -> float:
        """Median milliseconds of a prefill pass after the cache has changed."""
        return statistics.median(self._time_pass() for _ in range(DECISIONS))

    def _time_pass(self) -> float:
        self.scheduler.running_batch.batch_is_full = False
        if coda := getattr(self.scheduler, "coda", None):
            coda.worker.changes._fingerprint = type(coda.worker.changes._fingerprint)()
        run_pass = Stopwatch(self.scheduler.get_new_batch_prefill)
        assert run_pass(self.scheduler.running_batch).batch_to_run is None
        return run_pass.ms


class Stopwatch:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.ms = function, 0.0

    def __call__(self, *args: Any) -> Any:
        start = time.thread_time()
        result = self.function(*args)
        self.ms += (time.thread_time() - start) * 1e3
        return result


def measure(policy: str) -> dict[str, float]:
    from sglang.srt.runtime_context import get_context

    bench, ms = Bench(policy), {}
    bench.server.submit("large.", bench.tokens(290_000), 50_000)
    # Long enough to fill the pool, so that both measurements include evictions.
    bench.steps(STEPS)
    ms["step, nothing waiting"] = bench.steps(STEPS)
    bench.queue_up_to(64)
    ms["step, 64 waiting that do not fit"] = bench.steps(STEPS)
    if policy != "hrrn":
        bench.queue_up_to(2000)
        ms["step, 2,000 waiting that do not fit"] = bench.steps(STEPS)
        bench.server.abort("waiting")
        bench.steps(5)
        bench.queue_up_to(64)
    if policy == "fcfs":
        return ms
    if coda := getattr(bench.scheduler, "coda", None):
        # Parked requests are not ranked, which would flatter the decisions below.
        coda.worker.overload = NoControl()
    ms["64, none fits"] = bench.decision()

    # Free the memory but allow no admission, so that the same decision can be repeated.
    bench.server.submit("small.", bench.tokens(10), 50_000)
    bench.server.abort("waiting")
    bench.steps(5)
    bench.server.abort("large.")
    get_context().override("benchmark", prefill_max_requests=0)
    bench.steps(5)
    bench.queue_up_to(64)
    ms["64, all fit"] = bench.decision()
    bench.queue_up_to(1000)
    ms["1,000, all fit"] = bench.decision()
    return ms


def measure_fork(policy: str) -> float:
    return Bench(policy).fork()


def measure_arrival(client_id: int | None) -> float:
    """Median milliseconds to find that a conversation is new, beside 320 on its system prompt."""
    rng, table, times = np.random.default_rng(0), SessionTable(10**8), []
    system = rng.integers(32, 100_000, 20_000)
    for _ in range(CONVERSATIONS + DECISIONS):
        prompt = array("q", np.append(system, rng.integers(32, 100_000, 30_000)).tobytes())
        arrive = Stopwatch(table.arrive)
        table.leave(arrive(prompt, None, 0.0, client_id).session, prompt[-200:], "human", 0.0)
        times.append(arrive.ms)
    return statistics.median(times[CONVERSATIONS:])


def main() -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["coda_sglang.lab.simulate.preload"])
    policies = ["coda", "hrrn", "fcfs"]
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rounds = list(pool.map(measure, policies * ROUNDS))
        forks = list(pool.map(measure_fork, ["coda", "fcfs"] * ROUNDS))
    coda, hrrn, fcfs = (
        {case: statistics.median(r[case] for r in rounds[i::3]) for case in rounds[i]}
        for i in range(3)
    )
    for first, ms in enumerate((coda, fcfs)):
        ms["request, beside 1,024 sessions"] = statistics.median(forks[first::2])

    table = Table("Measured, ms", "coda", "baseline", "", "ratio", box=None)
    for case in ("64, none fits", "64, all fit", "1,000, all fit"):
        # Past 128 waiting, hrrn stops ranking, so its figure at 64 is the baseline.
        baseline = hrrn[case.replace("1,000", "64")]
        cells = f"{coda[case]:.2f}", f"{baseline:.2f}"
        table.add_row(f"decision, {case}", *cells, "hrrn at 64", f"{coda[case] / baseline:.2f}")
    for case, baseline in fcfs.items():
        cells = f"{coda[case]:.2f}", f"{baseline:.2f}"
        table.add_row(case, *cells, "fcfs", f"{coda[case] / baseline:.2f}")
    named, plain = measure_arrival(1), measure_arrival(None)
    cells = f"{named:.2f}", f"{plain:.2f}", "with no id", f"{named / plain:.2f}"
    table.add_row("new conversation, beside 320 under its id", *cells)
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
