"""A request's priority: the client's value, unless the operator has overridden it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from coda_sglang.engine.contract import Request
from coda_sglang.policy.sessions.session import Task

# Higher than any priority that a client or an operator can give.
_ADMITTED = 2**64
MOST_USERS = 1024


class Override(NamedTuple):
    priority: int
    user_name: str | None


@dataclass
class Priorities:
    # 1 if a higher number goes first, and -1 if a lower one does.
    sign: int
    # Without --enable-priority-scheduling, only the operator's priorities count.
    reads_requests: bool
    by_user: dict[int, Override] = field(default_factory=dict)

    def given(self, req: Request, user: int | None) -> int:
        """Returns the priority in the server's own convention, before `sign` is applied."""
        if user in self.by_user:
            return self.by_user[user].priority
        return req.priority if self.reads_requests else 0

    def of(self, req: Request, user: int | None, task: Task) -> int:
        """Returns the priority for the policy, where a higher number always goes first."""
        return _ADMITTED if task.is_admitted else self.sign * self.given(req, user)
