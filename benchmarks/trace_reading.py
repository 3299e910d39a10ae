"""Times `coda trace stats` on large generated traces, against a plain parse of the same files.

    python benchmarks/trace_reading.py [--rounds 400000] [--logs]

The plain parse is the standard library's csv or json over every row, keeping nothing. Each figure
is from a fresh process, start-up included. The JSONL takes about 600 MB of temporary space.
With --logs, it reads agents' logs instead, which take about 6 kB for each round.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from xopen import xopen

ROUNDS_PER_SESSION = 80
TOOLS = ("Bash", "Read", "Edit", "Grep")
CODA = "import sys; from coda_sglang.cli import main; sys.exit(main())"
PLAIN_CSV = "import csv, sys\nfor row in csv.reader(open(sys.argv[1])): pass"
PLAIN_JSONL = "import json, sys, xopen\nfor s in xopen.xopen(sys.argv[1], threads=0): json.loads(s)"


def generate_rounds(count: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    context = 0
    for number in range(count):
        session, index = divmod(number, ROUNDS_PER_SESSION)
        prefix = context if index else 0
        appended, output = rng.randint(50, 3000), rng.randint(20, 800)
        context = prefix + appended + output
        yield {
            "session_id": f"session-{session:032x}",
            "round_idx": index,
            "input_len": appended,
            "output_len": output,
            "prefix_len": prefix,
            "tool_wait_after_ms": round(rng.lognormvariate(5.3, 2), 3),
            "tool_name": rng.choice(TOOLS),
        }


def write_csv(path: Path, count: int) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(next(generate_rounds(1))))
        writer.writeheader()
        writer.writerows(generate_rounds(count))


def write_jsonl(path: Path, count: int) -> None:
    """Rows have the fields that TraceLab's have, read by Coda or not, for a realistic size."""
    now = datetime(2026, 1, 1, tzinfo=UTC)
    with path.open("w") as file:
        for number, round_ in enumerate(generate_rounds(count)):
            sent, replied = now.isoformat(), (now + timedelta(seconds=5)).isoformat()
            now += timedelta(seconds=5, milliseconds=round_["tool_wait_after_ms"])
            call = {"tool_name": round_["tool_name"], "tool_call_id": f"toolu_{number:022x}"}
            events = {"tool_result": sent, "reasoning": replied, "text": replied}
            row = {
                "provider": "claude",
                "model": "a-model-name",
                "session_id": round_["session_id"],
                "round_index": round_["round_idx"],
                "round_id": f"msg_{number:024x}",
                "trace_key": f"claude:{round_['session_id']}:msg_{number:024x}",
                "input_tokens_total": round_["prefix_len"] + round_["input_len"],
                "prefix_tokens": round_["prefix_len"],
                "newly_append_tokens": round_["input_len"],
                "output_tokens": round_["output_len"],
                "timing_events": [
                    {"event_type": kind, "timestamp": at, "source": f"content.{kind}"} | call
                    for kind, at in (events | {"tool_call": replied}).items()
                ],
                "tools": [
                    call
                    | {"emitted_at": replied, "result_at": now.isoformat(), "is_error": False}
                    | {"tool_wall_latency_ms": round(round_["tool_wait_after_ms"])}
                ],
            }
            row |= {f"current_input_counter_{at}": at for at in range(8)}
            file.write(json.dumps(row, separators=(",", ":")) + "\n")


def write_log(path: Path, count: int) -> None:
    """Writes one session as Claude Code or Codex does, depending on the file's name."""
    rng, total = random.Random(0), 0
    with xopen(path, "w", compresslevel=1, threads=0) as file:
        for number, round_ in enumerate(generate_rounds(count)):
            at = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=number)).isoformat()
            text, tool = rng.randbytes(280).hex() * 10, round_["tool_name"]
            prompt = round_["prefix_len"] + round_["input_len"]
            usage = {"input_tokens": prompt, "output_tokens": round_["output_len"]}
            if path.name.startswith("claude"):
                content = [{"type": "tool_use", "name": tool}]
                reply = {"id": f"msg_{number:024x}", "usage": usage, "content": content}
                lines = [
                    {"type": "user", "sessionId": "s", "message": {"content": text}},
                    {"type": "assistant", "message": reply | {"stop_reason": "tool_use"}},
                ]
            else:
                totals = usage | {"input_tokens": (total := total + prompt)}
                info = {"total_token_usage": totals, "last_token_usage": usage}
                lines = [
                    {"type": "response_item", "payload": {"type": "message", "content": text}},
                    {"type": "response_item", "payload": {"type": "function_call", "name": tool}},
                    {"type": "event_msg", "payload": {"type": "token_count", "info": info}},
                ]
            file.writelines(json.dumps(line | {"timestamp": at}) + "\n" for line in lines)


def measure(script: str, *arguments: str | Path) -> tuple[float, float, float]:
    """Returns a process's wall seconds, CPU seconds and peak memory in MB."""
    started = time.perf_counter()
    command = [sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=400_000)
    parser.add_argument("--logs", action="store_true")
    rounds = (arguments := parser.parse_args()).rounds
    table = Table(
        "Format", "File, MB", "Wall, s", "CPU, s", "Peak, MB", "Plain CPU, s", "Ratio", box=None
    )
    formats = {"Round CSV": (write_csv, PLAIN_CSV), "TraceLab JSONL": (write_jsonl, PLAIN_JSONL)}
    if arguments.logs:
        formats = dict.fromkeys(("claude.jsonl", "codex.jsonl.zst"), (write_log, PLAIN_JSONL))
    for name, (write, plain) in formats.items():
        with tempfile.TemporaryDirectory() as folder:
            path, out = Path(folder, name), Path(folder, "stats.json")
            write(path, rounds)
            _, plain_s, _ = measure(plain, path)
            wall_s, cpu_s, peak_mb = measure(CODA, "trace", "stats", path, "--json", out)
            assert json.loads(out.read_text())["rounds"] == rounds
            figures = (path.stat().st_size / 1e6, wall_s, cpu_s, peak_mb, plain_s, cpu_s / plain_s)
            table.add_row(name, *(f"{figure:.1f}" for figure in figures))
    Console().print(f"coda trace stats on {rounds:,} rounds", table)


if __name__ == "__main__":
    main()
