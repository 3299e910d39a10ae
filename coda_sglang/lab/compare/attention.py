"""Times Coda's attention paths against the server's own default, on batches of mixed lengths."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from coda_sglang.commands.endpoint import Endpoint
from coda_sglang.config import POLICY_NAME
from coda_sglang.errors import CommandError
from coda_sglang.lab.compare import tokens
from coda_sglang.lab.compare.comparison import flag_value
from coda_sglang.lab.compare.findings import LEAST_DIFFERENCE
from coda_sglang.lab.load.local_server import local_server
from coda_sglang.lab.load.protocol import ServerInfo
from coda_sglang.lab.load.sglang_routes import fetch_server_info, flush_cache, generate
from coda_sglang.lab.summary import Summary, Table
from coda_sglang.lab.traces.trace import Session

_BATCH_SIZES = 4, 8, 16, 32
_SHORT_REPLY, _LONG_REPLY, _REPEATS = 8, 72, 3
# Every request of a batch must run at once, so a batch takes at most this share of the pool.
_POOL_SHARE = 0.8
# Admission must not hold back any request of a batch.
_OWN_FLAGS = "--schedule-policy", POLICY_NAME, "--coda-overload", "off"


class _Times(NamedTuple):
    prefill_ms: float
    step_ms: float


@dataclass
class AttentionComparison:
    flags: list[str]
    sessions: list[Session]
    seeds: list[int]
    length_scale: float | None
    log_path: Path
    timeout_s: float
    say: Callable[[str], None]

    def run(self, paths: Sequence[str]) -> Summary:
        with self._server(["--coda-attention", "off"]) as endpoint:
            server = fetch_server_info(endpoint)
            device = endpoint.status().features["admission"]["device"]
            batches = list(self._batches(server))
            if not batches:
                raise CommandError("four contexts do not fit this server; lower --length-scale")
            replies = tokens.collect_replies(endpoint, server)
            default = [_time(endpoint, server, batch) for batch in batches]
        rows, verdicts = list[tuple[str, ...]](), []
        for path in paths:
            for flags in self._ways_to_run(path, server):
                name = " ".join(flags)
                with self._server(flags) as endpoint:
                    feature = endpoint.status().features["attention"]
                    if not feature["enabled"]:
                        verdicts.append(f"{name} does nothing here: {feature['reason']}.")
                        continue
                    tokens.check_replies(replies, tokens.collect_replies(endpoint, server))
                    times = [_time(endpoint, server, batch) for batch in batches]
                rows += (_row(name, *each) for each in zip(batches, default, times, strict=True))
                verdicts.append(_verdict(name, default, times))
                break
        headings = "Flags", "Requests", "Longest", "Mean", "Default, ms", "Step", "Prefill"
        title = "Measured: the default's decode step, and each path's times relative to the default"
        return Summary(
            headline=f"Attention paths on {server.tp_size} x {device}",
            verdict=" ".join(verdicts),
            tables=[Table(title, headings, rows)] if rows else [],
            notes=["Longest and Mean are a batch's context lengths, in tokens."],
        )

    def _server(self, flags: list[str]) -> AbstractContextManager[Endpoint]:
        self.say(f"Starting the server with {' '.join(flags)}. Its log is {self.log_path}.")
        return local_server([*self.flags, *_OWN_FLAGS, *flags], self.log_path, self.timeout_s)

    def _ways_to_run(self, path: str, server: ServerInfo) -> Iterator[list[str]]:
        """Yields the flags to try for a path: on the default back end, and then on FlashInfer."""
        yield ["--coda-attention", path]
        if server.device != "cpu" and flag_value(self.flags, "--attention-backend") is None:
            yield ["--coda-attention", path, "--attention-backend", "flashinfer"]

    def _batches(self, server: ServerInfo) -> Iterator[list[int]]:
        """Yields batches of context lengths, drawing each request in proportion to its reply."""
        rounds = [round_ for session in self.sessions for round_ in session.rounds]
        scale = self.length_scale or server.fitting_scale(max(r.context_len for r in rounds))
        longest = server.max_request_tokens - _LONG_REPLY
        for size in _BATCH_SIZES:
            for seed in self.seeds:
                drawn = random.Random(seed).choices(rounds, [r.output_len for r in rounds], k=size)
                lengths = [min(longest, max(1, round(r.prompt_len * scale))) for r in drawn]
                fits = sum(lengths) + size * _LONG_REPLY < _POOL_SHARE * server.max_total_num_tokens
                if fits and size <= (server.max_running_requests or size):
                    yield lengths


def _time(endpoint: Endpoint, server: ServerInfo, lengths: list[int]) -> _Times:
    """Times the prefill, and derives a step's time from a long reply minus a short one."""
    rng = random.Random(0)
    prompts = [rng.choices(server.token_ids, k=length) for length in lengths]

    def took_ms(reply_tokens: int) -> float:
        began_s = time.monotonic()
        generate(endpoint, prompts, reply_tokens)
        return (time.monotonic() - began_s) * 1e3

    flush_cache(endpoint)
    prefill_ms = took_ms(1)
    short, long = (min(took_ms(n) for _ in range(_REPEATS)) for n in (_SHORT_REPLY, _LONG_REPLY))
    return _Times(prefill_ms, (long - short) / (_LONG_REPLY - _SHORT_REPLY))


def _row(name: str, lengths: list[int], default: _Times, times: _Times) -> tuple[str, ...]:
    return (
        *(name, str(len(lengths)), f"{max(lengths):,}", f"{fmean(lengths):,.0f}"),
        f"{default.step_ms:.1f}",
        f"{times.step_ms / default.step_ms:.2f}",
        f"{times.prefill_ms / default.prefill_ms:.2f}",
    )


def _verdict(name: str, default: list[_Times], times: list[_Times]) -> str:
    prefill, step = (
        sum(ours) / sum(theirs)
        for ours, theirs in zip(zip(*times, strict=True), zip(*default, strict=True), strict=True)
    )
    gains = step < 1 - LEAST_DIFFERENCE and prefill < 1 + LEAST_DIFFERENCE
    return (
        f"With {name}, a decode step takes {step:.2f} times as long as by default, and a prefill "
        f"{prefill:.2f} times: {'use it' if gains else 'keep the default'}."
    )
