"""One clock for all the ranks that share a waiting queue.

Each rank runs its own scheduler, and ranks that admit different batches deadlock. So only the
leader reads the time, and sends it on the broadcast that carries new requests.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from sglang.srt.runtime_context import get_parallel

# SGLang skips the payload of an empty broadcast, so a tick alone is not sent on every step.
_TICK_INTERVAL_MS = 50.0


class _Tick(NamedTuple):
    now_ms: float


def is_group_leader() -> bool:
    """One of the ranks that share a waiting queue speaks for them."""
    parallel = get_parallel()
    return bool(parallel.attn_tp_rank == 0 and parallel.attn_cp_rank == 0)


class SharedClock:
    def __init__(self) -> None:
        self.now_ms = 0.0
        self.read_seconds: Callable[[], float] = time.monotonic

    def ride_broadcast(
        self,
        broadcast: Callable[..., list[object]],
        receiver: object,
        received: list[object] | None,
        local: list[object] | None = None,
    ) -> list[object]:
        """Wraps SGLang's request broadcast. `received` is None on every rank but the leader."""
        if received is not None:
            now_ms = self.read_seconds() * 1e3
            # Arrivals always bring a tick, so that their ready time is exact.
            if received or abs(now_ms - self.now_ms) >= _TICK_INTERVAL_MS:
                local = [*(local or ()), _Tick(now_ms)]
        requests = broadcast(receiver, received, local)
        # Under attention data parallelism, control requests come after it.
        for place in reversed(range(len(requests))):
            if isinstance(tick := requests[place], _Tick):
                self.now_ms = tick.now_ms
                del requests[place]
                break
        return requests


CLOCK = SharedClock()
