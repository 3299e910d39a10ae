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
from coda_sglang.lab.compare import probes, simulated, tokens
from coda_sglang.lab.compare.design import CompareOptions, case_of, design_of, facts_of
from coda_sglang.lab.compare.result_file import ResultFile
from coda_sglang.lab.load.local_server import local_server
from coda_sglang.lab.load.protocol import ServerInfo
from coda_sglang.lab.load.replay import ShowProgress, labels_of, measure
from coda_sglang.lab.load.results import Run
from coda_sglang.lab.load.sglang_routes import fetch_server_info, flush_cache
from coda_sglang.lab.simulate.pool import simulate_all

# The share of --minutes that is reserved for the simulations.
_SIMULATING_SHARE = 0.1
_TRACE_LABEL = "the given trace"


def identity_of(options: CompareOptions) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(options)).hexdigest()[:16]


def flag_value(flags: list[str], name: str) -> str | None:
    """Returns the flag's last value, given as `--name value` or as `--name=value`."""
    words = [part for flag in flags for part in flag.split("=", flag.startswith("--"))]
    return next((value for flag, value in reversed([*pairwise(words)]) if flag == name), None)


@dataclass
class Comparison:
    options: CompareOptions
    saved: ResultFile
    say: Callable[[str], None]
    show_progress: ShowProgress
    _began_s: float = field(default_factory=time.monotonic)
    _start_s: float = 0.0

    def run(self) -> None:
        progress, stock = self.saved.progress, self.options.stock
        if progress.stock_replies is None:
            with self._server(stock) as (endpoint, server):
                replies = tokens.collect_replies(endpoint, server)
                progress.keep_timing(probes.time_server(endpoint, server))
                progress.stock_replies = replies
            self.saved.save()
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
        log, began_s = self.saved.path.with_suffix(f".{policy}.log"), time.monotonic()
        self.say(f"Starting the server under {policy}. Its log is {log}.")
        flags = [*self.options.flags, "--schedule-policy", policy]
        with local_server(flags, log, timeout_s=60 * self.options.minutes) as endpoint:
            self._start_s = time.monotonic() - began_s
            yield endpoint, fetch_server_info(endpoint)

    def _check_and_design(
        self, endpoint: Endpoint, server: ServerInfo, stock_replies: tokens.Replies
    ) -> None:
        progress, budget_s = self.saved.progress, 60 * self.options.minutes
        coda_replies = tokens.collect_replies(endpoint, server)
        progress.token_check = tokens.check_replies(stock_replies, coda_replies)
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
        progress.design = design_of(self.options, server, progress.facts, left_s)
        self.saved.save()

    def _missing(self, policy: str) -> list[tuple[int, int]]:
        """Returns the (load, seed) pairs that have not been measured under this policy."""
        design, runs = self.saved.progress.design, self.saved.runs
        done = {_case(run) for run in runs if run.labels.timing == "measured"}
        cases = product(design.loads if design else (), self.options.seeds)
        return [case for case in cases if (policy, *case) not in done]

    def _replay(
        self, endpoint: Endpoint, server: ServerInfo, policy: str, sessions: int, seed: int
    ) -> None:
        progress, options = self.saved.progress, self.options
        design, facts = progress.design, progress.facts
        assert design is not None and facts is not None
        left = len(self._missing(POLICY_NAME)) + len(self._missing(options.stock))
        name = f"{policy}, {sessions} sessions, seed {seed}"
        self.say(f"Replaying {name}: {left} run(s) of {design.run_s:.0f} s to go.")
        flush_cache(endpoint)
        shown = {k: v for k, v in asdict(facts).items() if not isinstance(v, dict)}
        labels = replace(
            labels_of(server, _TRACE_LABEL, options.is_synthetic), policy=policy, system=shown
        )
        faults_before = _faults(endpoint) if policy == POLICY_NAME else 0
        load, workload = case_of(options, design, sessions, seed)
        trace, slo = options.sessions, design.slo
        run = measure(endpoint, server, trace, workload, load, slo, labels, self.show_progress)
        if run.labels.interrupted:
            raise KeyboardInterrupt
        # This raises if the server died, which would otherwise look like a slow run.
        fetch_server_info(endpoint)
        if policy == POLICY_NAME and (faults := _faults(endpoint) - faults_before):
            progress.faults = progress.faults | {name: faults}
        self.saved.runs.append(run)
        self.saved.save()

    def _simulate(self) -> None:
        progress, runs, flags = self.saved.progress, self.saved.runs, self.options.flags
        done = {_case(run) for run in runs if run.labels.timing == "simulated"}
        facts, timing = progress.facts, progress.timing
        if not (missing := [run for run in runs if _case(run) not in done]):
            return
        assert facts is not None and timing is not None
        self.say(f"Simulating the same {len(missing)} runs.")
        model = flag_value(flags, "--model-path") or flag_value(flags, "--model") or facts.model
        profile_path = flag_value(flags, "--coda-profile")
        try:
            node, progress.simulated_with = simulated.node_for(facts, model, profile_path, timing)
            specs = [simulated.spec_of(run, facts, node, self.options.sessions) for run in missing]
            for run in simulate_all(specs):
                policy = run.labels.policy.partition(":")[0]
                runs.append(replace(run, labels=replace(run.labels, policy=policy)))
                self.saved.save()
        # The measured runs still get a report.
        except CommandError as error:
            self.say(f"This server cannot be simulated: {error}")


def _case(run: Run) -> tuple[str, int | None, int]:
    return run.labels.policy, run.load.sessions, run.workload.seed


def _faults(endpoint: Endpoint) -> int:
    workers = endpoint.status().workers
    return sum(count for worker in workers for count in worker["faults"].values())
