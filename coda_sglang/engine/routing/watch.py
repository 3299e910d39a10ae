"""Stops a data-parallel server when one of its workers dies.

SGLang watches only the controller. It would send requests to the dead worker, and wait for its
answer to every status call, for ever.
"""

from __future__ import annotations

import logging
import os
import signal
import threading
from multiprocessing.connection import wait
from typing import TYPE_CHECKING, Any

from sglang.srt.runtime_context import get_exec

from coda_sglang.engine import patches

if TYPE_CHECKING:
    from sglang.srt.managers.data_parallel_controller import DataParallelController


logger = logging.getLogger(__name__)


def _stop_when_one_dies(processes: list[Any]) -> None:
    alive = {process.sentinel: process for process in processes}
    while alive:
        process = alive.pop(wait(list(alive))[0])
        process.join()
        if process.exitcode:
            logger.critical(
                "Worker process %d ended with code %d, so the server stops.",
                *(process.pid, process.exitcode),
            )
            # SGLang's own workers report an exception with this signal.
            os.kill(os.getppid(), signal.SIGQUIT)
            return


def _watch(_result: None, controller: DataParallelController, *_: object, **__: object) -> None:
    # Elastic expert parallelism keeps serving after a worker dies.
    if not get_exec().moe.elastic_ep_backend:
        processes = [process for process in controller.scheduler_procs if process is not None]
        threading.Thread(target=_stop_when_one_dies, args=(processes,), daemon=True).start()


def install() -> None:
    patches.install({patches.WATCH: _watch})
