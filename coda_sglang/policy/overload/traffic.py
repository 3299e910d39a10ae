"""What a worker has learnt of its requests and of its own speed."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from coda_sglang.policy.admission.candidate import Candidate
from coda_sglang.policy.cost import DecodeCost

# A request this many times smaller than the mean is light: holding it back would free nothing.
_LIGHT_RATIO = 8
_FORGETTING = 0.02


class Demand(NamedTuple):
    requests: float = 0.0
    tokens: float = 0.0

    def plus(self, tokens: float, requests: float = 1.0) -> Demand:
        return Demand(self.requests + requests, self.tokens + tokens)


def demand_of(requests: Iterable[Candidate]) -> Demand:
    contexts = [request.context_tokens for request in requests]
    return Demand(len(contexts), sum(contexts))


@dataclass
class _Mean:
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
        self._context = _Mean()
        # The prefix that requests have in common, which the device holds once.
        self._preamble = _Mean()
        self._reply_tokens = _Mean()
        self._log_slowness = _Mean()
        self._tokens_per_step = _Mean(1.0)

    def observe_step(
        self, batch: Demand, step_ms: float, held_tokens: float, tokens_per_step: float = 1.0
    ) -> None:
        """The estimate gives a step time's shape, and the clock its scale."""
        self._tokens_per_step.add(tokens_per_step)
        self._log_slowness.add(math.log(step_ms / self.decode.step_ms(*batch)))
        if batch.requests > 1:
            self._preamble.add(max(0.0, batch.tokens - held_tokens) / (batch.requests - 1))

    def observe_arrival(self, context_tokens: int) -> None:
        self._context.add(context_tokens)

    def observe_reply(self, tokens: int) -> None:
        self._reply_tokens.add(tokens)

    @property
    def tokens_per_step(self) -> float:
        """What a decode step adds to each reply: more than one token under speculation."""
        return max(1.0, self._tokens_per_step.value)

    @property
    def turn_ms(self) -> float:
        """The worker's time that a typical reply takes up, in a full batch."""
        full = self.full_batch()
        return self._reply_tokens.value * self.token_ms(*full) / full.requests

    @property
    def light_tokens(self) -> float:
        return self._context.value / _LIGHT_RATIO

    @property
    def reply_tokens(self) -> float:
        return self._reply_tokens.value

    def distinct_tokens(self, demand: Demand) -> float:
        return max(0.0, demand.tokens - self._preamble.value * max(0.0, demand.requests - 1))

    def token_ms(self, requests: float, tokens: float) -> float:
        """For one token of each reply."""
        step_ms = self.decode.step_ms(requests, tokens) * math.exp(self._log_slowness.value)
        return step_ms / self.tokens_per_step

    def full_batch(self) -> Demand:
        context = max(1.0, self._context.value)
        others = (self.device_tokens - context) / max(1.0, context - self._preamble.value)
        requests = max(1.0, min(1 + others, self.request_slots))
        return Demand(requests, requests * context)
