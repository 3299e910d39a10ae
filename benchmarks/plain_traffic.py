"""Times traffic with no session in it on a real CPU server, under Coda and under fcfs.

    python -m benchmarks.plain_traffic [--model MODEL] [--requests N] [--rounds N]

Each server gets 300 unrelated prompts at once, and then 300 forks of one 3,000-token prefix. The
default model is the tests' tiny one. The servers take turns, and swap places in each round, so that
both see the same machine. A ratio is the median of the rounds' own.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import typer

from tests.support.server import Server, tokens
from tests.support.tiny_model import write_tiny_model

POLICIES = "fcfs", "coda"
REPLY_TOKENS = 16


def tokens_per_second(server: Server, prompts: list[list[int]]) -> float:
    began_s = time.monotonic()
    server.generate(prompts, REPLY_TOKENS)
    return len(prompts) * REPLY_TOKENS / (time.monotonic() - began_s)


def main(model: str | None = None, requests: int = 300, rounds: int = 15) -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if model is None:
            write_tiny_model(Path(model := f"{folder}/model"))
        servers = {}
        for policy in POLICIES:
            (directory := Path(folder, policy)).mkdir()
            flags = "--schedule-policy", policy, "--max-total-tokens", 8192
            # The tests' probe does more work under Coda, which would count against it.
            server = Server(directory, model, *flags, is_probed=False)
            # A real model takes minutes over a burst.
            server.reply_timeout_s = None
            servers[policy] = stack.enter_context(server)
        # A server that is still starting would slow the other's first round.
        for server in servers.values():
            server.ready()
        rates: dict[tuple[str, str], list[float]] = {}
        for round_ in range(rounds):
            prefix = tokens(3000)
            cases = {
                "one-shots": [tokens(300) for _ in range(requests)],
                "forks": [prefix + tokens(20) for _ in range(requests)],
            }
            for case, prompts in cases.items():
                for policy in POLICIES[::-1] if round_ % 2 else POLICIES:
                    rate = tokens_per_second(servers[policy], prompts)
                    rates.setdefault((case, policy), []).append(rate)
        for case in cases:
            stock, coda = (statistics.median(rates[case, policy]) for policy in POLICIES)
            ratios = [c / f for c, f in zip(rates[case, "coda"], rates[case, "fcfs"], strict=True)]
            print(
                f"{case}: fcfs {stock:.1f} and coda {coda:.1f} tokens/s, "
                f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            )
        print(f"Coda parked {servers['coda'].worker()['parked_total']} requests.")


if __name__ == "__main__":
    typer.run(main)
