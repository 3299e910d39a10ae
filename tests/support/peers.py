"""Runs other makers' programs beside Coda, in a network namespace that has loopback alone.

Mooncake and Dynamo listen on every interface, whatever they are told.
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

TOOLS = Path(os.environ.get("CODA_TEST_TOOLS", Path(sys.prefix).parent / ".tools"))
# `make peers` fills the first. The second has libibverbs, for a machine that lacks it.
PEERS, RDMA = TOOLS / "peers", TOOLS / "rdma/lib"
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


def environment(home):
    def joined(variable, path):
        return os.pathsep.join(filter(None, [os.environ.get(variable), str(path)]))

    return os.environ | {
        "HOME": str(home),
        "PYTHONPATH": joined("PYTHONPATH", PEERS),
        "LD_LIBRARY_PATH": joined("LD_LIBRARY_PATH", RDMA),
        "SGLANG_HOST_IP": "127.0.0.1",
        "MC_FORCE_TCP": "1",
        "HF_HUB_OFFLINE": "1",
        "LMCACHE_TRACK_USAGE": "false",
        "DO_NOT_TRACK": "1",
    }


def why_not_runnable(module, home):
    if not PEERS.is_dir():
        return "run `make peers` first"
    command = [*ISOLATED, sys.executable, "-c", f"import {module}"]
    try:
        done = subprocess.run(command, env=environment(home), capture_output=True, text=True)
    except FileNotFoundError as error:
        return f"no network namespace can be made: {error}"
    if done.returncode:
        return f"{module} does not load in a network namespace: {done.stderr.strip()[-200:]}"
    return None


@contextlib.contextmanager
def running(log, *arguments, env=None):
    """A Python module as a program."""
    with open(log, "w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            env=os.environ | (env or {}),
            cwd=log.parent,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
