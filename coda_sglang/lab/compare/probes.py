"""Times a few requests on a live server, for a simulation of one that has no profile or tables."""

from __future__ import annotations

import random
import time
from itertools import accumulate

from coda_sglang.commands.endpoint import Endpoint
from coda_sglang.lab.load.protocol import ServerInfo
from coda_sglang.lab.load.sglang_routes import generate
from coda_sglang.lab.simulate.hardware.tabled import Surface, TabledTiming
from coda_sglang.policy.cost import Curve

_FEW_TOKENS, _BATCH, _STEPS, _REPEATS = 16, 4, 8, 3
_MOST_CONTEXT, _MOST_NEW_TOKENS = 32_768, 4_096


def time_server(endpoint: Endpoint, server: ServerInfo) -> TabledTiming:
    """Times prefills and decode steps, with and without a long context, as the best of a few."""
    context = min(_MOST_CONTEXT, server.longest_replayed // 2)
    many = max(2 * _FEW_TOKENS, min(_MOST_NEW_TOKENS, context // _BATCH))
    rng = random.Random()

    def fresh(count: int) -> list[int]:
        return rng.choices(server.token_ids, k=count)

    def least_ms(prefix: list[int], new_tokens: int, requests: int, reply_tokens: int) -> float:
        times_ms = []
        for _ in range(_REPEATS):
            prompts = [prefix + fresh(new_tokens) for _ in range(requests)]
            began_s = time.monotonic()
            generate(endpoint, prompts, reply_tokens)
            times_ms.append((time.monotonic() - began_s) * 1e3)
        return min(times_ms)

    def step_ms(prefix: list[int], requests: int) -> float:
        with_steps_ms = least_ms(prefix, 1, requests, 1 + _STEPS)
        return (with_steps_ms - least_ms(prefix, 1, requests, 1)) / _STEPS

    # The first request with the long prefix computes it, so the minimum excludes that request.
    prefixes = list[int](), fresh(context)
    prefill = [[least_ms(prefix, n, 1, 1) for n in (_FEW_TOKENS, many)] for prefix in prefixes]
    decode = [[step_ms(prefix, n) for n in (1, _BATCH)] for prefix in prefixes]
    return TabledTiming(
        _surface(context, (1, _BATCH), decode), _surface(context, (_FEW_TOKENS, many), prefill)
    )


def _surface(context: int, sizes: tuple[int, int], times_ms: list[list[float]]) -> Surface:
    """Builds a surface whose times are positive and never fall with size, despite noise."""
    short = tuple(accumulate(times_ms[0], max, initial=0.1))[1:]
    long = tuple(map(max, accumulate(times_ms[1], max), short))
    return Surface((0, context), (Curve(sizes, short), Curve(sizes, long)))
