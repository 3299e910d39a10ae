"""Every metric of a run, from its records. docs/formats.md defines them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from coda_sglang.lab.load.records import RequestRecord, Window
from coda_sglang.lab.load.scenario import Slo
from coda_sglang.lab.load.tasks import judged_tasks, tasks_in

_SMALLEST_CONTEXT_BAND = 1024


class ContextBand(msgspec.Struct, frozen=True, kw_only=True):
    """TTFT for prompts between half of `max_prompt_tokens` and all of it, or from 0 to 1,024."""

    max_prompt_tokens: int
    requests: int
    ttft_mean_s: float | None
    ttft_p50_s: float | None
    ttft_p95_s: float | None
    ttft_p99_s: float | None
    ttft_max_s: float | None


class Metrics(msgspec.Struct, frozen=True, kw_only=True):
    """A statistic of no samples is None."""

    requests: int
    completed: int
    failed: int
    unfinished: int
    errors: int
    output_tps: float
    request_tps: float
    useful_tps: float
    slo_tps: float
    slo_share: float | None
    timed_out: float
    ttft_mean_s: float | None
    ttft_p50_s: float | None
    ttft_p95_s: float | None
    ttft_p99_s: float | None
    ttft_max_s: float | None
    tbt_mean_s: float | None
    tbt_p50_s: float | None
    tbt_p95_s: float | None
    tbt_p99_s: float | None
    tbt_max_s: float | None
    e2e_mean_s: float | None
    e2e_p50_s: float | None
    e2e_p95_s: float | None
    e2e_p99_s: float | None
    e2e_max_s: float | None
    completed_sessions: int
    session_mean_s: float | None
    session_p50_s: float | None
    session_p95_s: float | None
    session_p99_s: float | None
    session_max_s: float | None
    reuse: float | None
    reuse_device: float | None
    reuse_host: float | None
    reuse_storage: float | None
    recomputed_tokens: int
    decode_concurrency: float
    ttft_by_context: list[ContextBand]
    interactivity_p90: float | None
    tasks: int
    tasks_given_up: int
    task_slo_share: float | None
    task_stall_share: float | None
    task_slowdown_p50: float | None
    task_slowdown_p90: float | None
    long_task_slowdown_p50: float | None


def compute_metrics(records: Sequence[RequestRecord], window: Window, slo: Slo) -> Metrics:
    start_s = window.window_start_s
    seen = [record for record in records if record.end_s >= start_s]
    completed = [record for record in seen if record.outcome == "completed"]
    failed = [record for record in seen if record.outcome == "failed"]
    unfinished = [record for record in seen if record.outcome == "unfinished"]

    within_slo = [r for r in seen if is_on_time(r, slo)]
    judged = [r for r in seen if is_on_time(r, slo) is not None]

    waits = [(r.prompt_tokens, wait_s) for r in seen if (wait_s := ttft_s(r, start_s)) is not None]
    gaps = [gap for record in seen for gap in record.token_gaps]
    session_starts_s = {record.session: record.sent_s for record in records if record.round == 0}
    session_times_s = [
        record.end_s - session_starts_s[record.session]
        for record in completed
        if record.last_round and record.session in session_starts_s
    ]
    decoding_s = sum(
        r.end_s - max(r.first_token_s, start_s) for r in seen if r.first_token_s is not None
    )
    prompt_tokens = sum(record.prompt_tokens for record in completed)

    def per_second(amount: float) -> float:
        return _ratio(amount, window.length_s) or 0.0

    return Metrics(
        requests=len(seen),
        completed=len(completed),
        failed=len(failed),
        unfinished=len(unfinished),
        errors=sum(record.errors for record in seen),
        output_tps=per_second(sum(record.window_tokens for record in seen)),
        request_tps=per_second(len(completed)),
        useful_tps=per_second(sum(r.appended_tokens + r.window_tokens for r in completed)),
        slo_tps=per_second(sum(record.window_tokens for record in within_slo)),
        slo_share=_ratio(len(within_slo), len(judged)),
        timed_out=_ratio(sum(record.timeouts > 0 for record in seen), len(seen)) or 0.0,
        completed_sessions=len(session_times_s),
        reuse=_ratio(sum(map(_cached_tokens, completed)), prompt_tokens),
        reuse_device=_ratio(sum(record.device_tokens for record in completed), prompt_tokens),
        reuse_host=_ratio(sum(record.host_tokens for record in completed), prompt_tokens),
        reuse_storage=_ratio(sum(record.storage_tokens for record in completed), prompt_tokens),
        recomputed_tokens=sum(max(0, r.reusable_tokens - _cached_tokens(r)) for r in completed),
        decode_concurrency=per_second(decoding_s),
        ttft_by_context=_band_by_context(waits),
        **_describe("ttft", [wait_s for _, wait_s in waits]),
        **_describe("tbt", [gap_s for gap_s, _ in gaps], [tokens for _, tokens in gaps]),
        **_describe("e2e", [record.end_s - record.sent_s for record in completed]),
        **_describe("session", session_times_s),
        **experience_metrics(records, window, slo),
    )


def experience_metrics(
    records: Sequence[RequestRecord], window: Window, slo: Slo
) -> dict[str, Any]:
    """Returns the fields of `Metrics` for interactivity and for tasks."""
    start_s = window.window_start_s
    seconds_per_token = [
        (r.end_s - r.sent_s) / r.output_tokens
        for r in records
        if r.outcome == "completed" and r.end_s >= start_s and r.output_tokens
    ]
    tasks, judged = tasks_in(records, window), judged_tasks(records, window, slo)
    slowdowns = [task.slowdown(slo) for task in judged]
    stalled = [task.has_stalled for task in tasks if task.has_ended or task.has_stalled]
    return {
        "interactivity_p90": _ratio(1, _percentile(seconds_per_token, 90) or 0),
        "tasks": sum(task.has_ended for task in tasks),
        "tasks_given_up": sum(task.is_given_up for task in tasks),
        "task_slo_share": _ratio(sum(not task.is_late(slo) for task in judged), len(judged)),
        "task_stall_share": _ratio(sum(stalled), len(stalled)),
        "task_slowdown_p50": _percentile(slowdowns, 50),
        "task_slowdown_p90": _percentile(slowdowns, 90),
        "long_task_slowdown_p50": _percentile([t.slowdown(slo) for t in judged if t.is_long], 50),
    }


def is_on_time(record: RequestRecord, slo: Slo) -> bool | None:
    """Returns None for an unfinished request that is still within its allowance."""
    is_complete = record.outcome == "completed"
    tokens = record.output_tokens if is_complete else record.requested_tokens
    is_late = record.end_s - record.sent_s > slo.allowance_s(record.prompt_tokens, tokens)
    if is_late or record.outcome == "failed":
        return False
    return True if is_complete else None


def _cached_tokens(record: RequestRecord) -> int:
    return record.device_tokens + record.host_tokens + record.storage_tokens


def ttft_s(record: RequestRecord, window_start_s: float) -> float | None:
    if record.first_token_s is None:
        # A waiting request counts with its age, so that starving it cannot improve TTFT.
        return record.end_s - record.sent_s if record.outcome == "unfinished" else None
    return record.first_token_s - record.sent_s if record.first_token_s >= window_start_s else None


def _band_by_context(waits: Sequence[tuple[int, float]]) -> list[ContextBand]:
    bands = defaultdict(list)
    for prompt_tokens, wait_s in waits:
        bands[max(_SMALLEST_CONTEXT_BAND, 1 << (prompt_tokens - 1).bit_length())].append(wait_s)
    return [
        ContextBand(max_prompt_tokens=limit, requests=len(waits_s), **_describe("ttft", waits_s))
        for limit, waits_s in sorted(bands.items())
    ]


def _describe(
    name: str, values: Sequence[float], counts: Sequence[int] | None = None
) -> dict[str, Any]:
    """Returns the mean, percentiles and maximum by field name. Percentiles are by nearest rank."""
    keys = [f"{name}_{statistic}_s" for statistic in ("mean", "p50", "p95", "p99", "max")]
    if not values:
        return dict.fromkeys(keys)
    order = np.argsort(values)
    ranks = np.cumsum(np.ones(len(values), int) if counts is None else np.asarray(counts)[order])
    places = np.searchsorted(ranks * 100, ranks[-1] * np.array([50, 95, 99, 100]))
    statistics = [np.average(values, weights=counts), *np.asarray(values)[order[places]]]
    return dict(zip(keys, map(float, statistics), strict=True))


def _percentile(values: Sequence[float], percent: int) -> float | None:
    return float(np.percentile(values, percent, method="inverted_cdf")) if values else None


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None
