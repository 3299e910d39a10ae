"""Running statistics of a worker's requests and of its decode speed."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from coda_sglang.policy.admission.candidate import Candidate, Facts
from coda_sglang.policy.admission.rules import Target
from coda_sglang.policy.cost import DecodeCost

# A request or a loss of KV is *light* if it is this many times smaller than the mean context. That
# is about what one request adds to its session, and parking it would free nothing.
_LIGHT_RATIO = 32
# Overload control acts only if this share of prompt tokens continues a session, as one-shot
# requests have no cache to protect. Sessions of two requests have at least twice this share.
_LEAST_SESSION_SHARE = 0.25
# Means are over about the last fifty samples.
_SAMPLE_WEIGHT = 0.02
_LOAD_AVERAGING_MS = 60_000.0
# The step limit applies only if a batch within it decodes at this share of a full batch's rate.
# Prefill takes a third of a busy worker's time at any batch size, so this costs a fifth of output.
_LEAST_EFFICIENCY = 0.7


class Demand(NamedTuple):
    requests: float = 0.0
    tokens: float = 0.0
    longest_tokens: float = 0.0

    def plus(self, tokens: float) -> Demand:
        return Demand(self.requests + 1, self.tokens + tokens, max(self.longest_tokens, tokens))


def demand_of(requests: Iterable[Candidate]) -> Demand:
    contexts = [request.facts.context_tokens for request in requests]
    return Demand(len(contexts), sum(contexts), max(contexts, default=0))


@dataclass
class Mean:
    """An arithmetic mean of the first samples, and then an exponential moving average."""

    value: float = 0.0
    count: int = 0

    def add(self, sample: float) -> None:
        self.count += 1
        self.value += (sample - self.value) * max(1 / self.count, _SAMPLE_WEIGHT)


class Traffic:
    def __init__(self, decode: DecodeCost, *, device_tokens: int, request_slots: int) -> None:
        self.decode = decode
        self.device_tokens = device_tokens
        self.request_slots = request_slots
        self._context = Mean()
        self._continuing_tokens = Mean()
        self._log_slowness = Mean()
        self._tokens_per_step = Mean(1.0)
        # A running batch's longest context over its mean one.
        self._longest_ratio = Mean(1.0)
        self._all_tokens = Mean()
        # The prefix that requests have in common, which the device holds once.
        self._shared_tokens = Mean()
        # A load of 1 is the most that the worker serves on time.
        self.average_load = self._load = self._load_read_ms = 0.0

    def observe_step(
        self, batch: Demand, step_ms: float, tokens_per_step: float = 1.0, locked_tokens: int = 0
    ) -> None:
        """Learns how much slower measured decode steps are than the cost model predicts.

        `locked_tokens` is the KV that the cache locks for the batch, with a common prefix counted
        once.
        """
        self._tokens_per_step.add(tokens_per_step)
        self._log_slowness.add(math.log(step_ms / self.decode.step_ms(*batch)))
        self._longest_ratio.add(batch.longest_tokens * batch.requests / max(1, batch.tokens))
        if batch.requests > 1 and locked_tokens:
            self._shared_tokens.add(max(0.0, batch.tokens - locked_tokens) / (batch.requests - 1))

    def observe_arrival(self, context_tokens: int, is_continuation: bool) -> None:
        self._context.add(context_tokens)
        if is_continuation:
            self._all_tokens.add(context_tokens)
            self._continuing_tokens.add(context_tokens)

    def observe_start(self, facts: Facts) -> None:
        """Counts a first request only now, or a burst of sessions would look like one-shots."""
        if not facts.is_continuation:
            self._all_tokens.add(facts.context_tokens)
            self._continuing_tokens.add(0)

    def observe_load(self, present: Iterable[Candidate], target: Target, now_ms: float) -> None:
        """Updates the load average. Each reading is weighted by the time until the next one."""
        weight = -math.expm1((self._load_read_ms - now_ms) / _LOAD_AVERAGING_MS)
        self.average_load += (self._load - self.average_load) * weight
        demand, self._load_read_ms = demand_of(present), now_ms
        pace = self.token_ms(demand) / (target.token_ms or math.inf)
        self._load = min(max(pace, self.fullness(demand)), demand.requests)

    @property
    def tokens_per_step(self) -> float:
        """The tokens that a decode step adds to each reply: more than one under speculation."""
        return max(1.0, self._tokens_per_step.value)

    @property
    def has_sessions(self) -> bool:
        """Whether enough prompt tokens belong to requests that continue a session."""
        return self._continuing_tokens.value > _LEAST_SESSION_SHARE * self._all_tokens.value

    @property
    def context_tokens(self) -> float:
        return self._context.value

    @property
    def light_tokens(self) -> float:
        return self._context.value / _LIGHT_RATIO

    def token_ms(self, batch: Demand) -> float:
        """Returns the predicted time per output token of each request in the batch."""
        step_ms = self.decode.step_ms(*batch) * math.exp(self._log_slowness.value)
        return step_ms / self.tokens_per_step

    def fullness(self, batch: Demand) -> float:
        """The share of the device's memory or of its request slots that a batch takes."""
        distinct_tokens = batch.tokens - self._shared_tokens.value * max(0.0, batch.requests - 1)
        return max(distinct_tokens / self.device_tokens, batch.requests / self.request_slots)

    def requests_within(self, token_ms: float) -> int:
        """Returns the largest batch of typical requests that fits and decodes within `token_ms`."""

        def is_too_large(requests: int) -> bool:
            batch = self._typical(requests)
            return self.fullness(batch) > 1 or self.token_ms(batch) > token_ms

        return bisect_right(range(1, self.request_slots + 1), False, key=is_too_large)

    def step_limit_ms(self, target: Target) -> float:
        """Returns the step limit: the time per output token past which the batch does not grow."""
        limited, full = (
            requests / self.token_ms(self._typical(requests)) if requests else 0.0
            for requests in map(self.requests_within, (target.token_ms, math.inf))
        )
        return target.token_ms if limited >= _LEAST_EFFICIENCY * full > 0 else math.inf

    def _typical(self, requests: int) -> Demand:
        context = self._context.value
        longest = context * min(requests, self._longest_ratio.value)
        return Demand(requests, requests * context, longest)
