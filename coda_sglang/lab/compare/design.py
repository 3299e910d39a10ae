"""Chooses the loads and the length of each run, from the server's real pools and the time left."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from coda_sglang.commands.endpoint import Status
from coda_sglang.errors import CommandError
from coda_sglang.lab.compare.result_file import Design, ServerFacts
from coda_sglang.lab.load.protocol import ServerInfo
from coda_sglang.lab.load.scenario import Load, Slo, WorkloadOptions
from coda_sglang.lab.load.workload import Workload, longest_request
from coda_sglang.lab.traces.trace import Session

# The default loads, as multiples of the number of sessions that the cache holds.
_LOADS = 0.5, 1.0, 2.0
_MOST_SESSIONS = 2_000
_WARMUP_SHARE, _LEAST_RUN_S = 1 / 3, 10.0
# A session must send many requests within a run for its cached KV to matter.
_GAPS_IN_A_RUN = 20
_SESSIONS_SAMPLED = 200
_CODA_SETTINGS = "overload", "reclaim", "max_park_s", "park_budget", "tau_ms", "max_wait_ms"
_TARGET = {"target_base_s", "target_prefill_tps", "target_token_ms"}


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    """The command's options. `design_of` chooses those that are None.

    A saved comparison resumes by a digest of the field names and values, so do not rename them.
    """

    flags: list[str]
    stock: str
    sessions: list[Session]
    is_synthetic: bool
    minutes: float
    seeds: list[int]
    loads: list[int] | None
    length_scale: float | None
    max_gap_s: float | None
    # Each run overrides its `seed`, `length_scale` and `max_gap_s`.
    workload: WorkloadOptions


def facts_of(server: ServerInfo, status: Status) -> ServerFacts:
    admission, worker = status.features["admission"], status.workers[0]
    device, cache = server.max_total_num_tokens, worker["cache_tokens"]
    is_write_back = server.hicache_write_policy == "write_back"
    stock_settings: dict[str, Any] = {
        # A CPU overlaps nothing, whatever the flag says.
        "disable_overlap_schedule": server.disable_overlap_schedule or server.device == "cpu",
        "hicache_write_policy": server.hicache_write_policy,
    }
    path = server.model_path or "unknown"
    return ServerFacts(
        model=Path(path).name if Path(path).exists() else path,
        device=admission["device"],
        sglang_version=server.version,
        coda_version=status.version,
        tp_size=server.tp_size,
        kv_dtype="fp8" if server.kv_cache_dtype.startswith("fp8") else "bf16",
        device_tokens=device,
        host_tokens=(cache - device * is_write_back) * ("host" in admission["tiers"]),
        cache_tokens=cache,
        has_storage="storage" in admission["tiers"],
        token_bytes=max(1.0, server.kv_bytes / device),
        page_tokens=server.page_size or 1,
        chunk_tokens=max(server.chunked_prefill_size or 0, 0) or device,
        max_running=server.max_running_requests,
        accept_length=worker["tokens_per_step"],
        stock_settings=stock_settings,
        coda_settings={name: status.settings[name] for name in sorted({*_CODA_SETTINGS, *_TARGET})},
    )


def design_of(
    options: CompareOptions, server: ServerInfo, facts: ServerFacts, replay_s: float
) -> Design:
    """`replay_s` is the time for all runs together."""
    runs = 2 * len(options.seeds) * len(options.loads or _LOADS)
    if (run_s := replay_s / runs) < _LEAST_RUN_S:
        more = math.ceil(options.minutes + (_LEAST_RUN_S * runs - replay_s) / 60)
        raise CommandError(
            f"starting this server leaves no time for runs; raise --minutes past {more}"
        )
    max_gap_s = options.max_gap_s
    if max_gap_s is None:
        max_gap_s = min(options.workload.max_gap_s, round(run_s / _GAPS_IN_A_RUN, 1))
    workload = Workload(options.sessions, replace(options.workload, max_gap_s=max_gap_s))
    longest = longest_request(workload.sessions)
    scale = options.length_scale or server.fitting_scale(longest)
    found = (workload.steady_state.rest_of(n).rounds[0] for n in range(_SESSIONS_SAMPLED))
    # The cache holds the preamble once.
    own_tokens = fmean(max(1, r.context_len - options.workload.preamble_tokens) for r in found)
    held = server.workers * facts.cache_tokens / (own_tokens * scale)
    held = min(max(2, held), _MOST_SESSIONS / _LOADS[-1])
    base_s, prefill_tps, token_ms = (float(facts.coda_settings[name]) for name in sorted(_TARGET))
    return Design(
        loads=options.loads or [round(share * held) for share in _LOADS],
        run_s=float(math.floor(run_s)),
        length_scale=scale,
        max_gap_s=max_gap_s,
        slo=Slo(
            slo_base_s=base_s,
            slo_prefill_tps=prefill_tps,
            slo_token_ms=token_ms or Slo().slo_token_ms,
        ),
    )


def case_of(
    options: CompareOptions, design: Design, sessions: int, seed: int
) -> tuple[Load, WorkloadOptions]:
    """Returns one run's settings. Sessions start midway, so that a short run fills the cache."""
    warmup_s = float(round(design.run_s * _WARMUP_SHARE))
    load = Load(
        sessions=sessions,
        steady=True,
        warmup_s=warmup_s,
        ramp_s=warmup_s / 2,
        duration_s=design.run_s - warmup_s,
        timeout_s=2 * design.run_s,
    )
    changes = {"length_scale": design.length_scale, "max_gap_s": design.max_gap_s}
    return load, replace(options.workload, seed=seed, **changes)
