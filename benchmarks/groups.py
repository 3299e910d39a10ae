"""The cases of one prompt's samples on several H100s, in benchmarks/tables.py.

A group's members start at once, and each then takes two more turns of its own. The runs are in
exact mode, since in fast mode a worker's first guess at a decode step is eight times too short.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from statistics import mean

from benchmarks.burst import burst
from coda_sglang.bench.results import Run
from coda_sglang.simulate.spec import Fleet, RunSpec
from coda_sglang.traces.trace import Round, Session

REPLY, TOOL_RESULT, TURNS = 800, 800, 3
# Workers, members and the prompt's tokens.
CASES = list(product((2, 4), (8, 16), (640, 16_000)))
HEADINGS = "Workers", "Members", "Prompt", "`round_robin`, s", "`coda`, s", "Ratio", "Cache kept"


def member(prompt: int) -> Session:
    rounds = [Round(0, prompt, REPLY, 1.0)]
    while len(rounds) < TURNS:
        rounds.append(Round(rounds[-1].context_len, TOOL_RESULT, REPLY, 1.0))
    return Session("member", tuple(rounds))


def specs(workers: int, members: int, prompt: int) -> list[RunSpec]:
    fleets = [Fleet("coda", routing, workers) for routing in ("round_robin", "coda")]
    both = burst(fleets, "h100", member(prompt), members, prompt, "group")
    return [replace(spec, has_one_first_prompt=True) for spec in both]


def row(case: tuple[int, ...], stock: Run, coda: Run) -> tuple[object, ...]:
    stock_s, coda_s = stock.window.length_s, coda.window.length_s
    kept = (
        f"{mean(r.device_tokens / r.reusable_tokens for r in run.records if r.round):.0%}"
        for run in (stock, coda)
    )
    return *case, f"{stock_s:.1f}", f"{coda_s:.1f}", f"{coda_s / stock_s:.2f}", ", ".join(kept)
