"""The cases of priorities, and of one user with many sessions, in benchmarks/tables.py."""

from __future__ import annotations

from coda_sglang.http.client_ids import Sender
from coda_sglang.lab.load.metrics import Metrics, compute_metrics
from coda_sglang.lab.load.results import Run
from coda_sglang.policy.sessions.ids import ClientIds

PRIORITIES = [Sender(priority=100)] * 8 + [Sender(priority=0)] * 48
USERS = [Sender(ClientIds(user=user)) for user in (*range(2, 26), *[1] * 24)]
# The policy, each seat's sender, and how many seats come first: the people to be protected.
CASES = {
    "8 beside 48, no priorities": ("coda", PRIORITIES, 8),
    "8 beside 48, priorities": ("coda:enable_priority_scheduling=true", PRIORITIES, 8),
    "24 beside one user's 24, no ids": ("coda", [Sender()] * len(USERS), 24),
    "24 beside one user's 24, ids": ("coda", USERS, 24),
}
HEADINGS = (
    *("Sessions", "The first: tasks on time", "Stalled", "Requests on time"),
    *("The rest: tasks on time", "Output tok/s", "Longest wait, s"),
)


def of_seats(run: Run, seats: range) -> Metrics:
    return compute_metrics([r for r in run.records if r.seat in seats], run.window, run.slo)


def row(run: Run) -> tuple[str, ...]:
    _, senders, first = CASES[run.labels.trace]
    people, rest = of_seats(run, range(first)), of_seats(run, range(first, len(senders)))
    shares = people.task_slo_share, people.task_stall_share, people.slo_share, rest.task_slo_share
    return (
        *(run.labels.trace, *(f"{share or 0:.0%}" for share in shares)),
        *(f"{run.metrics.output_tps:.0f}", f"{run.metrics.ttft_max_s:.0f}"),
    )
