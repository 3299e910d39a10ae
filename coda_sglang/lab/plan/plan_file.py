"""The plan file, and its summary. Within a format version, keys may only be added."""

from __future__ import annotations

import msgspec

from coda_sglang.lab.load.scenario import Slo
from coda_sglang.lab.plan.capacity import Capacity, Goal, Variant
from coda_sglang.lab.summary import Summary, Table

FORMAT_VERSION = 1


class Option(Capacity, frozen=True, kw_only=True):
    """A capacity on one hardware choice. These two sizes are per node, and all else per worker."""

    host_gb: float
    storage_gb: float


class Overload(Variant, frozen=True, kw_only=True):
    """One run of one worker, past its capacity."""

    sessions: int
    output_tps: float
    slo_tps: float
    slo_share: float
    task_slo_share: float | None = None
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

    @property
    def stated_goal(self) -> Goal:
        """The goal, which counts requests in a plan of an earlier release with no task figures."""
        is_by_task = all(option.task_slo_share is not None for option in self.options)
        return self.goal if is_by_task else msgspec.structs.replace(self.goal, of="requests")

    def summary(self) -> Summary:
        goal = self.stated_goal
        on_time = f"{goal.of.capitalize()} on time"
        within = Table(
            f"Simulated: the most live sessions on {self.node_name} with {goal}",
            ("Host, GB", "Storage, GB", "Policy", "Sessions", "Range", on_time, "Longest wait"),
            [
                (
                    *(f"{o.host_gb:.0f}", f"{o.storage_gb:.0f}", o.name, str(o.sessions)),
                    *(o.interval, _on_time(o), f"{o.ttft_max_s:.0f} s"),
                )
                for o in self.options
            ],
        )
        past = Table(
            "Simulated: twice that load, in one run",
            ("Policy", "Sessions", "Output tok/s", on_time, "Longest wait"),
            [
                (
                    *(o.name, str(o.sessions), f"{o.output_tps:.0f}"),
                    *(_on_time(o), f"{o.ttft_max_s:.0f} s"),
                )
                for o in self.past_capacity
            ],
        )
        tables = [table for table in (within, past) if table.rows]
        return Summary(self.node_name, self.verdict, tables, self.notes, self.launch)


def _on_time(row: Option | Overload) -> str:
    return f"{row.slo_share if row.task_slo_share is None else row.task_slo_share:.0%}"
