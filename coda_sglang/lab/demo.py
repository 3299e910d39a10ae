"""What `make demo` runs: Coda beside a stock policy on a real server, and on a simulated H100."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from coda_sglang import cli
from coda_sglang.commands.console import say
from coda_sglang.engine.startup.hardware import has_gpu_hardware

_COMPARE_OPTIONS = "--out results/demo.html --minutes 8 --seed 0 --length-scale 0.01"
# A small cache, and a latency that even a busy CPU can meet.
_SERVER_FLAGS = (
    "--model-path HuggingFaceTB/SmolLM2-135M-Instruct --enable-hierarchical-cache "
    "--hicache-ratio 1.5 --max-total-tokens 1536 --chunked-prefill-size 256 --sleep-on-idle "
    "--coda-target-base-s 2 --coda-target-prefill-tps 500 --coda-target-token-ms 500"
)
_SIMULATE_OPTIONS = (
    "--gpu h100 --storage-gb 1000 --policy fcfs,shortest-prefill-first,coda --sessions 24 --steady "
    "--warmup-s 200 --duration-s 700"
)


def demo(trace: Annotated[Path | None, typer.Argument(help="Sessions to replay.")] = None) -> None:
    traces = ["--trace", str(trace)] if trace else []
    flags = _SERVER_FLAGS.split() + ([] if has_gpu_hardware() else ["--device", "cpu"])
    Path("results").mkdir(exist_ok=True)
    say("1. A real server with a small model, within its cache and past it.")
    _coda("compare", *_COMPARE_OPTIONS.split(), *traces, "--", *flags)
    say("")
    say("2. The same sessions at full length, on a simulated H100.")
    _coda("simulate", *_SIMULATE_OPTIONS.split(), *traces)
    say("")
    say("Next, ask how many of your own agents a node would carry:")
    say(f"{Path(sys.executable).with_name('coda')} plan --gpu h100 --trace ~/.claude/projects")


def _coda(*arguments: str) -> None:
    say(shlex.join(["coda", *arguments]))
    if exit_code := cli.main(arguments):
        raise typer.Exit(exit_code)


if __name__ == "__main__":
    typer.run(demo)
