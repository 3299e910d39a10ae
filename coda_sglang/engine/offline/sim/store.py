"""A storage tier on the virtual clock.

HiCache's storage workers are threads, whose timing would make runs differ. Here their own loops
are called in turn between scheduler steps, over queues that end a loop when nothing is ready.
"""

from __future__ import annotations

import contextlib
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from coda_sglang.engine.offline.sim.gpu import VirtualClock
from coda_sglang.engine.offline.sim.setup import Setup

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController


class _NothingReady(BaseException):
    """Not an Exception, which the workers would log as a failure."""


class _TimedQueue:
    """An item can be taken from the time that `ready_s` gives for it when it is put in."""

    def __init__(self, clock: VirtualClock, ready_s: Callable[[Any], float]) -> None:
        self._clock, self._ready_s = clock, ready_s
        self._items: deque[tuple[float, object]] = deque()

    @property
    def next_ready_s(self) -> float:
        return self._items[0][0] if self._items else math.inf

    def put(self, item: object) -> None:
        self._items.append((self._ready_s(item), item))

    def get(self, **_: object) -> object:
        if not self._items or self._items[0][0] > self._clock.now_s:
            raise _NothingReady
        return self._items.popleft()[1]

    def empty(self) -> bool:
        return not self._items

    def qsize(self) -> int:
        return len(self._items)


class SimulatedStore:
    """Holds page keys, least recently used out first. Reads and writes take turns on one disk."""

    def __init__(self, controller: HiCacheController, setup: Setup, clock: VirtualClock) -> None:
        self._capacity = setup.system.storage_tokens // setup.token_weight
        self._pages: OrderedDict[str, None] = OrderedDict()
        self._used: list[str] = []
        token_bytes = setup.hardware.shape.kv_bytes_per_token * setup.token_weight
        token_bytes *= setup.hardware.stored_shares
        self._token_s = token_bytes / setup.system.storage_gb_per_s / 1e9
        self._clock, self._disk_free_s = clock, 0.0
        self._reads = _TimedQueue(clock, lambda read: self._transfer(len(read.hash_value)))
        # Like SGLang's file back end, it does not write a page that it has.
        self._writes = _TimedQueue(
            clock, lambda write: self._transfer(sum(k not in self._pages for k in write.hash_value))
        )

        controller.prefetch_buffer, controller.backup_queue = self._reads, self._writes
        for queue in ("prefetch_queue", "prefetch_sync_queue"):
            setattr(controller, queue, _TimedQueue(clock, lambda _: 0.0))
        controller.storage_backend.batch_exists = self._count_present
        controller.page_get_func = self._read
        controller.page_set_func = self._write
        self._workers = (
            controller.backup_thread_func,
            controller.prefetch_thread_func,
            controller.prefetch_io_aux_func,
            controller.prefetch_sync_thread_func,
        )

    @property
    def next_ready_s(self) -> float:
        return min(self._reads.next_ready_s, self._writes.next_ready_s)

    def work(self, others_pages: Sequence[str]) -> list[str]:
        """Takes the pages that other workers have used, and returns those that this one has."""
        self._write(others_pages)
        self._used = []
        for worker in self._workers:
            with contextlib.suppress(_NothingReady):
                worker()
        return self._used[:]

    def _transfer(self, pages: int) -> float:
        """When it ends."""
        self._disk_free_s = max(self._disk_free_s, self._clock.now_s) + pages * self._token_s
        return self._disk_free_s

    def _count_present(self, keys: Sequence[str], *_: object) -> int:
        return sum(1 for _ in takewhile(self._pages.__contains__, keys))

    def _read(self, _operation: object, keys: Sequence[str], *_: object) -> int:
        present = self._count_present(keys)
        self._write(keys[:present])
        return present

    def _write(self, keys: Sequence[str], *_: object) -> bool:
        self._used += keys
        for key in keys:
            self._pages[key] = None
            self._pages.move_to_end(key)
        while len(self._pages) > self._capacity:
            self._pages.popitem(last=False)
        return True
