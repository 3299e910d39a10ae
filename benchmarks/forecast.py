"""Simulates overloaded nodes, and compares each parked request's forecast with its real wait.

    python -m benchmarks.forecast TRACES/claude-code/rounds.csv.gz

It also shows how far the demand strays from its mean. Both are read after the warm-up. The nodes
and loads are those of docs/benchmarks.md.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import coda_sglang.lab.simulate.preload  # noqa: F401  It selects the CPU platform.

# isort: split
from benchmarks import nodes
from benchmarks.tables import publish
from coda_sglang.engine.scheduler.outlook import Outlook
from coda_sglang.lab.commands.options import load_sessions
from coda_sglang.lab.simulate.run import simulate
from coda_sglang.lab.simulate.spec import RunSpec

LONG_MS, POLL_MS = 60_000, 5_000
CASES = (
    *(("`coder`", 26), ("`coder`", 128), ("`glm`", 96), ("`minimax`", 130)),
    *(("`minimax`, storage", 180), ("`small`, storage", 30)),
)
HEADINGS = (
    *("Node", "Agents", "Waits over 60 s", "First forecast", "Later forecasts"),
    *("First forecasts over 60 s", "Demand", "Its range"),
)


class Sample(NamedTuple):
    ticket: Any
    # The whole wait: the time so far, and the forecast.
    forecast_ms: float
    is_first: bool


def measure(spec: RunSpec) -> tuple[object, ...]:
    samples, demands, seen = list[Sample](), list[float](), set[object]()
    observe, polled_ms, last_ms = Outlook.observe, -math.inf, 0.0

    def observe_and_ask(outlook: Outlook, order: Any, overload: Any, now_ms: float) -> None:
        nonlocal polled_ms, last_ms
        observe(outlook, order, overload, now_ms)
        new, last_ms = set(outlook.ledger.parked) - seen, now_ms
        seen.update(new)
        is_poll = now_ms - polled_ms >= POLL_MS
        if now_ms < spec.load.warmup_s * 1e3 or not (new or is_poll):
            return
        for ticket, wait_ms in outlook.waits_ms(order, overload, now_ms).items():
            if ticket in new or (is_poll and ticket in seen):
                samples.append(
                    Sample(ticket, now_ms - ticket.facts.ready_ms + wait_ms, ticket in new)
                )
        if is_poll:
            polled_ms = now_ms
            demands.append(outlook.demand.workers)

    Outlook.observe = observe_and_ask
    simulate(spec)
    # A retry has its first try's ready time, and its start ends the wait of both.
    starts_ms = {
        (t.session, t.facts.ready_ms): t.progress.admitted_ms for t in sorted(seen, key=_number)
    }

    judged = []
    for ticket, forecast_ms, is_first in samples:
        start_ms = starts_ms[ticket.session, ticket.facts.ready_ms]
        wait_ms = (start_ms or last_ms) - ticket.facts.ready_ms
        # A wait that the run cut short counts once it is too long for its forecast to be right.
        if start_ms or wait_ms > 2 * forecast_ms:
            judged.append((is_first, wait_ms, forecast_ms))
    long = [each for each in judged if each[1] > LONG_MS]
    demand = fmean(demands)
    return (
        spec.load.sessions,
        sum(is_first for is_first, *_ in long),
        _share_right([each for each in long if each[0]]),
        _share_right([each for each in long if not each[0]]),
        _share_right([each for each in judged if each[0] and each[2] > LONG_MS]),
        f"{demand:.2f}",
        f"{min(demands) / demand - 1:+.0%} to {max(demands) / demand - 1:+.0%}",
    )


def _number(ticket: Any) -> int:
    return ticket.facts.arrival


def _share_right(judged: list[tuple[bool, float, float]]) -> str:
    are_right = [0.5 <= forecast_ms / wait_ms <= 2 for _, wait_ms, forecast_ms in judged if wait_ms]
    return f"{fmean(are_right):.0%}" if are_right else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    path = parser.parse_args().trace
    trace, every = load_sessions([path], 0), nodes.HEADLINE | nodes.OTHERS
    cases = []
    for name, count in CASES:
        case = every[name]._replace(seeds=nodes.SEEDS[:1])
        coda = nodes.alone("coda" + nodes.write_policy(case))
        cases.append((name, *nodes.specs(case, count, coda, trace)))
    # SGLang allows one scheduler in a process.
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=1) as pool:
        figures = pool.map(measure, [spec for _, spec in cases], chunksize=1)
    rows = ((name, *row) for (name, _), row in zip(cases, figures, strict=True))
    publish({"forecast": lambda: iter([HEADINGS, *rows])})


if __name__ == "__main__":
    main()
