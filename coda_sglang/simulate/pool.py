"""Runs simulations on every core."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool

from coda_sglang.bench.results import Run
from coda_sglang.errors import BenchError
from coda_sglang.simulate.spec import RunSpec

_PRELOAD = "coda_sglang.simulate.preload"


def simulate_all(specs: Sequence[RunSpec], jobs: int | None = None) -> Generator[Run, None, None]:
    """Yields each run as it ends.

    A fork server imports SGLang once, and forks a process for each run. So no run can see what
    an earlier one left in SGLang's many globals.
    """
    if not specs:
        return
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_PRELOAD])
    others = set(multiprocessing.active_children())
    workers = min(jobs or len(os.sched_getaffinity(0)), len(specs))
    pool = ProcessPoolExecutor(workers, context, max_tasks_per_child=1)
    # Or the exit would wait for ever to send a run to a process that has been killed.
    pool._call_queue.cancel_join_thread()  # type: ignore[attr-defined]
    try:
        # A wrong policy is named at once, and not when its turn comes an hour into the sweep.
        pool.submit(_check, list({spec.labels.policy: spec for spec in specs}.values())).result()
        for future in as_completed([pool.submit(_simulate, spec) for spec in specs]):
            yield future.result()
    except BrokenProcessPool:
        raise BenchError("a simulation process died; if memory ran out, lower --jobs") from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for process in set(multiprocessing.active_children()) - others:
            process.kill()


def _check(specs: Sequence[RunSpec]) -> None:
    __import__(_PRELOAD)
    from coda_sglang.engine.offline.sim.settings import check_policy

    for spec in specs:
        check_policy(spec.setup)


def _simulate(spec: RunSpec) -> Run:
    # Ctrl-C reaches the whole process group. The parent handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    __import__(_PRELOAD)
    from coda_sglang.simulate.run import simulate

    return simulate(spec)
