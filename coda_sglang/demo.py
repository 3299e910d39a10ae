"""What `make demo` runs: serve a small model under Coda, replay sessions, show what it decided."""

from __future__ import annotations

import json
import signal
import sys
import urllib.request
from pathlib import Path
from typing import Annotated, Any

import typer

from coda_sglang import cli
from coda_sglang.bench.local_server import local_server
from coda_sglang.commands.console import print_error, say
from coda_sglang.engine.startup.hardware import has_gpu_hardware
from coda_sglang.errors import BenchError
from coda_sglang.traces.readers import read_traces

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LOG = Path("results/demo-server.log")
# A pool of a few sessions and a few running requests, so that there is something to decide.
_SERVER_FLAGS = (
    f"--model-path {_MODEL} --schedule-policy coda --enable-hierarchical-cache --hicache-ratio 8 "
    "--max-total-tokens 2048 --max-running-requests 4 --chunked-prefill-size 256"
)
_REPLAY_OPTIONS = (
    "--sessions 12 --length-scale 0.01 --time-scale 0.1 --warmup-s 20 --duration-s 60 --ramp-s 15"
)


def demo(trace: Annotated[Path | None, typer.Argument(help="Sessions to replay.")] = None) -> None:
    # So that a kill also unwinds the `with` below and stops the server.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        if trace is not None:
            # A bad trace is refused now, and not after the server has started.
            read_traces([trace])
        flags = _SERVER_FLAGS.split() + ([] if has_gpu_hardware() else ["--device", "cpu"])
        say(f"python -m sglang.launch_server {' '.join(flags)}")
        say(f"Starting takes about a minute. The log is {_LOG}.")
        with local_server(flags, _LOG) as url:
            options = _REPLAY_OPTIONS.split() + (["--trace", str(trace)] if trace else [])
            say(f"coda replay --url {url} {' '.join(options)}")
            if exit_code := cli.main(["replay", "--url", url, *options]):
                raise typer.Exit(exit_code)
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"{url}/coda/status", timeout=60) as reply:
                _print_decisions(json.load(reply)["workers"][0])
    except BenchError as error:
        print_error(str(error))
        raise typer.Exit(1) from None


def _print_decisions(worker: dict[str, Any]) -> None:
    say("")
    say("What Coda decided (GET /coda/status), warm-up included:")
    meanings = {
        "admitted": "requests admitted",
        "admitted_ahead": "of them ahead of an older request",
        "admitted_beside_chunk": "beside a chunked prefill that had begun",
        "admitted_overdue": "after waiting longer than W_max",
        "device_tokens": "prompt tokens found on the device",
        "host_tokens": "restored from host memory",
        "prefill_tokens": "computed",
    }
    for key, meaning in meanings.items():
        say(f"{worker[key]:>9,}  {meaning}")


if __name__ == "__main__":
    typer.run(demo)
