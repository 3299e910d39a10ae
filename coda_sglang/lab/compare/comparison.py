"""The steps of a comparison. Each is saved when it ends, so that the command can resume."""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise, product

import msgspec
from msgspec.structs import asdict, replace

from coda_sglang.commands.endpoint import Endpoint
from coda_sglang.config import POLICY_NAME
from coda_sglang.errors import CommandError
from coda_sglang.lab.compare import probes, tokens, twins
from coda_sglang.lab.compare.design import Wishes, case_of, design_of, facts_of
from coda_sglang.lab.compare.record import Record
from coda_sglang.lab.load.local_server import local_server
from coda_sglang.lab.load.protocol import ServerInfo
from coda_sglang.lab.load.replay import ShowProgress, labels_of, measure
from coda_sglang.lab.load.results import Run
from coda_sglang.lab.load.sglang_routes import fetch_server_info, flush_cache
from coda_sglang.lab.simulate.pool import simulate_all

# Simulating takes about this share of the budget, and loading SGLang for it one more start.
_SIMULATING_SHARE = 0.1
_TRACE_LABEL = "the given trace"


def identity_of(wishes: Wishes) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(wishes)).hexdigest()[:16]


def flag_value(flags: list[str], name: str) -> str | None:
    """The last one, in either of the two spellings."""
    words = [part for flag in flags for part in flag.split("=", flag.startswith("--"))]
    return next((value for flag, value in reversed([*pairwise(words)]) if flag == name), None)


@dataclass
class Comparison:
    wishes: Wishes
    record: Record
    say: Callable[[str], None]
    show_progress: ShowProgress
    _began_s: float = field(default_factory=time.monotonic)
    _start_s: float = 0.0

    def run(self) -> None:
        progress, stock = self.record.progress, self.wishes.stock
        if progress.stock_replies is None:
            with self._server(stock) as (endpoint, server):
                replies = tokens.ask(endpoint, server)
                progress.keep_timing(probes.time_server(endpoint, server))
                progress.stock_replies = replies
            self.record.save()
        for policy in (POLICY_NAME, stock):
            if progress.design is None or self._missing(policy):
                with self._server(policy) as (endpoint, server):
                    if progress.design is None:
                        self._check_and_design(endpoint, server, progress.stock_replies)
                    for case in self._missing(policy):
                        self._replay(endpoint, server, policy, *case)
        self._simulate()

    @contextlib.contextmanager
    def _server(self, policy: str) -> Iterator[tuple[Endpoint, ServerInfo]]:
        log, began_s = self.record.path.with_suffix(f".{policy}.log"), time.monotonic()
        self.say(f"Starting the server under {policy}. Its log is {log}.")
        flags = [*self.wishes.flags, "--schedule-policy", policy]
        with local_server(flags, log, timeout_s=60 * self.wishes.minutes) as endpoint:
            self._start_s = time.monotonic() - began_s
            yield endpoint, fetch_server_info(endpoint)

    def _check_and_design(
        self, endpoint: Endpoint, server: ServerInfo, stock_replies: tokens.Replies
    ) -> None:
        progress, budget_s = self.record.progress, 60 * self.wishes.minutes
        progress.token_check = tokens.judge(stock_replies, tokens.ask(endpoint, server))
        status = endpoint.status()
        if not (admission := status.features["admission"])["enabled"]:
            raise CommandError(
                f"with these flags there is nothing to compare: {admission['reason']}"
            )
        if faults := _faults(endpoint):
            raise CommandError(f"Coda counted {faults} fault(s); the server's log has the cause")
        self.say(f"{progress.token_check} Coda counted no fault.")
        spent_s = time.monotonic() - self._began_s
        left_s = budget_s * (1 - _SIMULATING_SHARE) - spent_s - 2 * self._start_s
        progress.facts = facts_of(server, status)
        progress.design = design_of(self.wishes, server, progress.facts, left_s)
        self.record.save()

    def _missing(self, policy: str) -> list[tuple[int, int]]:
        """Each is a load and a seed."""
        design, runs = self.record.progress.design, self.record.runs
        done = {_case(run) for run in runs if run.labels.timing == "measured"}
        cases = product(design.loads if design else (), self.wishes.seeds)
        return [case for case in cases if (policy, *case) not in done]

    def _replay(
        self, endpoint: Endpoint, server: ServerInfo, policy: str, sessions: int, seed: int
    ) -> None:
        progress, wishes = self.record.progress, self.wishes
        design, facts = progress.design, progress.facts
        assert design is not None and facts is not None
        left = len(self._missing(POLICY_NAME)) + len(self._missing(wishes.stock))
        name = f"{policy}, {sessions} sessions, seed {seed}"
        self.say(f"Replaying {name}: {left} run(s) of {design.run_s:.0f} s to go.")
        flush_cache(endpoint)
        shown = {k: v for k, v in asdict(facts).items() if not isinstance(v, dict)}
        labels = replace(
            labels_of(server, _TRACE_LABEL, wishes.is_synthetic), policy=policy, system=shown
        )
        faults_before = _faults(endpoint) if policy == POLICY_NAME else 0
        load, workload = case_of(wishes, design, sessions, seed)
        run = measure(
            endpoint,
            server,
            wishes.sessions,
            workload,
            load,
            design.slo,
            labels,
            self.show_progress,
        )
        if run.labels.interrupted:
            raise KeyboardInterrupt
        # A server that has died would otherwise pass for a slow one.
        fetch_server_info(endpoint)
        if policy == POLICY_NAME and (faults := _faults(endpoint) - faults_before):
            progress.faults = progress.faults | {name: faults}
        self.record.runs.append(run)
        self.record.save()

    def _simulate(self) -> None:
        progress, runs, flags = self.record.progress, self.record.runs, self.wishes.flags
        done = {_case(run) for run in runs if run.labels.timing == "simulated"}
        facts, timing = progress.facts, progress.timing
        if not (missing := [run for run in runs if _case(run) not in done]):
            return
        assert facts is not None and timing is not None
        self.say(f"Simulating the same {len(missing)} runs.")
        model = flag_value(flags, "--model-path") or flag_value(flags, "--model") or facts.model
        try:
            node, source = twins.node_for(facts, model, flag_value(flags, "--coda-profile"), timing)
            progress.simulated_with = source
            specs = [twins.twin_of(run, facts, node, self.wishes.sessions) for run in missing]
            for run in simulate_all(specs):
                policy = run.labels.policy.partition(":")[0]
                runs.append(replace(run, labels=replace(run.labels, policy=policy)))
                self.record.save()
        # What was measured is still worth a report.
        except CommandError as error:
            self.say(f"This server cannot be simulated: {error}")


def _case(run: Run) -> tuple[str, int | None, int]:
    return run.labels.policy, run.load.sessions, run.workload.seed


def _faults(endpoint: Endpoint) -> int:
    workers = endpoint.status().workers
    return sum(count for worker in workers for count in worker["faults"].values())
