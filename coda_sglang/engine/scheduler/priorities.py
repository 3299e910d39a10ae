"""A request's priority: what it came with, unless the operator has said otherwise."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from coda_sglang.engine.contract import Request
from coda_sglang.policy.sessions.session import Task

# Above any that a client or an operator can give.
_ADMITTED = 2**64
MOST_USERS = 1024


class Standing(NamedTuple):
    priority: int
    user_name: str | None


@dataclass
class Priorities:
    # 1 if a higher number goes first, and -1 if a lower one does.
    sign: int
    # Without --enable-priority-scheduling, only the operator's priorities count.
    reads_requests: bool
    by_user: dict[int, Standing] = field(default_factory=dict)

    def given(self, req: Request, user: int | None) -> int:
        """As the server counts priorities."""
        if user in self.by_user:
            return self.by_user[user].priority
        return req.priority if self.reads_requests else 0

    def of(self, req: Request, user: int | None, task: Task) -> int:
        """The higher goes first."""
        return _ADMITTED if task.is_admitted else self.sign * self.given(req, user)
