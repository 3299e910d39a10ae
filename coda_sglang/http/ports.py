"""Finds a free port for a server on this machine."""

import contextlib
import random
import socket

from coda_sglang.errors import CommandError

# A server binds its port late. In the ephemeral range, a connection could take it before then.
_PORTS = range(10_000, 20_000)


def free_port() -> int:
    for port in random.sample(_PORTS, 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise CommandError(f"no free port from {_PORTS.start} to {_PORTS.stop - 1} on 127.0.0.1")
