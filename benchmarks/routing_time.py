"""How a routing decision's time, the router's memory and telemetry grow with the workers.

    python benchmarks/routing_time.py

Each worker holds 16 sessions of 65K tokens on one preamble, which fills the reference host tier.
"""

from __future__ import annotations

import statistics
import time
import tracemalloc
from array import array
from collections.abc import Callable
from functools import partial

import msgspec
import numpy as np
from rich.console import Console
from rich.table import Table

from coda_sglang.policy.routing.prefixes import BLOCK_TOKENS, marks_of, prefix_hashes
from coda_sglang.policy.routing.router import Router, request_key
from coda_sglang.policy.routing.rule import CodaRouting
from coda_sglang.policy.routing.telemetry import HeldSession, Snapshot

SESSIONS, SESSION_TOKENS, PROMPT_TOKENS, PREAMBLE_TOKENS = 16, 65_000, 100_000, 12_000
REPEATS = 200


def tokens(seed: int, count: int) -> array[int]:
    preamble = np.random.default_rng(0).integers(0, 150_000, PREAMBLE_TOKENS)
    own = np.random.default_rng(seed + 1).integers(0, 150_000, count - PREAMBLE_TOKENS)
    return array("q", preamble.tobytes() + own.tobytes())


def snapshot_of(worker: int) -> Snapshot:
    sessions = []
    for seed in range(worker * SESSIONS, (worker + 1) * SESSIONS):
        hashes = prefix_hashes(tokens(seed, SESSION_TOKENS), None)
        marks = marks_of(hashes, 15_000 // BLOCK_TOKENS)
        sessions.append(HeldSession(marks, SESSION_TOKENS, SESSION_TOKENS))
    return Snapshot(
        worker=worker,
        version=1,
        load=8,
        decode_lengths=(SESSION_TOKENS + worker,) * 8,
        seen_requests=frozenset(request_key(str(number)) for number in range(256)),
        sessions=tuple(sessions),
    )


def cpu_ms(function: Callable[[], object]) -> float:
    start = time.thread_time()
    function()
    return (time.thread_time() - start) * 1e3


def measure(workers: int) -> list[str]:
    wires = [msgspec.msgpack.encode(snapshot_of(worker)) for worker in range(workers)]
    decode = msgspec.msgpack.Decoder(Snapshot).decode
    tracemalloc.start()
    router = Router(CodaRouting())
    for wire in wires:
        router.update(decode(wire), 0)
    memory = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()

    def receive(wire: bytes) -> None:
        router.update(decode(wire), 0)

    cases = {"continuation": tokens(0, PROMPT_TOKENS), "first": tokens(10**6, PROMPT_TOKENS)}
    times: dict[str, list[float]] = {case: [] for case in (*cases, "baseline", "snapshot")}
    for repeat in range(REPEATS):
        for case, prompt in cases.items():
            times[case].append(cpu_ms(partial(router.route, "0", prompt, None, range(workers), 0)))
            # The worker acknowledges the request, so that the next decision starts afresh.
            worker = next(number for number, state in router.workers.items() if state.sent)
            version = 2 * repeat + 2 + (case == "first")
            wire = msgspec.msgpack.encode(
                msgspec.structs.replace(decode(wires[worker]), version=version)
            )
            times["snapshot"].append(cpu_ms(partial(receive, wire)))
        times["baseline"].append(cpu_ms(prompt.tolist))
    ms = {case: statistics.median(samples) for case, samples in times.items()}
    return [
        str(workers),
        *(f"{ms[case]:.2f} ({ms[case] / ms['baseline']:.2f}x)" for case in cases),
        f"{memory / 2**20:.1f}",
        f"{len(wires[0]) / 1024:.1f}",
        f"{ms['snapshot']:.2f}",
    ]


def main() -> None:
    headings = "Continuation, ms", "First request, ms", "Router, MiB", "Snapshot, KiB", "Read, ms"
    table = Table("Workers", *headings, box=None)
    table.caption = "Measured CPU time; ratios are to turning the same prompt into a list."
    for workers in (2, 8, 64, 256):
        table.add_row(*measure(workers))
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
