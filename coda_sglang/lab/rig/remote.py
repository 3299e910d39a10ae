"""Starts the rig in child processes and calls its methods. This module does not import SGLang."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from operator import methodcaller
from pathlib import Path
from typing import Any

from coda_calibration.rig import Rig
from coda_sglang.errors import CommandError

_LAUNCH = "from coda_sglang.lab.rig.launch import main; main()"
# Matches an argparse error, or the last line of a traceback.
_ERROR = re.compile(r"^(?:[\w ]+: )?error: (.+)|^([\w.]+Error: .+)", re.MULTILINE)
_POLL_S = 1.0
_EXIT_WAIT_S = 10


@dataclass
class _RemoteRig:
    _connection: Connection
    _launcher: subprocess.Popen[bytes]
    _log_path: Path

    def __getattr__(self, method: str) -> Callable[..., Any]:
        """Each method of a `Rig` runs on every rank, and the leader answers."""
        return lambda *arguments: self._ask(methodcaller(method, *arguments))

    def _ask(self, operation: Callable[[Rig], Any]) -> Any:
        log_start = self._log_path.stat().st_size
        with contextlib.suppress(EOFError, OSError):
            self._connection.send(operation)
            while self._launcher.poll() is None:
                if self._connection.poll(_POLL_S):
                    return self._connection.recv()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._launcher.wait(_EXIT_WAIT_S)
        cause = self._cause(log_start)
        raise CommandError(f"SGLang stopped: {cause} (the log is {self._log_path})")

    def _cause(self, start: int) -> str:
        text = self._log_path.read_bytes()[start:].decode(errors="replace").strip()
        # Take the first error, because processes that die afterwards log errors of their own.
        if found := _ERROR.search(text):
            return (found[1] or found[2]).rstrip(".")
        return text.rpartition("\n")[2] or "it gave no reason"


@contextlib.contextmanager
def remote_rig(flags: Sequence[str], log_path: Path) -> Iterator[Rig]:
    ours, theirs = multiprocessing.Pipe()
    with theirs, log_path.open("w") as log:
        launcher = subprocess.Popen(
            [sys.executable, "-P", "-c", _LAUNCH, str(theirs.fileno()), *flags],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno()],
            # A new process group lets the launcher be killed together with its workers.
            start_new_session=True,
        )
    try:
        yield _RemoteRig(ours, launcher, log_path)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)
        launcher.wait()
        ours.close()
