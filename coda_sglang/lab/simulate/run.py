"""One simulated run: the load generator's clients against SGLang's schedulers, in virtual time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from coda_sglang.http.client_ids import Sender, sender_of
from coda_sglang.lab.load.clients import Cancel, Clients, Send
from coda_sglang.lab.load.protocol import tool_hint
from coda_sglang.lab.load.records import CachedTokens
from coda_sglang.lab.load.results import Routed, Run, close_run
from coda_sglang.lab.load.workload import Workload, longest_request
from coda_sglang.lab.simulate.engine.forked import ForkedWorker
from coda_sglang.lab.simulate.engine.routers import ROUTERS
from coda_sglang.lab.simulate.engine.worker import Inbox, SimulatedWorker, Submission, rid_of
from coda_sglang.lab.simulate.spec import RunSpec


def simulate(spec: RunSpec) -> Run:
    """SGLang allows one scheduler in a process, so this can be called only once in it."""
    workload = Workload(spec.sessions, spec.workload)
    longest = longest_request(workload.sessions)
    longest = round(longest * spec.workload.length_scale)
    with contextlib.ExitStack() as stack:
        others = [
            stack.enter_context(contextlib.closing(ForkedWorker(spec.setup, number, longest)))
            for number in range(1, spec.labels.workers)
        ]
        workers: list[SimulatedWorker | ForkedWorker] = [
            SimulatedWorker(spec.setup, 0, longest),
            *others,
        ]
        clients = Clients(workload, spec.load, spec.setup.token_weight)
        return _Simulation(spec, clients, workers).run()


@dataclass
class _WorkerState:
    number: int
    worker: SimulatedWorker | ForkedWorker
    inbox: Inbox = field(default_factory=Inbox)
    free_s: float = 0.0
    wake_s: float = 0.0


class _Simulation:
    """Always runs the earliest event next, so that no worker or router sees a later state."""

    def __init__(
        self, spec: RunSpec, clients: Clients, workers: Sequence[SimulatedWorker | ForkedWorker]
    ) -> None:
        self.spec, self.clients = spec, clients
        self.states = [_WorkerState(*numbered) for numbered in enumerate(workers)]
        self.router = ROUTERS[spec.labels.routing](spec.setup)
        self._sent_to: dict[int, _WorkerState] = {}

    def run(self) -> Run:
        clients, end_s, now_s = self.clients, self.spec.load.end_s, 0.0
        if len(self.states) > 1:
            # On a real server, all workers report to the router before the first request.
            for state in self.states:
                self._step(state, 0.0)
        while not clients.finished(now_s):
            state = min(self.states, key=lambda state: state.wake_s)
            due_s = clients.next_due_s()
            now_s = min(state.wake_s, end_s, math.inf if due_s is None else due_s)
            if now_s == due_s:
                for action in clients.due(now_s):
                    self._deliver(action, now_s)
            elif now_s < end_s:
                self._step(state, due_s)
        now_s = max(now_s, *(state.free_s for state in self.states))
        run = close_run(clients, now_s, self.spec.slo, self.spec.labels)
        return replace(run, routed=Routed(routing_decisions=self.router.decisions))

    def _deliver(self, action: Send | Cancel, now_s: float) -> None:
        attempt = action.attempt
        if isinstance(action, Send):
            prompt, sender = action.prompt_ids, self._sender_of(action)
            number = self.router.route(rid_of(attempt), prompt, sender.ids.session, now_s)
            state = self._sent_to[attempt] = self.states[number]
            is_first = action.round_index == 0
            is_history = is_first and action.session.starts_midway and not self.spec.is_replay
            hint = tool_hint(action)
            submission = Submission(attempt, prompt, action.output_len, hint, sender, is_history)
            state.inbox.requests.append(submission)
        else:
            state = self._sent_to[attempt]
            state.inbox.requests.append(attempt)
        state.wake_s = min(state.wake_s, max(state.free_s, now_s))

    def _sender_of(self, send: Send) -> Sender:
        own = sender_of(send.headers, b"", None).ids
        given = self.spec.senders[send.session.seat] if self.spec.senders else Sender()
        return given._replace(ids=own._replace(user=given.ids.user or own.user))

    def _step(self, state: _WorkerState, next_arrival_s: float | None) -> None:
        inbox, state.inbox = state.inbox, Inbox()
        step = state.worker.step(state.wake_s, inbox, next_arrival_s)
        self.router.observe(state.number, step, state.wake_s)
        state.free_s, state.wake_s = step.free_s, step.wake_s
        for other in self.states:
            if other is not state:
                other.inbox.stored_pages += step.stored_pages
        for attempt, cause in step.errors:
            self.clients.on_error(attempt, step.at_s, cause)
        for attempt in step.advanced:
            self.clients.on_tokens(attempt, step.at_s, 1)
        for attempt, reply, cached in step.finished:
            self.clients.on_finish(attempt, step.at_s, reply, CachedTokens(*cached))
