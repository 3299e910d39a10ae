"""Runs an SGLang server on this machine for as long as a `with` block lasts."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from coda_sglang.errors import BenchError
from coda_sglang.http.ports import free_port

_START_TIMEOUT_S = 900
_LOG_TAIL_LINES = 3


@contextlib.contextmanager
def local_server(flags: Sequence[str], log_path: Path) -> Iterator[str]:
    """Yields the server's URL once it has warmed up."""
    port = free_port()
    command = [sys.executable, "-m", "sglang.launch_server", *flags]
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            stdout=log,
            stderr=subprocess.STDOUT,
            # Its own process group, so that its workers can be stopped with it.
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while "ready to roll" not in (text := log_path.read_text(errors="replace")):
            if process.poll() is not None or time.monotonic() > deadline:
                tail = " ".join(text.splitlines()[-_LOG_TAIL_LINES:])
                raise BenchError(f"the server did not start. {log_path} ends with: {tail}")
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
