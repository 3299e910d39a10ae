"""The waits and cache hits of recent requests, for `coda explain`. No prompt is kept."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg

from coda_sglang.config import POLICY_NAME
from coda_sglang.engine.contract import Request
from coda_sglang.engine.observe.losses import Lost
from coda_sglang.engine.startup.modes import side_of
from coda_sglang.http.client_ids import parse_id
from coda_sglang.policy.admission.candidate import State
from coda_sglang.policy.admission.waits import QUEUE, REASONS, Waits
from coda_sglang.policy.sessions.rewrites import Rewrite
from coda_sglang.policy.sessions.session import Task

_MOST_LOGS, _MOST_RID_CHARS = 10_000, 256
_TIERS = ("device", "host", "storage", "prefill")
_STATES = {State.RUNNING: "running", State.FINISHED: "finished", State.ABORTED: "aborted"}


@dataclass(slots=True)
class RequestLog:
    rid: str
    arrived_ms: float
    waits: Waits
    # SGLang's `bootstrap_room`, which names the request on both a prefill and a decode server.
    room: int | None = None
    session_id: int | None = None
    state: State = State.QUEUED
    kv_tokens: tuple[int, int, int, int] | None = None
    rewrite: Rewrite | None = None
    lost: Lost | None = None
    on_time: bool | None = None
    # A copy of the request's task, taken on arrival.
    task: Task = field(default_factory=Task)

    def is_named(self, name: str) -> bool:
        return name == self.rid or (self.room is not None and name == str(self.room))

    def to_dict(self, now_ms: float) -> dict[str, object]:
        waited = self.waits.by_reason(now_ms)
        return {
            "rid": self.rid,
            "state": _STATES.get(self.state, "waiting"),
            "waited_ms": round(sum(waited.values())),
            "waited_for_ms": {reason: round(waited.get(reason, 0)) for reason in REASONS},
            "kv_tokens": self.kv_tokens and dict(zip(_TIERS, self.kv_tokens, strict=True)),
            "recomputed_tokens": self.lost and sum(self.lost),
            "lost_tokens": self.lost and self.lost._asdict(),
            "rewrite": self.rewrite
            and {"kind": self.rewrite.kind, "at_token": self.rewrite.at_token},
            "task": {
                "earlier_requests": self.task.requests,
                "allowed_ms": round(self.task.allowed_ms),
                "taken_ms": round(self.task.taken_ms),
            },
            "on_time": self.on_time,
        } | ({} if self.room is None else {"room": str(self.room)})


class RequestLogs:
    def __init__(self) -> None:
        self._recent: deque[RequestLog] = deque(maxlen=_MOST_LOGS)
        # The Rust server would fail to encode the extra output, and split servers to pass it on.
        self._goes_with_replies = not (envs.SGLANG_RUST_SERVER.get() or side_of(get_disagg()))

    def begin(self, req: Request, ready_ms: float, queued_ms: float) -> RequestLog:
        log = RequestLog(
            req.rid[:_MOST_RID_CHARS], ready_ms, Waits(queued_ms, QUEUE), req.bootstrap_room
        )
        self._recent.append(log)
        return log

    def send_with_reply(self, req: Request, log: RequestLog, now_ms: float) -> None:
        """Attaches the log to the request's output, where it is sent with the first token."""
        if self._goes_with_replies:
            fields = log.to_dict(now_ms)
            del fields["rid"], fields["state"], fields["on_time"]
            req.customized_info = (req.customized_info or {}) | {POLICY_NAME: [fields]}

    def find(self, rid: str, now_ms: float) -> dict[str, object] | None:
        """`rid` may also be a session's id, which finds its waiting request, or else its last."""
        name, session_id = rid[:_MOST_RID_CHARS], parse_id(rid)
        found = [log for log in reversed(self._recent) if log.is_named(name)]
        found = found or [log for log in reversed(self._recent) if log.session_id == session_id]
        log = max(found, key=lambda log: log.state not in _STATES, default=None)
        return log.to_dict(now_ms) if log else None
