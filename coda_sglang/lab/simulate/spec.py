"""One simulated run, as plain values that can be sent to another process."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from coda_sglang.config import POLICY_NAME
from coda_sglang.errors import CommandError
from coda_sglang.http.client_ids import Sender
from coda_sglang.lab.load.results import Labels
from coda_sglang.lab.load.scenario import Load, Slo, WorkloadOptions
from coda_sglang.lab.simulate.hardware.setup import Hardware, Setup, System, server_keywords
from coda_sglang.lab.traces.trace import Session

ROUTINGS = ("round_robin", "total_tokens", "smetric", "coda")


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    labels: Labels
    system: System
    hardware: Hardware
    sessions: list[Session]
    workload: WorkloadOptions
    load: Load
    slo: Slo
    # Whether to behave as `coda replay` must: declare each reply's length, which an agent does not
    # know, and prefill the history of a session that starts midway.
    is_replay: bool = False
    # By seat: the user and the priority that its sessions send along with their session ids.
    senders: tuple[Sender, ...] = ()

    @property
    def setup(self) -> Setup:
        return Setup(
            policy=self.labels.policy,
            routing=self.labels.routing,
            workers=self.labels.workers,
            sessions=self.load.sessions or 0,
            warmup_s=self.load.warmup_s,
            system=self.system,
            hardware=self.hardware,
            declare_lengths=self.is_replay,
        )


class Fleet(NamedTuple):
    """A number of workers behind one router, with their scheduling and routing policies."""

    policy: str
    routing: str
    workers: int


def fleets_of(policies: list[str], routings: list[str] | None, workers: int) -> list[Fleet]:
    for routing in routings or ():
        if routing not in ROUTINGS:
            raise CommandError(f"--routing takes {', '.join(ROUTINGS)}, not {routing!r}")
    if routings and workers == 1 and routings != ["round_robin"]:
        raise CommandError("--routing needs --workers of 2 or more")
    fleets = []
    for policy in policies:
        is_routed = server_keywords(policy)["schedule_policy"] == POLICY_NAME and workers > 1
        for routing in routings or ["coda" if is_routed else "round_robin"]:
            fleets.append(Fleet(policy, routing, workers))
    return fleets
