"""What `make demo` runs: a real server's decisions, and then Coda beside SGLang's own policies."""

import asyncio
import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from coda_sglang import cli
from coda_sglang.bench.endpoint import Endpoint, fetch_status
from coda_sglang.bench.local_server import local_server
from coda_sglang.commands.console import print_error, say
from coda_sglang.engine.startup.hardware import has_gpu_hardware
from coda_sglang.errors import BenchError
from coda_sglang.traces.readers import read_traces

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LOG = Path("results/demo-server.log")
# The sessions queue for these two slots, so that there is something to decide.
_SERVER_FLAGS = (
    f"--model-path {_MODEL} --schedule-policy coda --enable-hierarchical-cache --hicache-ratio 1.5 "
    "--max-total-tokens 1536 --max-running-requests 2 --chunked-prefill-size 256 --sleep-on-idle"
)
# A latency that even a busy CPU can meet. Coda parks nobody for a pace that is out of reach.
_TARGET = {"base-s": 2, "prefill-tps": 500, "token-ms": 1000}
_REPLAY_OPTIONS = (
    "--sessions 16 --length-scale 0.01 --time-scale 0.1 --warmup-s 0 --duration-s 100 --ramp-s 10"
)
_SIMULATE_OPTIONS = (
    "--gpu h100 --storage-gb 1000 --policy fcfs,shortest-prefill-first,coda --sessions 24 --steady "
    "--warmup-s 200 --duration-s 700"
)


def demo(trace: Annotated[Path | None, typer.Argument(help="Sessions to replay.")] = None) -> None:
    # So that a kill also unwinds the `with` below and stops the server.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        if trace is not None:
            # A bad trace is refused now, and not after the server has started.
            read_traces([trace])
        traces = ["--trace", str(trace)] if trace else []
        _serve(traces)
        say("")
        say("2. Coda beside SGLang's own policies: the same sessions on a simulated H100.")
        _coda("simulate", *_SIMULATE_OPTIONS.split(), *traces)
        say("")
        say("Next, ask how many of your own agents a node would carry:")
        say(f"{Path(sys.executable).with_name('coda')} plan --gpu h100 --trace ~/.claude/projects")
    except BenchError as error:
        print_error(str(error))
        raise typer.Exit(1) from None


def _coda(*arguments: str) -> None:
    say(shlex.join(["coda", *arguments]))
    if exit_code := cli.main(arguments):
        raise typer.Exit(exit_code)


def _serve(traces: list[str]) -> None:
    flags = _SERVER_FLAGS.split() + ([] if has_gpu_hardware() else ["--device", "cpu"])
    flags += (f"--coda-target-{name}={value}" for name, value in _TARGET.items())
    slo = (f"--slo-{name}={value}" for name, value in _TARGET.items())
    say("1. A real server with a small model, and more sessions than it can serve on time.")
    say(f"python -m sglang.launch_server {' '.join(flags)}")
    say(f"Starting takes about a minute. The log is {_LOG}.")
    with local_server(flags, _LOG) as url:
        _coda("replay", "--url", url, *_REPLAY_OPTIONS.split(), *slo, *traces)
        _print_decisions(asyncio.run(fetch_status(Endpoint(url))).workers[0])


def _print_decisions(worker: dict[str, Any]) -> None:
    say("")
    say("What Coda decided (GET /coda/status):")
    meanings = {
        "admitted": "requests admitted",
        "admitted_ahead": "of them ahead of an older request",
        "admitted_beside_chunk": "beside a chunked prefill that had begun",
        "parked_total": "parked, since they could no longer be on time",
        "on_time": "ended on time",
        "device_tokens": "prompt tokens found on the device",
        "host_tokens": "restored from host memory",
        "prefill_tokens": "computed",
    }
    for key, meaning in meanings.items():
        say(f"{worker[key]:>9,}  {meaning}")


if __name__ == "__main__":
    typer.run(demo)
