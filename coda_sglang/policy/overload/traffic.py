"""What a worker has learnt of its requests and of its own speed."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from coda_sglang.policy.admission.candidate import Candidate, Facts
from coda_sglang.policy.cost import DecodeCost

# A request or a loss this many times smaller than the mean context is light: it is about what one
# turn adds, and holding it back would free nothing.
_LIGHT_RATIO = 32
# One-shot requests have no cache to protect. Sessions of two turns have at least twice this share.
_LEAST_SESSION_SHARE = 0.25
# Means are over about the last fifty samples.
_FORGETTING = 0.02


class Demand(NamedTuple):
    requests: float = 0.0
    tokens: float = 0.0

    def plus(self, tokens: float, requests: float = 1.0) -> Demand:
        return Demand(self.requests + requests, self.tokens + tokens)


def demand_of(requests: Iterable[Candidate]) -> Demand:
    contexts = [request.facts.context_tokens for request in requests]
    return Demand(len(contexts), sum(contexts))


@dataclass
class Mean:
    """A plain mean at first, and then one that forgets."""

    value: float = 0.0
    count: int = 0

    def add(self, sample: float) -> None:
        self.count += 1
        self.value += (sample - self.value) * max(1 / self.count, _FORGETTING)


class Traffic:
    def __init__(self, decode: DecodeCost, *, device_tokens: int, request_slots: int) -> None:
        self.decode = decode
        self.device_tokens = device_tokens
        self.request_slots = request_slots
        self._context = Mean()
        self._continued = Mean()
        self._reply_tokens = Mean()
        self._log_slowness = Mean()
        self._tokens_per_step = Mean(1.0)
        self._counted = Mean()
        # The prefix that requests have in common, which the device holds once.
        self._shared = Mean()

    def observe_step(self, batch: Demand, step_ms: float, tokens_per_step: float = 1.0) -> None:
        """The estimate gives a step time's shape, and the clock its scale."""
        self._tokens_per_step.add(tokens_per_step)
        self._log_slowness.add(math.log(step_ms / self.decode.step_ms(*batch)))

    def observe_arrival(self, context_tokens: int, is_continuation: bool) -> None:
        self._context.add(context_tokens)
        if is_continuation:
            self._counted.add(context_tokens)
            self._continued.add(context_tokens)

    def observe_start(self, facts: Facts, shared_tokens: int) -> None:
        """A first request counts only now, or a flood of new sessions would look like one-shots."""
        self._shared.add(shared_tokens)
        if not facts.is_continuation:
            self._counted.add(facts.context_tokens)
            self._continued.add(0)

    def observe_reply(self, tokens: int) -> None:
        self._reply_tokens.add(tokens)

    @property
    def tokens_per_step(self) -> float:
        """What a decode step adds to each reply: more than one token under speculation."""
        return max(1.0, self._tokens_per_step.value)

    @property
    def has_sessions(self) -> bool:
        """Whether enough prompt tokens are in requests that come back for their cache."""
        return self._continued.value > _LEAST_SESSION_SHARE * self._counted.value

    @property
    def context_tokens(self) -> float:
        return self._context.value

    @property
    def reply_tokens(self) -> float:
        return self._reply_tokens.value

    @property
    def light_tokens(self) -> float:
        return self._context.value / _LIGHT_RATIO

    def is_light(self, request: Candidate) -> bool:
        return request.facts.context_tokens <= self.light_tokens

    @property
    def reply_ms(self) -> float:
        """How long a typical reply takes in a full batch."""
        return self._reply_tokens.value * self.token_ms(self.full_batch(self._context.value))

    @property
    def turn_ms(self) -> float:
        """The worker's time that it takes up."""
        return self.reply_ms / self.full_batch(self._context.value).requests

    def token_ms(self, batch: Demand) -> float:
        """For one token of each reply."""
        step_ms = self.decode.step_ms(*batch) * math.exp(self._log_slowness.value)
        return step_ms / self.tokens_per_step

    def distinct_tokens(self, demand: Demand) -> float:
        return max(0.0, demand.tokens - self._shared.value * max(0.0, demand.requests - 1))

    def full_batch(self, context: float) -> Demand:
        others = (self.device_tokens - context) / max(1.0, context - self._shared.value)
        requests = max(1.0, min(1 + others, self.request_slots))
        return Demand(requests, requests * context)

    def requests_within(self, token_ms: float, context: float) -> int:
        """The largest batch that is this fast."""
        counts = range(1, math.ceil(self.full_batch(context).requests) + 1)
        return bisect_right(counts, token_ms, key=lambda n: self.token_ms(Demand(n, n * context)))

    def efficiency_at(self, token_ms: float, context: float) -> float:
        """The share of a full batch's tokens per second that the largest batch this fast makes."""
        full, requests = self.full_batch(context), self.requests_within(token_ms, context)
        rate = requests / self.token_ms(Demand(requests, requests * context)) if requests else 0.0
        return min(1.0, rate * self.token_ms(full) / full.requests)
