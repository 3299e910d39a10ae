"""A simulated worker in a process of its own, which takes a step only when asked."""

from __future__ import annotations

import contextlib
import multiprocessing
from multiprocessing.connection import Connection
from typing import Any

from sglang.srt.utils import kill_itself_when_parent_died

from coda_sglang.errors import CommandError
from coda_sglang.lab.simulate.engine.worker import SimulatedWorker, Step


class ForkedWorker:
    """Takes the arguments of `SimulatedWorker`. Create it before this process has a scheduler."""

    def __init__(self, *arguments: Any) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        self._process = fork.Process(target=_serve, args=(theirs, arguments), daemon=True)
        self._process.start()
        theirs.close()
        self._receive()

    def step(self, *arguments: Any) -> Step:
        self._pipe.send(arguments)
        step: Step = self._receive()
        return step

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except EOFError:
            raise CommandError("a simulated worker died; if memory ran out, lower --jobs") from None
        if isinstance(answer, CommandError):
            raise answer
        return answer


def _serve(pipe: Connection, arguments: tuple[Any, ...]) -> None:
    kill_itself_when_parent_died()
    try:
        worker = SimulatedWorker(*arguments)
    except CommandError as error:
        pipe.send(error)
        return
    pipe.send(None)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(worker.step(*pipe.recv()))
