"""The `coda_*` series on SGLang's /metrics. Most are copied from a worker's status."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

_REFRESH_MS = 1000.0
# A model can invent tool names without end, and a label's values are never forgotten.
MOST_TOOL_LABELS, _OTHER_TOOLS = 32, "other"
_WAIT_BUCKETS_S = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 480, 600)
_COST_BUCKETS_S = (0.001, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
_DECISION_BUCKETS_S = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1)
_TIERS = ("device", "host", "storage", "prefill")

# Each metric's help text, and its labels other than dp_rank.
_COUNTERS = {
    "arrivals": ("Requests queued.", ()),
    "continuations": ("Requests recognised as continuing a session.", ()),
    "broken_prefixes": ("Requests that changed their session's history.", ()),
    "admitted": ("Requests admitted.", ()),
    "admitted_overdue": ("Requests admitted after --coda-max-wait-ms.", ()),
    "parked": ("Requests parked.", ()),
    "parked_aborts": ("Requests that ended while parked.", ()),
    "refused": ("Requests that were turned away with HTTP 503.", ("reason",)),
    "prompt_tokens": ("Admitted prompt tokens, by where their KV came from.", ("tier",)),
    "recomputed_tokens": ("Prompt tokens whose KV had been computed, and was lost.", ()),
    "lost_tokens": ("The same tokens, by cause.", ("cause",)),
    "ended": ("Requests that have ended.", ("on_time", "enabled")),
    "tasks": ("Tasks that are known to have ended.", ("on_time",)),
    "reclaims": ("Sessions whose KV left the device, by what they were.", ("reason",)),
    "attention_steps": ("Decode steps, by path and by why it was one launch.", ("path", "reason")),
    "faults": ("Exceptions in Coda's decisions.", ("decision",)),
}
_GAUGES = {
    "oldest_wait_seconds": ("The age of the oldest waiting request.", ()),
    "parked_sessions": ("Sessions with a parked request.", ()),
    "expected_wait_seconds": ("How long a new task should expect to be parked.", ()),
    "load": ("The average load. 1 is the most that the worker serves on time.", ()),
    "demand": ("The workers like this one that its traffic needs.", ()),
    "overloaded": ("1 while a request is parked.", ()),
    "idle_sessions": ("Sessions that are away, by what they wait on.", ("waits_on",)),
    "side": ("1 for the side of a split server.", ("side",)),
    "feature_enabled": ("1 for each of Coda's decisions that is on.", ("feature",)),
}

# A metric's name, followed by the values of its labels.
_Series = tuple[str, ...]


def routing_decisions() -> Any:
    from prometheus_client import Counter as Total

    return Total("coda_routing_decisions", "Requests routed, by reason.", ["reason"])


class NoMetrics:
    def _ignore(self, *_: object, **__: object) -> None:
        pass

    observe_admission = observe_decision = refresh = _ignore


class WorkerMetrics:
    def __init__(self, read_status: Callable[[], dict[str, Any]]) -> None:
        # Imported late, because prometheus_client reads SGLang's multiprocess setting on import.
        from prometheus_client import Counter as Total
        from prometheus_client import Gauge, Histogram
        from sglang.srt.runtime_context import get_parallel

        self._read_status, self._rank = read_status, str(get_parallel().dp_rank or 0)
        self._totals = {
            name: Total(f"coda_{name}", text, ["dp_rank", *labels])
            for name, (text, labels) in _COUNTERS.items()
        }
        self._gauges = {
            name: Gauge(f"coda_{name}", text, ["dp_rank", *labels], multiprocess_mode="mostrecent")
            for name, (text, labels) in _GAUGES.items()
        }

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Any:
            return Histogram(f"coda_{name}_seconds", text, ["dp_rank"], buckets=buckets).labels(
                self._rank
            )

        self._waits = histogram("admission_wait", "From ready to admitted.", _WAIT_BUCKETS_S)
        self._costs = histogram("predicted_cost", "Cost at admission.", _COST_BUCKETS_S)
        self._decisions = histogram("decision", "Matching and ranking.", _DECISION_BUCKETS_S)
        self._exported: dict[_Series, float] = {}
        self._tools = {_OTHER_TOOLS}
        self._refreshed_ms = -math.inf

    def observe_admission(self, wait_ms: float, cost_ms: float) -> None:
        self._waits.observe(wait_ms / 1e3)
        self._costs.observe(cost_ms / 1e3)

    def observe_decision(self, seconds: float) -> None:
        self._decisions.observe(seconds)

    def refresh(self, now_ms: float) -> None:
        if now_ms - self._refreshed_ms < _REFRESH_MS:
            return
        self._refreshed_ms, status = now_ms, self._read_status()
        for series, count in _counts(status["worker"]).items():
            name, *labels = series
            # A worker that was replaced after a fault counts reclaims from zero.
            gain = max(0, count - self._exported.get(series, 0))
            self._totals[name].labels(self._rank, *labels).inc(gain)
            self._exported[series] = count
        for (name, *labels), level in self._levels(status).items():
            self._gauges[name].labels(self._rank, *labels).set(level)

    def _levels(self, status: dict[str, Any]) -> dict[_Series, float]:
        worker, idle = status["worker"], Counter[str]()
        for tool, count in worker["idle_sessions"].items():
            if len(self._tools) < MOST_TOOL_LABELS:
                self._tools.add(tool)
            idle[tool if tool in self._tools else _OTHER_TOOLS] += count
        return {
            ("oldest_wait_seconds",): worker["oldest_wait_ms"] / 1e3,
            ("parked_sessions",): worker["parked"],
            ("expected_wait_seconds",): worker["expected_wait_ms"] / 1e3,
            ("load",): worker["load"],
            ("demand",): worker["demand"],
            ("overloaded",): worker["overloaded"],
            **{("idle_sessions", tool): idle[tool] for tool in self._tools},
            **{("side", side): 1 for side in [worker["side"]] if side},
            **{("feature_enabled", name): f["enabled"] for name, f in status["features"].items()},
        }


Metrics = WorkerMetrics | NoMetrics


def _counts(worker: dict[str, Any]) -> dict[_Series, float]:
    plain = ("arrivals", "continuations", "broken_prefixes", "admitted", "admitted_overdue")
    singles = worker["single_iterations"].items()
    faults = {"admission": 0} | worker["faults"]
    return {
        **{(name,): worker[name] for name in (*plain, "parked_aborts", "recomputed_tokens")},
        ("ended", "true", "true"): worker["on_time"],
        ("ended", "false", "true"): worker["late"],
        ("ended", "true", "false"): worker["on_time_while_off"],
        ("ended", "false", "false"): worker["late_while_off"],
        ("tasks", "true"): worker["tasks_on_time"],
        ("tasks", "false"): worker["tasks_late"],
        ("parked",): worker["parked_total"],
        **{("refused", reason): count for reason, count in worker["refused"].items()},
        **{("prompt_tokens", tier): worker[f"{tier}_tokens"] for tier in _TIERS},
        **{("lost_tokens", cause): count for cause, count in worker["lost_tokens"].items()},
        **{("reclaims", reason): count for reason, count in worker["reclaims"].items()},
        ("attention_steps", "cohort", "chosen"): worker["cohort_iterations"],
        ("attention_steps", "balanced", "chosen"): worker["balanced_iterations"],
        **{("attention_steps", "single", reason): count for reason, count in singles},
        **{("faults", decision): count for decision, count in faults.items()},
    }
