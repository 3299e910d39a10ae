"""A storage tier on the virtual clock.

HiCache does storage I/O in threads, whose timing would make runs differ. Here the threads' loops
are called between scheduler steps instead, on queues that end a loop when no item is ready.
"""

from __future__ import annotations

import contextlib
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from coda_sglang.lab.simulate.engine.gpu import VirtualClock
from coda_sglang.lab.simulate.hardware.setup import Setup

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController


class _NothingReady(BaseException):
    """Ends a thread's loop. It is not an `Exception`, which the loop would log as a failure."""


class _TimedQueue:
    """A FIFO queue in which each item becomes available at the time that `ready_s` gives for it."""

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


class _Contents:
    """The store's keys, with LRU eviction. It replaces the set in SGLang's `sim` back end."""

    def __init__(self, capacity_bytes: float, page_bytes: float, state_bytes: float) -> None:
        self._room_bytes = capacity_bytes
        self._page_bytes, self._state_bytes = page_bytes, state_bytes
        self._keys: OrderedDict[str, None] = OrderedDict()
        # The keys that were read or written since `SimulatedStore.work` last reported them.
        self.used: list[str] = []

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def copy(self) -> _Contents:
        return self

    def bytes_of(self, keys: Iterable[str]) -> float:
        # A hybrid state's key is the key of the page before it, a dot, and its pool's name.
        return sum(self._state_bytes if "." in key else self._page_bytes for key in keys)

    def update(self, keys: Sequence[str]) -> None:
        self.used += keys
        self._room_bytes -= self.bytes_of({key for key in keys if key not in self._keys})
        for key in keys:
            self._keys[key] = None
            self._keys.move_to_end(key)
        while self._room_bytes < 0:
            self._room_bytes += self.bytes_of(self._keys.popitem(last=False)[:1])


class SimulatedStore:
    """Reads and writes share one disk, serially. A hybrid's states take space, but no time."""

    def __init__(self, controller: HiCacheController, setup: Setup, clock: VirtualClock) -> None:
        shape, shares = setup.hardware.shape, setup.hardware.stored_shares
        token_bytes = shape.kv_bytes_per_token * shares
        self._contents = contents = _Contents(
            setup.system.storage_tokens * token_bytes,
            setup.page_size * setup.token_weight * token_bytes,
            shape.state_bytes * shares,
        )
        self._bytes_per_s = setup.system.storage_gb_per_s * 1e9
        self._clock, self._disk_free_s = clock, 0.0
        self._token_bytes, self._history_bytes = setup.token_weight * token_bytes, 0.0
        self._reads = _TimedQueue(
            clock, lambda read: self._transfer(contents.bytes_of(read.hash_value))
        )
        self._writes = _TimedQueue(clock, lambda write: self._write_end_s(write.hash_value))

        controller.prefetch_buffer, controller.backup_queue = self._reads, self._writes
        for queue in ("prefetch_queue", "prefetch_sync_queue"):
            setattr(controller, queue, _TimedQueue(clock, lambda _: 0.0))
        controller.storage_backend._keys = contents
        controller.storage_backend._sleep_io = lambda *_: None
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
        """Adds the pages that other workers used, runs the I/O, and returns those used here."""
        own = self._contents.used[:]
        self._contents.update(others_pages)
        self._contents.used = own
        self.run_for(0.0)
        self._contents.used = []
        return own

    def run_for(self, seconds: float) -> None:
        self._clock.now_s += seconds
        for worker in self._workers:
            with contextlib.suppress(_NothingReady):
                worker()

    def add_history(self, tokens: int) -> None:
        """Makes this many tokens free to write, since they were stored before the run began."""
        self._history_bytes += tokens * self._token_bytes

    def _write_end_s(self, keys: Iterable[str]) -> float:
        # As in SGLang's file back ends, a page that is already stored is not written again.
        size = self._contents.bytes_of(key for key in keys if key not in self._contents)
        free = min(size, self._history_bytes)
        self._history_bytes -= free
        return self._transfer(size - free)

    def _transfer(self, size: float) -> float:
        """Queues a transfer of `size` bytes on the disk, and returns its end time."""
        self._disk_free_s = max(self._disk_free_s, self._clock.now_s) + size / self._bytes_per_s
        return self._disk_free_s

    def _read(self, _operation: object, keys: Sequence[str], *_: object) -> int:
        present = list(takewhile(self._contents.__contains__, keys))
        self._contents.update(present)
        return len(present)

    def _write(self, keys: Sequence[str], *_: object) -> bool:
        self._contents.update(keys)
        return True
