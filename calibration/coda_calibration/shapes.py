"""The sizes and length vectors to measure. They depend only on the worker, so a run can resume."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from coda_calibration.measurements import Deployment, Role
from coda_sglang.attention.cohorts import MIN_REQUESTS, feasible_cuts
from coda_sglang.errors import CommandError

SHORTEST = 16
# SGLang admits a request only with room to spare.
_POOL_SHARE = 0.85
_MOST_REQUESTS = 256
_LEAST_TOKENS = 1024
# A batch's contexts total at least this share of the pool, as they do on a real server.
_EMPTIEST = 1 / 32
_ROLES: tuple[Role, ...] = ("fitting", "calibration", "fitting", "validation")


@dataclass(frozen=True)
class Limits:
    page: int
    total: int
    longest: int
    chunk: int
    requests: int

    @classmethod
    def of(cls, deployment: Deployment) -> Limits:
        worker, page = deployment.worker, deployment.binding.page_size
        total = int(worker.device_tokens * _POOL_SHARE)
        longest = min(total, worker.longest_request_tokens - SHORTEST)
        if longest < max(_LEAST_TOKENS // 2, 8 * page) or total < _LEAST_TOKENS:
            raise CommandError(
                f"a KV pool of {worker.device_tokens:,} tokens and requests of up to "
                f"{worker.longest_request_tokens:,} are too small to calibrate; raise "
                "--max-total-tokens or --context-length"
            )
        # Each request also holds a part of a page, and room for its reply.
        overhead = 2 * page + SHORTEST
        spare = worker.device_tokens - total
        requests = max(1, min(worker.max_running_requests, _MOST_REQUESTS, spare // overhead))
        return cls(page, total, longest, min(worker.chunk_tokens, longest // 2), requests)


def ladder(first: int, last: int, factor: float) -> list[int]:
    steps = math.ceil(math.log(max(last / first, 1), factor) - 1e-9)
    return sorted({*(round(first * factor**step) for step in range(steps)), last})


def log_uniform(random: np.random.Generator, low: float, high: float) -> int:
    return round(math.exp(random.uniform(math.log(min(low, high)), math.log(high))))


def mixed_lengths(
    random: np.random.Generator, limits: Limits, requests: int, total: int, spread: float
) -> list[int]:
    """Returns log-normal context lengths, unsorted as in a real batch."""
    shares = random.lognormal(0, spread, requests)
    lengths = SHORTEST + shares / shares.sum() * max(0, total - SHORTEST * requests)
    return [min(int(length), limits.longest) for length in lengths]


def attention_shapes(limits: Limits, count: int) -> list[tuple[Role, list[int]]]:
    """Returns batches of lengths, each with its role. The first four are the domain's corners."""
    random, least = np.random.default_rng(0), limits.total * _EMPTIEST
    shapes: list[tuple[Role, list[int]]] = [
        ("fitting", mixed_lengths(random, limits, requests, int(total), spread))
        for requests in (MIN_REQUESTS, limits.requests)
        for total, spread in ((least, 0.3), (limits.total, 1.5))
    ]
    for index in range(count - len(shapes)):
        requests = log_uniform(random, MIN_REQUESTS, limits.requests)
        total = log_uniform(random, max(least, 3 * SHORTEST * requests), limits.total)
        lengths = mixed_lengths(random, limits, requests, total, random.uniform(0.2, 1.5))
        shapes.append((_ROLES[index % len(_ROLES)], lengths))
    return shapes


def cuts_to_measure(requests: int) -> list[int]:
    cuts = feasible_cuts(requests)
    return sorted({cuts[0], cuts[len(cuts) // 2], cuts[-1]})
