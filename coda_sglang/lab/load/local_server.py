"""Runs an SGLang server on this machine for as long as a `with` block lasts."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from coda_sglang.commands.endpoint import Endpoint
from coda_sglang.errors import CommandError
from coda_sglang.http.ports import free_port
from coda_sglang.lab.load.sglang_routes import is_ready

_SET_PARENT_DEATH_SIGNAL = 1
_LOG_TAIL_LINES = 3
# SGLang takes its keys only as flags, which any user could read with `ps`.
_KEY_VARIABLE = "CODA_SERVER_KEY"
_LAUNCH = f"""import os, runpy, sys
key = os.environ.pop("{_KEY_VARIABLE}")
sys.argv += "--api-key", key, "--admin-api-key", key
runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)"""
# Matches the last line of a traceback, or an argparse error.
_REASON = re.compile(r"^(?:[\w.]*(?:Error|Exception|Refused)\w*|(?:.*: )?error): .+", re.MULTILINE)


@contextlib.contextmanager
def local_server(flags: Sequence[str], log_path: Path, timeout_s: float) -> Iterator[Endpoint]:
    """Yields the server once it is ready. It has a free loopback port and a new API key."""
    port, key = free_port(), secrets.token_hex()
    endpoint = Endpoint(f"http://127.0.0.1:{port}", key)
    own = "--host", "127.0.0.1", "--port", str(port)
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-c", _LAUNCH, *flags, *own],
            env=os.environ | {_KEY_VARIABLE: key},
            stdout=log,
            stderr=subprocess.STDOUT,
            # A new process group lets the server be killed together with its workers.
            start_new_session=True,
            preexec_fn=_end_with_parent,
        )
    try:
        deadline_s = time.monotonic() + timeout_s
        while not is_ready(endpoint):
            if process.poll() is not None:
                raise CommandError(
                    f"the server did not start: {_reason(log_path)} (see {log_path})"
                )
            if time.monotonic() > deadline_s:
                raise CommandError(
                    f"the server was not ready in {timeout_s:.0f} s (see {log_path})"
                )
            time.sleep(0.5)
        yield endpoint
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _end_with_parent() -> None:
    """Has Linux kill this process when its parent dies, even by SIGKILL, as SGLang's workers do."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _reason(log_path: Path) -> str:
    """Returns the log's first error, since later ones are other processes noticing the failure.

    SGLang also logs errors that it recovers from, so errors before a worker's crash are skipped.
    """
    text = log_path.read_text(errors="replace")
    found = _REASON.search(text, max(0, text.find("hit an exception")))
    return found[0] if found else " ".join(text.splitlines()[-_LOG_TAIL_LINES:])
