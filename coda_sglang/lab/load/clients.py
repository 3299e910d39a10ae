"""The clients of a run, as one state machine with no clock and no I/O.

A driver gets actions from `due`, carries them out on a real or simulated server, and reports the
outcomes. Times are seconds from the start of the run. Reports on an ended attempt are ignored.
"""

import heapq
import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from coda_sglang.lab.load.records import (
    CachedTokens,
    Outcome,
    RequestRecord,
    Window,
    summarize_chunks,
)
from coda_sglang.lab.load.scenario import Load
from coda_sglang.lab.load.trees import Trees
from coda_sglang.lab.load.workload import Prompt, SessionInstance, Stream, Workload

ERROR_BACKOFF_S = (0.5, 1.0)
"""The pause before each retry after an error. One more error fails the request and its session."""
RESTART_AFTER_FAILURE_S = 1.0
MAX_TIMEOUTS = 3
"""A client gives up its task after this many time-outs of one request, as Qwen Code does."""


@dataclass(frozen=True, slots=True)
class Send:
    attempt: int
    at_s: float
    """The scheduled time. Latency counts from here, even if the driver sends the request later."""
    prompt_ids: "array[int]"
    """The driver must not change this array: retries and the session's next prompt use it."""
    output_len: int
    tool: str | None
    """The tool that the reply will call."""
    session: SessionInstance
    round_index: int

    @property
    def headers(self) -> dict[str, str]:
        """Real agents name their session in each request."""
        return {"x-session-id": self.session.client_id}


@dataclass(frozen=True, slots=True)
class Cancel:
    attempt: int


@dataclass(slots=True, eq=False)
class _Request:
    session: SessionInstance
    round_index: int
    sent_s: float = 0.0
    timeouts: int = 0
    errors: int = 0
    last_error: str | None = None
    chunk_times_s: list[float] = field(default_factory=list)
    chunk_counts: list[int] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Arrival:
    """The start of the next session in the workload's order."""

    seat: int = 0
    is_first: bool = False


@dataclass(frozen=True, slots=True)
class _Deadline:
    attempt: int


_Event = _Arrival | _Request | _Deadline


class Clients:
    """In the records, each of the driver's tokens counts as `token_weight` real tokens."""

    def __init__(self, workload: Workload, load: Load, token_weight: int = 1) -> None:
        self.workload = workload
        self.load = load
        self.completed = 0
        self.failed = 0
        self.sessions_ended = 0
        self._token_weight = token_weight
        self._end_s = load.end_s
        self._sessions_started = 0
        self._events: list[tuple[float, int, _Event]] = []
        self._event_order = itertools.count()
        self._attempt_ids = itertools.count()
        self._attempts: dict[int, _Request] = {}
        self._open: dict[_Request, Prompt] = {}
        self._records: list[RequestRecord] = []
        self._trees = Trees()
        self._arrivals = Stream.ARRIVALS.generator(workload.options.seed)
        if load.rate is None:
            starts_s = self._arrivals.uniform(0, load.ramp_s, load.sessions or 0).tolist()
            for seat, start_s in enumerate(workload.starts_s() if load.as_recorded else starts_s):
                self._schedule(start_s, _Arrival(seat, is_first=True))
        else:
            self._schedule(self._arrivals.exponential(1 / load.rate), _Arrival())

    @property
    def in_flight(self) -> int:
        return len(self._attempts)

    def finished(self, now_s: float) -> bool:
        all_ended = self.load.once and self.sessions_ended == self.load.sessions
        return all_ended or now_s >= self._end_s

    def next_due_s(self) -> float | None:
        """Returns when to call `due` next, or None if no event is left before the run ends."""
        while self._events:
            at_s, _, event = self._events[0]
            if not isinstance(event, _Deadline) or event.attempt in self._attempts:
                return at_s if at_s < self._end_s else None
            heapq.heappop(self._events)
        return None

    def due(self, now_s: float) -> list[Send | Cancel]:
        actions: list[Send | Cancel] = []
        while (at_s := self.next_due_s()) is not None and at_s <= now_s:
            event = heapq.heappop(self._events)[2]
            if isinstance(event, _Arrival):
                self._start_session(at_s, event)
            elif isinstance(event, _Request):
                actions.append(self._send(event, at_s))
            elif self._give_up_if_silent(event, at_s):
                actions.append(Cancel(event.attempt))
        return actions

    def on_tokens(self, attempt: int, now_s: float, count: int) -> None:
        request = self._attempts.get(attempt)
        if request is not None and count > 0 and now_s <= self._end_s:
            request.chunk_times_s.append(now_s)
            request.chunk_counts.append(count)

    def on_finish(
        self, attempt: int, now_s: float, output_ids: Sequence[int], cached: CachedTokens
    ) -> None:
        """`output_ids` is the whole reply. Tokens not yet reported count as arriving at `now_s`."""
        request = self._attempts.get(attempt)
        if request is None or now_s > self._end_s:
            return
        if not output_ids:
            self.on_error(attempt, now_s, "the server finished the request without any output")
            return
        self.on_tokens(attempt, now_s, len(output_ids) - sum(request.chunk_counts))
        del self._attempts[attempt]
        session = request.session
        session.remember(self._open[request], output_ids)
        self._record(request, "completed", now_s, cached)
        self.completed += 1
        for at_s, agent, index in self._trees.after_reply(session, request.round_index, now_s):
            self._schedule(at_s, _Request(agent, index))
        if request.round_index + 1 == len(session.rounds):
            self._end_session(session, now_s)

    def on_error(self, attempt: int, now_s: float, message: str) -> None:
        if attempt not in self._attempts or now_s > self._end_s:
            return
        request = self._abandon(attempt)
        request.errors += 1
        request.last_error = message
        if request.errors > len(ERROR_BACKOFF_S):
            self._fail(request, now_s)
        else:
            self._schedule(now_s + ERROR_BACKOFF_S[request.errors - 1], request)

    def window(self, now_s: float) -> Window:
        """Returns the measured window. A run that ends during its warm-up is measured whole."""
        start_s = self.load.warmup_s if now_s > self.load.warmup_s else 0.0
        return Window(start_s, min(now_s, self._end_s))

    def close(self, now_s: float) -> list[RequestRecord]:
        """Ends the run, and returns a record of every request sent, including the warm-up's."""
        window = self.window(now_s)
        self.due(now_s)  # What fell due since the driver last asked has been waiting too.
        for request in list(self._open):
            self._record(request, "unfinished", window.window_end_s, CachedTokens())
        self._attempts.clear()
        self._events.clear()
        records = [
            replace(record, window_tokens=0, token_gaps=[])
            if record.end_s < window.window_start_s
            else record
            for record in self._records
        ]
        return sorted(records, key=lambda record: (record.sent_s, record.session))

    def _schedule(self, at_s: float, event: _Event) -> None:
        heapq.heappush(self._events, (at_s, next(self._event_order), event))

    def _start_session(self, at_s: float, arrival: _Arrival) -> None:
        workload, number = self.workload, self._sessions_started
        if self.load.as_recorded:
            session = workload.play(number, workload.sessions[arrival.seat])
        elif self.load.steady and arrival.is_first:
            session = workload.play(number, workload.steady_state.rest_of(arrival.seat))
            session.starts_midway = True
        else:
            session = workload.draw(number)
        session.seat = arrival.seat
        self._schedule(at_s, _Request(session, 0))
        self._sessions_started += 1
        if self.load.rate is not None and self._sessions_started != self.load.sessions:
            self._schedule(at_s + self._arrivals.exponential(1 / self.load.rate), _Arrival())

    def _end_session(self, session: SessionInstance, ended_s: float) -> None:
        resumed, is_last_of_tree = self._trees.after_end(session, ended_s)
        for at_s, parent, index in resumed:
            self._schedule(at_s, _Request(parent, index))
        self.sessions_ended += is_last_of_tree
        if is_last_of_tree and self.load.rate is None and not self.load.once:
            self._schedule(ended_s, _Arrival(session.seat))

    def _send(self, request: _Request, at_s: float) -> Send:
        session, index = request.session, request.round_index
        if request not in self._open:
            self._open[request] = session.make_prompt(index)
            request.sent_s = at_s
        attempt = next(self._attempt_ids)
        self._attempts[attempt] = request
        self._schedule(at_s + self.load.timeout_s, _Deadline(attempt))
        round_, prompt = session.rounds[index], self._open[request]
        return Send(attempt, at_s, prompt.ids, round_.output_len, round_.tool, session, index)

    def _give_up_if_silent(self, deadline: _Deadline, at_s: float) -> bool:
        # The deadline is extended when it fires, not on each token, to keep `on_tokens` cheap.
        times_s = self._attempts[deadline.attempt].chunk_times_s
        if times_s and times_s[-1] + self.load.timeout_s > at_s:
            self._schedule(times_s[-1] + self.load.timeout_s, deadline)
            return False
        request = self._abandon(deadline.attempt)
        request.timeouts += 1
        if request.timeouts >= MAX_TIMEOUTS:
            request.last_error = f"timed out {request.timeouts} times"
            self._fail(request, at_s)
        else:
            self._schedule(at_s, request)
        return True

    def _abandon(self, attempt: int) -> _Request:
        """Ends an attempt and drops its tokens, since a partial reply is of no use to an agent."""
        request = self._attempts.pop(attempt)
        request.chunk_times_s.clear()
        request.chunk_counts.clear()
        return request

    def _fail(self, request: _Request, now_s: float) -> None:
        self._record(request, "failed", now_s, CachedTokens())
        self.failed += 1
        self._end_session(request.session, now_s + RESTART_AFTER_FAILURE_S)

    def _record(
        self, request: _Request, outcome: Outcome, end_s: float, cached: CachedTokens
    ) -> None:
        prompt = self._open.pop(request)
        session, weight = request.session, self._token_weight
        round_ = session.rounds[request.round_index]
        # A request that ends in the warm-up keeps its tokens, in case the run is stopped there.
        since_s = self.load.warmup_s if end_s >= self.load.warmup_s else 0.0
        window_tokens, token_gaps = summarize_chunks(
            request.chunk_times_s, request.chunk_counts, since_s, weight
        )
        self._records.append(
            RequestRecord(
                session=session.number,
                trace_session=session.trace_id,
                round=request.round_index,
                last_round=request.round_index + 1 == len(session.rounds),
                tool=round_.tool,
                outcome=outcome,
                sent_s=request.sent_s,
                first_token_s=request.chunk_times_s[0] if request.chunk_times_s else None,
                end_s=end_s,
                prompt_tokens=len(prompt.ids) * weight,
                appended_tokens=(len(prompt.ids) - prompt.repeated) * weight,
                reusable_tokens=prompt.reusable * weight,
                device_tokens=cached.device * weight,
                host_tokens=cached.host * weight,
                storage_tokens=cached.storage * weight,
                requested_tokens=round_.output_len * weight,
                output_tokens=sum(request.chunk_counts) * weight,
                window_tokens=window_tokens,
                token_gaps=token_gaps,
                timeouts=request.timeouts,
                errors=request.errors,
                last_error=request.last_error,
                seat=session.seat,
                parent=self._trees.parent_number(session),
            )
        )
