"""Times one piece of work on a device."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

import torch


class Stopwatch:
    """Times a call. On the CPU it subtracts the time that this thread waited for a core.

    On a GPU it does not, since the device keeps working during that wait.
    """

    def __init__(self, device: str) -> None:
        self._synchronize = torch.get_device_module(device).synchronize
        self._statistics: int | None = None
        if device == "cpu":
            with contextlib.suppress(OSError):
                self._statistics = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def __call__(self, work: Callable[[], Any]) -> tuple[float, Any]:
        """Returns the milliseconds that `work` took, and its result."""
        self._synchronize()
        began_ns, waited_ns = time.perf_counter_ns(), self._waited_ns()
        result = work()
        self._synchronize()
        waited_ns = self._waited_ns() - waited_ns
        return max(1000, time.perf_counter_ns() - began_ns - waited_ns) / 1e6, result

    def _waited_ns(self) -> int:
        if self._statistics is None:
            return 0
        return int(os.pread(self._statistics, 128, 0).split()[1])
