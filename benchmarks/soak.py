"""Runs Coda on SGLang's scheduler for 100,000 simulated rounds, and shows that memory stays flat.

    python -m benchmarks.soak [--rounds N] [--settings '{"enabled": false}']

Sessions come and go, every tenth tool has a new name, some requests are aborted, and there are
enough sessions to be parked. The clients are a loop that keeps no records, so that only the
server's memory is seen. It exits with 1 if, over the second half, the process grows by 1% or
Coda's own objects by 20%.
"""

from __future__ import annotations

import gc
import itertools
import random
import sys
import types
from array import array
from collections import deque
from typing import Any

import msgspec
import psutil
import typer

import coda_sglang.lab.simulate.preload  # noqa: F401  It selects the CPU platform.

# isort: split
from sglang.srt.managers.kv_hints import KvHintsEnvelope

from coda_sglang.engine.routing.reporter import Reporter
from coda_sglang.engine.scheduler.clock import CLOCK
from coda_sglang.lab.load.protocol import tool_hint
from coda_sglang.lab.simulate.engine.embedded import VOCAB_SIZE, EmbeddedScheduler

SESSIONS, POOL_TOKENS, STEP_S, REPORTS = 48, 8192, 0.2, 10


def reachable_bytes(*roots: Any, beyond: tuple[Any, ...]) -> int:
    seen, total, stack = set(map(id, beyond)), 0, list(roots)
    while stack:
        item = stack.pop()
        if (
            id(item) not in seen
            and not isinstance(item, type | types.ModuleType)
            and not callable(item)
        ):
            seen.add(id(item))
            total += sys.getsizeof(item)
            # SGLang's own objects are in the process's figure.
            if not type(item).__module__.startswith("sglang"):
                stack += gc.get_referents(item)
    return total


def main(rounds: int = 100_000, settings: str = "{}") -> None:
    draw, now_s, numbers = random.Random(0), 0.0, itertools.count()
    CLOCK.read_seconds = lambda: now_s
    server = EmbeddedScheduler(
        lambda batch: [100] * len(batch.reqs),
        POOL_TOKENS,
        schedule_policy="coda",
        max_total_tokens=POOL_TOKENS,
        max_running_requests=8,
        enable_hierarchical_cache=True,
    )
    server.scheduler.coda.change_settings(msgspec.json.decode(settings))
    worker, reporter = (
        server.scheduler.coda.worker,
        Reporter(server.scheduler, 0, lambda _: None, 0.5),
    )
    returning = deque(array("q") for _ in range(SESSIONS))
    sent: dict[str, array[int]] = {}
    done, sizes = 0, []
    print("Rounds  Coda KiB  Process MiB  Sessions  Parked so far")
    while len(sizes) < REPORTS:
        while returning:
            history, rid = returning.popleft(), f"{next(numbers)}."
            if len(history) > draw.uniform(500, 1500):
                history = array("q")
            sent[rid] = history + array("q", draw.choices(range(16, VOCAB_SIZE), k=64))
            tool = f"tool-{rid if draw.random() < 0.1 else draw.randrange(8)}"
            server.submit(rid, sent[rid], 2, ignore_eos=True, **_hint(tool))
        if draw.random() < 0.05:
            server.abort(draw.choice(list(sent)))
        now_s += STEP_S
        server.step()
        for req in worker.ledger.waiting.values():
            reporter.observe(req)
        reporter.report(now_s * 1e3)
        live = {
            req.rid for req in (*worker.ledger.waiting.values(), *worker.ledger.running.values())
        }
        for rid in [rid for rid in sent if rid not in live]:
            returning.append(sent.pop(rid))
            done += 1
        if done >= rounds * (len(sizes) + 1) / REPORTS:
            gc.collect()
            ours = reachable_bytes(worker, reporter, beyond=(server.scheduler,))
            sizes.append((ours, psutil.Process().memory_info().rss))
            print(
                f"{done:>6}  {ours / 2**10:>8.0f}  {sizes[-1][1] / 2**20:>11.1f}  "
                f"{len(worker.ledger.sessions):>8}  {worker.ledger.counters.parked_total:>13}",
                flush=True,
            )
    own, whole = (
        last / half - 1 for last, half in zip(sizes[-1], sizes[REPORTS // 2 - 1], strict=True)
    )
    print(f"Over the second half, Coda grew by {own:.1%} and the process by {whole:.1%}.")
    raise typer.Exit(int(own >= 0.2 or whole >= 0.01))


def _hint(tool: str) -> dict[str, Any]:
    hint = tool_hint(types.SimpleNamespace(tool=tool, attempt=0))
    return {"kv_hints": msgspec.convert(hint, KvHintsEnvelope)}


if __name__ == "__main__":
    typer.run(main)
