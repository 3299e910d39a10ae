"""Figures by task: an agent's requests from one prompt of its person to the next."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from coda_sglang.lab.load.records import RequestRecord, Window
from coda_sglang.lab.load.scenario import Slo
from coda_sglang.lab.traces.trace import HUMAN

STALL_S = 60.0
# A long task has more requests than this. About half of all requests are in such tasks.
LONG_TASK_REQUESTS = 10


@dataclass(frozen=True)
class Task:
    requests: list[RequestRecord]

    @property
    def has_ended(self) -> bool:
        return _ends_task(self.requests[-1])

    @property
    def has_stalled(self) -> bool:
        """Whether any request waited over `STALL_S` for its first token, or still does."""
        return any(
            (r.end_s if r.first_token_s is None else r.first_token_s) - r.sent_s > STALL_S
            for r in self.requests
        )

    @property
    def is_given_up(self) -> bool:
        return self.requests[-1].outcome == "failed"

    @property
    def is_long(self) -> bool:
        return len(self.requests) > LONG_TASK_REQUESTS

    def slowdown(self, slo: Slo) -> float:
        """Returns the requests' total latency over their total allowance. Tool time is excluded."""
        taken_s = sum(r.end_s - r.sent_s for r in self.requests)
        allowed_s = sum(slo.allowance_s(r.prompt_tokens, r.requested_tokens) for r in self.requests)
        return taken_s / allowed_s

    def is_late(self, slo: Slo) -> bool:
        return self.slowdown(slo) > 1 or self.is_given_up


def tasks_of(records: Iterable[RequestRecord]) -> Iterator[Task]:
    under_way: dict[int, list[RequestRecord]] = {}
    for record in sorted(records, key=lambda record: record.round):
        under_way.setdefault(record.session, []).append(record)
        if _ends_task(record):
            yield Task(under_way.pop(record.session))
    yield from map(Task, under_way.values())


def tasks_in(records: Iterable[RequestRecord], window: Window) -> list[Task]:
    return [task for task in tasks_of(records) if task.requests[-1].end_s >= window.window_start_s]


def judged_tasks(records: Iterable[RequestRecord], window: Window, slo: Slo) -> list[Task]:
    """Returns the tasks that ended or are already late, so that starved tasks count too."""
    return [task for task in tasks_in(records, window) if task.has_ended or task.is_late(slo)]


def _ends_task(record: RequestRecord) -> bool:
    """A task continues only after a reply that is known to have called a tool."""
    is_last = record.last_round or record.tool in (HUMAN, None)
    return record.outcome == "failed" or (record.outcome == "completed" and is_last)
