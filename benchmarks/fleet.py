"""Measures the fleet on this machine: prefix reuse, and the latency that it adds to a request.

    python -m benchmarks.fleet [--trace FILE] [--no-reuse]

It uses the tests' tiny model and their Ray cluster of two nodes, so that the model's own time hides
nothing. Reuse is that of one `coda replay`, on the fleet under each router and on `--dp-size 2`.
Latency is to the whole one-token reply, for a cached prompt. Requests go in turn through the fleet
and to a plain server with the same settings. The short prompt shows what Serve's hops cost alone.
"""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import requests
import typer

from tests.support.fleet import Fleet
from tests.support.server import Client, Server, tokens
from tests.support.tiny_model import write_tiny_model

LONG_PROMPT_TOKENS, POOL_TOKENS, REPEATS = 100_000, 110_000, 100
SETTINGS = {
    "max_total_tokens": POOL_TOKENS,
    "chunked_prefill_size": 2048,
    "max_running_requests": 16,
}
FLAGS = [
    part for name, value in SETTINGS.items() for part in (f"--{name.replace('_', '-')}", value)
]
REPLAY = ["--sessions", 16, "--max-rounds", 20, "--length-scale", 0.05, "--max-gap-s", 30]


def show_reuse(name: str, server: Client, trace: Path | None) -> None:
    run = server.replay(*REPLAY, *(["--trace", trace] if trace else []), time_scale=0.1)
    print(f"{name}: reuse {run['reuse']:.1%} of {run['completed']} requests", flush=True)


def show_latency(fleet: Fleet, plain: Server) -> None:
    prompt = tokens(LONG_PROMPT_TOKENS)
    text = " ".join(f"t{token}" for token in prompt)
    one_token = {"sampling_params": {"max_new_tokens": 1}}
    cases: dict[str, tuple[str, dict[str, Any]]] = {
        "8 token ids": ("/generate", {"input_ids": prompt[:8], **one_token}),
        "100K token ids": ("/generate", {"input_ids": prompt, **one_token}),
        "100K tokens of chat": (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
        ),
    }
    for name, (route, body) in cases.items():
        data = json.dumps(body).encode()

        def time_ms(server: Client, route: str = route, data: bytes = data) -> float:
            headers, began = (
                server.headers | {"Content-Type": "application/json"},
                time.perf_counter(),
            )
            requests.post(server.url + route, data, headers=headers).raise_for_status()
            return 1e3 * (time.perf_counter() - began)

        # The first of each computes the prompt.
        for first in [server.in_background(time_ms, server) for server in (fleet, plain)]:
            first.result()
        pairs = [(time_ms(fleet), time_ms(plain)) for _ in range(REPEATS)]
        through, direct = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"{name}: {through:.1f} ms through the fleet, {direct:.1f} ms direct: "
            f"{through - direct:.1f} ms added ({through / direct:.2f} times)",
            flush=True,
        )


def main(trace: Path | None = None, reuse: bool = True) -> None:
    with tempfile.TemporaryDirectory() as scratch:

        def folder() -> Path:
            return Path(tempfile.mkdtemp(dir=scratch))

        model = write_tiny_model(folder(), context_length=POOL_TOKENS, layers=1, heads=1)
        flags = [*FLAGS, "--schedule-policy", "coda"]
        if reuse:
            with Server(folder(), model, *flags, "--dp-size", 2) as server:
                show_reuse("--dp-size 2", server.ready(), trace)
            with Fleet(folder(), model_path=str(model), **SETTINGS) as fleet:
                show_reuse("Serve's default router", fleet.deploy(2, routes_by_coda=False), trace)
        with Fleet(folder(), model_path=str(model), **SETTINGS) as fleet:
            fleet.deploy(2)
            if reuse:
                show_reuse("Coda's router", fleet, trace)
            with Server(folder(), model, *flags, is_probed=False) as plain:
                show_latency(fleet, plain.ready())


if __name__ == "__main__":
    typer.run(main)
