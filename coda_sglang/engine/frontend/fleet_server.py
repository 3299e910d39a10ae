"""A fleet replica's SGLang server. Its Engine keywords are the first line of standard input."""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from coda_sglang.config import FLEET_DIRECTORY_VARIABLE
from coda_sglang.http.ports import free_port
from coda_sglang.policy.routing.telemetry import LABEL_HEADER

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.managers.tokenizer_manager import TokenizerManager
    from starlette.requests import Request


def _end_with_replica(directory: Path) -> None:
    # This blocks until the replica closes the pipe. sys.stdin would hold its lock across a fork.
    os.read(0, 1)
    shutil.rmtree(directory, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _pass_label(
    _manager: TokenizerManager, obj: GenerateReqInput, request: Request | None = None
) -> None:
    """`routing_key` is the one free field that reaches the scheduler from every route."""
    obj.routing_key = None if request is None else request.headers.get(LABEL_HEADER)


def _serve(keywords: dict[str, object], directory: Path) -> None:
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.plugins import load_plugins

    from coda_sglang.engine import patches

    load_plugins()
    patches.install({patches.LABEL: _pass_label})
    port = free_port()

    def announce() -> None:
        (directory / "port.new").write_text(str(port))
        (directory / "port.new").replace(directory / "port")

    server_args = Engine.server_args_class(**keywords, host="127.0.0.1", port=port)
    launch_server(server_args, launch_callback=announce)


def main() -> None:
    directory = Path(os.environ[FLEET_DIRECTORY_VARIABLE])
    # A replica's ranks share a machine, so they can rendezvous in a file, with no network port.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{directory}/group"
    keywords = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_replica, args=(directory,), daemon=True).start()
    try:
        _serve(keywords, directory)
    except Exception as error:
        (directory / "error").write_text(str(error))
        raise


if __name__ == "__main__":
    main()
