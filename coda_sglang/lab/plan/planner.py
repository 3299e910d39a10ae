"""`coda plan`'s work: from hardware choices to a verdict, a launch command and a count of nodes."""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict

from coda_sglang.lab.load.results import Run
from coda_sglang.lab.load.scenario import Slo, WorkloadOptions
from coda_sglang.lab.load.workload import select_sessions
from coda_sglang.lab.plan.capacity import Capacity, Goal, variant_fields
from coda_sglang.lab.plan.choices import HardwareChoice, Simulate, probes_of, search_all
from coda_sglang.lab.plan.launch import STORE_FOLDER, launch_command
from coda_sglang.lab.plan.plan_file import FORMAT_VERSION, Option, Overload, Plan, Service
from coda_sglang.lab.plan.search import (
    DURATION_S,
    SHORTEST,
    WRITE_BACK,
    estimate_capacity,
    load_for,
    search_load,
)
from coda_sglang.lab.plan.upgrades import ATTENTION_DP, SSD_GB, upgrades_of
from coda_sglang.lab.plan.verdict import best_of, recommended, verdict
from coda_sglang.lab.simulate.node import Node
from coda_sglang.lab.simulate.pool import RunFailed
from coda_sglang.lab.simulate.spec import Fleet, RunSpec
from coda_sglang.lab.simulate.sweep import specs_of
from coda_sglang.lab.traces.stats import most_live_sessions
from coda_sglang.lab.traces.trace import MAX_GAP_S, Session

_RUNS_PAST_CAPACITY = 5
# Against real GPUs, the simulator's time for a token is up to a third too short.
_USABLE_SHARE = 2 / 3


@dataclass(kw_only=True)
class Planner:
    node: Node
    # Cheapest first.
    choices: Sequence[HardwareChoice]
    # Makes another choice, from its gigabytes of host memory and of storage.
    choice_with: Callable[[float, float], HardwareChoice]
    goal: Goal
    slo: Slo
    # One for each seed.
    workloads: Sequence[WorkloadOptions]
    sessions: list[Session]
    trace_label: str
    is_synthetic: bool
    duration_s: float | None
    dp_size: int
    agents: int | None
    profile_path: Path | None

    def __post_init__(self) -> None:
        self._kept, _ = select_sessions(self.sessions, self.workloads[0])
        # The estimate ignores the host and storage tiers, so one estimate serves every choice.
        system, hardware = self.choices[0].system, self.node.hardware
        self._estimate = estimate_capacity(
            self._kept, self.workloads[0], system, hardware, self.slo
        )

    def run(self, simulate: Simulate) -> Plan:
        goal = self.goal
        search_all(
            {choice: probes_of(choice, self._estimate, goal) for choice in self.choices},
            goal,
            self._specs,
            lambda specs, later: simulate(specs, later + _RUNS_PAST_CAPACITY),
        )
        capacities = {choice.name: choice.capacities(goal) for choice in self.choices}
        choice = next(c for c in self.choices if c.name == recommended(capacities))
        past = self._past_capacity(choice, best_of(capacities[choice.name]).sessions, simulate)
        policy, reason = self._policy_to_run(choice, past)
        service, count = self._service(choice.capacity(policy, goal))
        return Plan(
            format_version=FORMAT_VERSION,
            verdict=" ".join(filter(None, (verdict(capacities), reason, count))),
            launch=self._launch(choice, policy),
            goal=goal,
            node_name=f"{choice.system.model} on {choice.system.tp_size} x {choice.system.gpu}",
            slo=self.slo,
            seeds=[workload.seed for workload in self.workloads],
            notes=[*self._notes(choice, policy), *self._upgrades(choice, policy, simulate)],
            options=[
                Option(host_gb=each.host_gb, storage_gb=each.storage_gb, **asdict(capacity))
                for each in self.choices
                for capacity in capacities[each.name]
            ],
            past_capacity=list(past.values()),
            service=service,
        )

    def _specs(self, choice: HardwareChoice, policy: str, count: int) -> list[RunSpec]:
        return specs_of(
            [Fleet(policy, "round_robin", 1)],
            [load_for(count, self._estimate, self.duration_s, self.goal.max_wait_s)],
            *(self.workloads, choice.system, self.slo, self.node.hardware),
            *(self.sessions, self.trace_label, self.is_synthetic),
        )

    def _past_capacity(
        self, choice: HardwareChoice, most: int, simulate: Simulate
    ) -> dict[str, Overload]:
        stock, coda = choice.finalists(self.goal)
        write_suffix = WRITE_BACK * stock.endswith(WRITE_BACK)
        # One of these is usually the best stock policy past capacity, so they are always run.
        rivals = (policy + write_suffix for policy in (SHORTEST, *self._estimate.capped_policies))
        policies = list(dict.fromkeys((stock, *rivals, coda)))
        specs = [self._specs(choice, policy, 2 * most)[0] for policy in policies if most]
        while True:
            try:
                return {run.labels.policy: _overload(run) for run in simulate(specs, 0)}
            except RunFailed as failure:
                choice.failures.append(str(failure))
                specs = [spec for spec in specs if spec.labels != failure.labels]

    def _policy_to_run(self, choice: HardwareChoice, past: dict[str, Overload]) -> tuple[str, str]:
        """Returns the policy that clearly carries more or does better past capacity, and why."""
        stock, coda = choice.finalists(self.goal)
        under_stock, under_coda = (choice.capacity(policy, self.goal) for policy in (stock, coda))
        if under_stock.is_surely_above(under_coda):
            return stock, ""
        if under_coda.is_surely_above(under_stock):
            return coda, ""
        on_time = {policy: run.task_slo_share or 0 for policy, run in past.items()}
        if on_time.get(coda, 0) > on_time.get(stock, 0):
            return coda, "Of the two, the command uses Coda, which did better at twice the load."
        return stock, "The command uses the stock policy, as Coda did no better at twice the load."

    def _upgrades(self, choice: HardwareChoice, policy: str, simulate: Simulate) -> list[str]:
        with_ssd = None
        if choice.host_gb and not any(each.storage_gb for each in self.choices):
            with_ssd = self.choice_with(choice.host_gb, SSD_GB)
        now = choice.capacity(policy, self.goal)
        upgrades = list(upgrades_of(self.node, choice, policy, with_ssd)) if now.sessions else []
        searches = {each.choice: search_load(each.policy, now.fails_at or 1) for each in upgrades}
        search_all(searches, self.goal, self._specs, simulate)
        notes: list[str] = []
        for name, upgraded, upgraded_policy in upgrades:
            notes += (f"With {name}, {failure}." for failure in upgraded.failures)
            if upgraded.runs[upgraded_policy]:
                then = upgraded.capacity(upgraded_policy, self.goal)
                notes.append(
                    f"With {name}, a worker would carry {then.sessions} sessions ({then.interval}) "
                    f"in place of {now.sessions}, with a longest wait of {then.ttft_max_s:.0f} s."
                )
        return notes + [ATTENTION_DP] * self.node.repeats_kv

    def _service(self, capacity: Capacity) -> tuple[Service, str]:
        per_node, agents = capacity.sessions * self.dp_size, self.agents
        nodes = math.ceil(agents / per_node / _USABLE_SHARE) if agents and per_node else None
        text = f"A node of {self.dp_size} workers carries {per_node}." * (self.dp_size > 1)
        if agents and nodes:
            text += f" {agents} agents need {nodes} node{'s' * (nodes > 1)}"
            text += ", with a third left spare since the simulator is faster than real GPUs"
            sure = capacity.sessions_interval[0] * self.dp_size * _USABLE_SHARE
            safe = math.ceil(agents / sure) if sure else nodes
            text += f", or {safe} to be sure." if safe > nodes else "."
        service = Service(
            dp_size=self.dp_size, sessions_per_node=per_node, agents=agents, nodes=nodes
        )
        return service, text.strip()

    def _launch(self, choice: HardwareChoice, policy: str) -> str:
        context = min(self.workloads[0].max_context, self.node.context_tokens)
        command = launch_command(self.node, choice.system, policy, context, self.dp_size)
        if self.profile_path and policy == choice.finalists(self.goal)[1]:
            command += f" --coda-profile {shlex.quote(str(self.profile_path))}"
        return command

    def _notes(self, choice: HardwareChoice, policy: str) -> list[str]:
        notes = [self._traffic_note(), self._agents_note(), *self.node.notes]
        for each in self.choices:
            notes += (f"With {each.name}, {failure}." for failure in each.failures)
        runs = (run for each in self.choices for some in each.runs.values() for run in some)
        shortest_s = min(run.load.duration_s or DURATION_S for run in runs)
        if self.duration_s is None and shortest_s < DURATION_S:
            notes.append(
                f"To save time, runs were cut, the shortest to {shortest_s:.0f} s, which can hide "
                "a longer wait. --duration-s sets their length."
            )
        if not self.slo.slo_token_ms:
            notes.append(
                "With --slo-token-ms 0, output tokens add nothing to a request's allowance. This "
                "is the strictest target, and Coda was given it too."
            )
        if self.dp_size > 1 or self.agents:
            notes.append(
                "One worker was simulated, with its share of the node's memory and storage. Counts "
                "for more assume that they get even loads, and that a session stays on one."
            )
        if self.dp_size > 1 and policy == choice.finalists(self.goal)[0]:
            notes.append(
                "Under a stock policy --dp-size does not keep a session on one worker. Launch the "
                "workers separately, behind a router that does."
            )
        if choice.storage_gb:
            notes.append(f"Make {STORE_FOLDER} a folder on the SSD.")
        return notes

    def _traffic_note(self) -> str:
        kept, workload = self._kept, self.workloads[0]
        gaps_s = [round_.gap_s for session in kept for round_ in session.rounds[:-1]]
        kept_rounds = sum(s.rounds_in_tree if workload.sub_agents else len(s.rounds) for s in kept)
        share = kept_rounds / sum(len(s.rounds) for s in self.sessions)
        gaps = f"Gaps are as recorded, {sum(gaps_s) / max(1, len(gaps_s)):,.0f} s on average"
        if (most_s := workload.max_gap_s) < MAX_GAP_S:
            idle = sum(min(gap_s, most_s) for gap_s in gaps_s) / (sum(gaps_s) or 1)
            gaps = f"Gaps are capped at {most_s:g} s, which keeps {idle:.0%} of idle time"
        return (
            f"Traffic is {self.trace_label}. A session is live from its first request to its last, "
            f"pauses included. {gaps}. A session ends at {workload.max_context:,} tokens "
            f"(--max-context), which keeps {share:.0%} of rounds."
        )

    def _agents_note(self) -> str:
        most = most_live_sessions(self._kept, self.workloads[0].max_gap_s)
        how = "For --agents, count the sessions that are live at once at the busiest time."
        if not most:
            return (
                f"{how} This trace has no start times. Count one for each agent that a person "
                "keeps open, or record a busy hour with --coda-record."
            )
        return (
            f"{how} This trace has at most {most}; scale that up from the people in the trace to "
            "all of your users."
        )


def _overload(run: Run) -> Overload:
    metrics = run.metrics
    return Overload(
        **variant_fields(run.labels.policy),
        sessions=run.load.sessions or 0,
        output_tps=metrics.output_tps,
        slo_tps=metrics.slo_tps,
        slo_share=metrics.slo_share or 0.0,
        task_slo_share=metrics.task_slo_share or 0.0,
        ttft_max_s=metrics.ttft_max_s or 0.0,
    )
