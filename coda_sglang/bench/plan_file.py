"""The plan file, and its summary. Within a format version, keys may only be added."""

from __future__ import annotations

import msgspec

from coda_sglang.bench.capacity import Capacity, Goal, policy_name
from coda_sglang.bench.scenario import Slo
from coda_sglang.bench.summary import Summary, Table

FORMAT_VERSION = 1


class Option(Capacity, frozen=True, kw_only=True):
    """Sizes are the whole node's, and all else is one worker's."""

    host_gb: float
    storage_gb: float


class Overload(msgspec.Struct, frozen=True, kw_only=True):
    """One run of one worker, past its capacity."""

    policy: str
    write_policy: str | None
    sessions: int
    output_tps: float
    slo_tps: float
    slo_share: float
    ttft_max_s: float


class Service(msgspec.Struct, frozen=True, kw_only=True):
    dp_size: int
    sessions_per_node: int
    agents: int | None
    nodes: int | None


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int
    verdict: str
    launch: str
    goal: Goal
    node_name: str
    slo: Slo
    seeds: list[int]
    notes: list[str]
    options: list[Option]
    past_capacity: list[Overload] = []
    service: Service | None = None

    def summary(self) -> Summary:
        within = Table(
            f"Simulated: the most live sessions on {self.node_name} with {self.goal}",
            ("Host, GB", "Storage, GB", "Policy", "Sessions", "Surely", "On time", "Longest wait"),
            [
                (
                    *(f"{o.host_gb:.0f}", f"{o.storage_gb:.0f}", o.name, str(o.sessions)),
                    *(o.interval, f"{o.slo_share:.0%}", f"{o.ttft_max_s:.0f} s"),
                )
                for o in self.options
            ],
        )
        past = Table(
            "Simulated: twice that load, in one run",
            ("Policy", "Sessions", "Output tok/s", "On time", "Longest wait"),
            [
                (
                    *(policy_name(o.policy, o.write_policy), str(o.sessions)),
                    *(f"{o.output_tps:.0f}", f"{o.slo_share:.0%}", f"{o.ttft_max_s:.0f} s"),
                )
                for o in self.past_capacity
            ],
        )
        tables = [table for table in (within, past) if table.rows]
        return Summary(self.node_name, self.verdict, tables, self.notes, self.launch)
