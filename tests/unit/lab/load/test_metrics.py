import pytest
from msgspec.structs import replace

from coda_sglang.lab.load.metrics import compute_metrics
from coda_sglang.lab.load.records import RequestRecord, Window
from coda_sglang.lab.load.scenario import Slo

WINDOW = Window(100, 200)
# This request is allowed 5 s + 1 s for its prompt + 3 s for its reply, and uses all of it.
ON_TIME = RequestRecord(
    session=0,
    trace_session="s",
    round=0,
    last_round=False,
    tool=None,
    outcome="completed",
    sent_s=110,
    first_token_s=112,
    end_s=119,
    prompt_tokens=8000,
    appended_tokens=500,
    reusable_tokens=7500,
    device_tokens=4000,
    host_tokens=2000,
    storage_tokens=1000,
    requested_tokens=100,
    output_tokens=100,
    window_tokens=100,
    token_gaps=[(0.01, 98), (6.0, 1)],
    timeouts=0,
    errors=0,
    last_error=None,
)
LATE = replace(ON_TIME, end_s=119.1, timeouts=1)
NO_REPLY = {"first_token_s": None, "output_tokens": 0, "window_tokens": 0, "token_gaps": []}
STARVED = replace(ON_TIME, outcome="unfinished", sent_s=50, end_s=200, **NO_REPLY)
FAILED = replace(ON_TIME, outcome="failed", errors=3, **NO_REPLY)
WARM_UP = replace(ON_TIME, sent_s=10, first_token_s=90, end_s=95, window_tokens=0, token_gaps=[])

CASES = {
    "throughput": (
        [ON_TIME, LATE],
        {"output_tps": 2, "request_tps": 0.02, "useful_tps": 12, "slo_tps": 1, "slo_share": 0.5},
    ),
    "time-outs": ([ON_TIME, LATE], {"timed_out": 0.5}),
    "reuse": (
        [ON_TIME, STARVED],
        {"reuse": 0.875, "reuse_device": 0.5, "reuse_host": 0.25, "reuse_storage": 0.125},
    ),
    "another session's prefix does not offset recomputation": (
        [ON_TIME, replace(ON_TIME, reusable_tokens=0)],
        {"recomputed_tokens": 500},
    ),
    "gaps are weighted by tokens": (
        [ON_TIME],
        {"tbt_p50_s": 0.01, "tbt_p95_s": 0.01, "tbt_max_s": 6, "tbt_mean_s": 6.98 / 99},
    ),
    "a starved request counts at its age and misses the SLO": (
        [ON_TIME, STARVED],
        {"ttft_p50_s": 2, "ttft_p99_s": 150, "e2e_max_s": 9, "unfinished": 1, "slo_share": 0.5},
    ),
    "an unfinished request with time left is not judged": (
        [ON_TIME, replace(ON_TIME, outcome="unfinished", sent_s=195, first_token_s=196, end_s=200)],
        {"slo_share": 1, "output_tps": 2, "slo_tps": 1, "useful_tps": 6},
    ),
    "a failure misses the SLO and is not a fast reply": (
        [ON_TIME, FAILED],
        {"failed": 1, "errors": 3, "slo_share": 0.5, "ttft_mean_s": 2, "requests": 2},
    ),
    "a reply across the window's start counts its part inside": (
        [replace(ON_TIME, sent_s=95, first_token_s=97, end_s=104, window_tokens=40)],
        {"slo_tps": 0.4, "decode_concurrency": 0.04, "ttft_max_s": None, "e2e_max_s": 9},
    ),
    "a session is timed from its start in the warm-up": (
        [WARM_UP, replace(ON_TIME, round=1, last_round=True)],
        {"requests": 1, "completed_sessions": 1, "session_max_s": 109, "ttft_max_s": 2},
    ),
    "interactivity is the pace that nine in ten reach, waiting included": (
        [replace(ON_TIME, end_s=110 + seconds) for seconds in range(1, 11)],
        {"interactivity_p90": 100 / 9},
    ),
    "a task's quick request makes up for its late one": (
        [replace(LATE, tool="Read"), replace(ON_TIME, round=1, tool="human", end_s=118)],
        {"slo_share": 0.5, "tasks": 1, "task_slo_share": 1, "task_stall_share": 0},
    ),
    "a person's next prompt begins another task": (
        [replace(LATE, tool="human"), replace(ON_TIME, round=1, tool="Read", last_round=True)],
        {"tasks": 2, "task_slo_share": 0.5},
    ),
    "one long wait stalls a task, even in the warm-up": (
        [replace(WARM_UP, tool="Read"), replace(ON_TIME, round=1), replace(ON_TIME, session=1)],
        {"tasks": 2, "task_slo_share": 0.5, "task_stall_share": 0.5},
    ),
    "a task that ended in the warm-up does not count": (
        [WARM_UP, replace(ON_TIME, round=1)],
        {"tasks": 1, "task_stall_share": 0},
    ),
    "an unfinished task counts only once it has gone wrong": (
        [ON_TIME, replace(STARVED, session=1), replace(ON_TIME, session=2, tool="Read")],
        {"tasks": 1, "task_slo_share": 0.5, "task_stall_share": 0.5},
    ),
    "a task that its client gave up is counted, and is late": (
        [ON_TIME, replace(ON_TIME, session=1, outcome="failed", timeouts=3)],
        {"tasks": 2, "tasks_given_up": 1, "task_slo_share": 0.5},
    ),
    "slowdown is a task's time over its allowance, and long tasks have their own": (
        [
            *(replace(ON_TIME, session=n, end_s=ON_TIME.sent_s + 9 * n) for n in range(1, 10)),
            *(replace(ON_TIME, round=n, tool="Read", end_s=ON_TIME.sent_s + 90) for n in range(11)),
        ],
        {"task_slowdown_p50": 5, "task_slowdown_p90": 9, "long_task_slowdown_p50": 10},
    ),
    "a failure ends its task, late": (
        [replace(FAILED, tool="Read")],
        {"tasks": 1, "task_slo_share": 0},
    ),
    "nothing": ([], {"output_tps": 0, "ttft_p50_s": None, "reuse": None, "slo_share": None}),
}


@pytest.mark.parametrize(("records", "expected"), CASES.values(), ids=CASES)
def test_metrics(records, expected):
    metrics = compute_metrics(records, WINDOW, Slo())
    assert {name: getattr(metrics, name) for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "slo", [Slo(slo_base_s=6), Slo(slo_prefill_tps=4000), Slo(slo_token_ms=40)]
)
def test_another_slo_needs_no_new_run(slo):
    assert compute_metrics([LATE], WINDOW, slo).slo_tps == 1


def test_waits_are_banded_by_context():
    sizes = [replace(ON_TIME, prompt_tokens=tokens) for tokens in (5, 8192)]
    bands = compute_metrics([*sizes, replace(STARVED, prompt_tokens=8193)], WINDOW, Slo())
    waits = [(band.max_prompt_tokens, band.ttft_max_s) for band in bands.ttft_by_context]
    assert waits == [(1024, 2), (8192, 2), (16384, 150)]


def test_an_empty_window_has_no_throughput():
    assert compute_metrics([], Window(0, 0), Slo()).output_tps == 0
