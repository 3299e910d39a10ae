"""One clock for all the ranks that share a waiting queue.

Each rank runs its own scheduler, and ranks that admit different batches deadlock. So only the
leader reads the time, and sends it on the broadcast that carries new requests. In a pipeline, each
stage hands it on with those requests.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from sglang.srt.runtime_context import get_parallel

# SGLang skips the payload of an empty broadcast, so a tick alone is not sent on every step.
_TICK_INTERVAL_MS = 50.0


class _Tick(NamedTuple):
    now_ms: float
    # Messages from the other side of a split server, which only the leader receives.
    messages: tuple[object, ...] = ()


def is_group_leader() -> bool:
    """Whether this is the first of the ranks that share a waiting queue."""
    parallel = get_parallel()
    return bool(parallel.attn_tp_rank == parallel.attn_cp_rank == parallel.pp_rank == 0)


class SharedClock:
    def __init__(self) -> None:
        self.now_ms = self._relayed_ms = 0.0
        self.read_seconds: Callable[[], float] = time.monotonic
        # The leader's background threads put messages here, for the next tick to carry.
        self.outbox: deque[object] = deque()
        self._inbox: list[object] = []

    def take_messages(self) -> list[Any]:
        messages, self._inbox = self._inbox, []
        return messages

    def wrap_broadcast(
        self,
        broadcast: Callable[..., list[object]],
        receiver: object,
        received: list[object] | None,
        local: list[object] | None = None,
    ) -> list[object]:
        """Wraps SGLang's request broadcast. `received` is None on all but a stage's first rank."""
        if received is not None and (tick := self._next_tick(received)):
            local = [*(local or ()), tick]
        requests = broadcast(receiver, received, local)
        if tick := _take_tick(requests):
            self.now_ms = tick.now_ms
            self._inbox += tick.messages
        return requests

    def relay(
        self, send: Callable[..., object], scheduler: object, requests: list[object]
    ) -> object:
        """Wraps SGLang's sending of requests to a pipeline's next stage."""
        is_new, self._relayed_ms = self.now_ms != self._relayed_ms, self.now_ms
        return send(scheduler, [*requests, _Tick(self.now_ms)] if is_new else requests)

    def _next_tick(self, received: list[object]) -> _Tick | None:
        if get_parallel().pp_rank:
            return _take_tick(received)
        now_ms = self.read_seconds() * 1e3
        # Arrivals always bring a tick, so that their ready time is exact.
        if not (received or self.outbox or abs(now_ms - self.now_ms) >= _TICK_INTERVAL_MS):
            return None
        return _Tick(now_ms, tuple(self.outbox.popleft() for _ in range(len(self.outbox))))


def _take_tick(requests: list[object]) -> _Tick | None:
    # Under attention data parallelism, control requests follow the tick.
    for place in reversed(range(len(requests))):
        if isinstance(tick := requests[place], _Tick):
            del requests[place]
            return tick
    return None


CLOCK = SharedClock()
