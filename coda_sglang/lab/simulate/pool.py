"""Runs simulations, and other work that imports SGLang, in parallel child processes."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from coda_sglang.errors import CommandError
from coda_sglang.lab.load.results import Labels, Run
from coda_sglang.lab.load.scenario import Load
from coda_sglang.lab.simulate.hardware.pools import Deployment, Pools
from coda_sglang.lab.simulate.spec import RunSpec

_PRELOAD = "coda_sglang.lab.simulate.preload"


def simulate_all(specs: Sequence[RunSpec], jobs: int | None = None) -> Generator[Run, None, None]:
    """Yields each run as it ends."""
    if specs:
        # Check every policy first, so that a bad one does not fail an hour into the sweep.
        list(_map(_check, [list({spec.labels.policy: spec for spec in specs}.values())], 1))
        yield from _map(_simulate, specs, jobs or len(os.sched_getaffinity(0)))


class RunFailed(CommandError):
    """SGLang's scheduler raised an error, as a real server's might with the same settings."""

    def __init__(self, labels: Labels, load: Load, reason: str) -> None:
        super().__init__(labels, load, reason)
        self.labels, self.load, self.reason = labels, load, reason

    def __str__(self) -> str:
        load = (
            f"{self.load.rate:g} sessions/s" if self.load.rate else f"{self.load.sessions} sessions"
        )
        return f"the simulated server stopped under {self.labels.policy} at {load}: {self.reason}"


class CannotSize(CommandError):
    """SGLang cannot size the pools, as for a config that needs its publisher's own code."""


def size_pools(deployment: Deployment) -> Pools:
    pools: list[Pools] = list(_map(_size, [deployment], 1))
    return pools[0]


def _map(
    function: Callable[[Any], Any], items: Sequence[Any], jobs: int
) -> Generator[Any, None, None]:
    """Yields `function(item)` for each item as it ends, each computed in a new process.

    A fork server imports SGLang once, and no run sees the globals that an earlier run left. The
    standard pools are not used: after Ctrl-C their threads still start and wait for processes.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_PRELOAD])
    left, running = deque(items), dict[Any, Any]()
    try:
        while left or running:
            while left and len(running) < jobs:
                ours, theirs = context.Pipe(duplex=False)
                running[ours] = context.Process(
                    target=_run_in_child, args=(function, left.popleft(), theirs)
                )
                running[ours].start()
                theirs.close()
            pipe: Any = wait(list(running))[0]
            answer = pipe.recv()
            running.pop(pipe).kill()
            if isinstance(answer, CommandError):
                raise answer
            yield answer
    except (EOFError, BrokenPipeError):
        raise CommandError("a simulation process died; if memory ran out, lower --jobs") from None
    finally:
        for process in running.values():
            if process.pid is not None:
                process.kill()


def _run_in_child(function: Callable[[Any], Any], item: Any, pipe: Connection) -> None:
    __import__(_PRELOAD)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        answer = function(item)
    except CommandError as error:
        answer = error
    with contextlib.suppress(BrokenPipeError):
        pipe.send(answer)


def _exit_with_parent() -> None:
    """Exits when the parent does, since a killed or interrupted parent may not stop this child."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _check(specs: Sequence[RunSpec]) -> None:
    from coda_sglang.lab.simulate.engine.settings import check_policy

    for spec in specs:
        check_policy(spec.setup)


def _size(deployment: Deployment) -> Pools:
    try:
        from coda_sglang.lab.simulate.engine import sizing

        return sizing.size_pools(deployment)
    # SGLang raises many exception types for an unknown model or for unsuitable flags.
    except Exception as error:
        raise CannotSize(_first_sentence(error)) from None


def _simulate(spec: RunSpec) -> Run:
    from coda_sglang.lab.simulate.run import simulate

    try:
        return simulate(spec)
    except (CommandError, MemoryError):
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {_first_sentence(error)}"
        raise RunFailed(spec.labels, spec.load, reason) from None


def _first_sentence(error: Exception) -> str:
    return " ".join(str(error).split()).partition(". ")[0][:200]
