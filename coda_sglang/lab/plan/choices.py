"""The hardware choices of a plan, and their searches, which run side by side."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from coda_sglang.config import DEFAULT_BOUNDS_S, POLICY_NAME, CodaConfig
from coda_sglang.errors import CommandError
from coda_sglang.lab.load.results import Run
from coda_sglang.lab.load.scenario import Slo
from coda_sglang.lab.plan.capacity import Capacity, Goal, capacity_of, variant_fields
from coda_sglang.lab.plan.search import MOST_SESSIONS, Estimate, Probe, search_policies
from coda_sglang.lab.simulate.hardware.setup import MOST_TOKENS, System
from coda_sglang.lab.simulate.node import Node
from coda_sglang.lab.simulate.pool import RunFailed
from coda_sglang.lab.simulate.spec import RunSpec
from coda_sglang.lab.simulate.systems import system_of

# The bound is this share of --max-wait-s, since a first token can come a little after the bound.
_BOUND_SHARE = 0.8
# Coda reads a target of 0 as no target, so this value replaces an SLO time of 0.
_LEAST_TARGET = 0.001
# If an interval lacks an end, a load beyond it by this factor is run, at most this many times.
_WIDENING, _MOST_WIDENINGS = 1.25, 2

# Takes the runs to simulate and an estimate of how many will follow, and returns the results.
Simulate = Callable[[list[RunSpec], int], list[Run]]


@dataclass(eq=False)
class HardwareChoice:
    # These two sizes are for the whole node.
    host_gb: float
    storage_gb: float
    # One worker.
    system: System
    # Coda's settings that differ from its defaults.
    settings: dict[str, float]
    # Keyed by policy, written as `name[:keyword=value]...`.
    runs: defaultdict[str, list[Run]] = field(default_factory=lambda: defaultdict(list))
    # The errors of runs in which the scheduler crashed. Such a load counts as too heavy.
    failures: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        storage = f"{self.storage_gb:.0f} GB of storage" if self.storage_gb else "no storage"
        return f"{self.host_gb:.0f} GB of host memory and {storage}"

    @property
    def coda(self) -> str:
        return ":".join([POLICY_NAME, *(f"coda_{k}={v:g}" for k, v in self.settings.items())])

    def capacity(self, policy: str, goal: Goal) -> Capacity:
        return replace(capacity_of(policy, self.runs[policy], goal), **variant_fields(policy))

    def finalists(self, goal: Goal) -> tuple[str, str]:
        """Returns the best stock policy and the best variant of Coda, as keys of `runs`."""
        stock, coda = (
            max(
                (policy for policy in self.runs if policy.startswith(POLICY_NAME) == is_coda),
                key=lambda policy: self.capacity(policy, goal).sessions,
            )
            for is_coda in (False, True)
        )
        return stock, coda

    def capacities(self, goal: Goal) -> list[Capacity]:
        """Returns the capacities of SGLang's default policy, the best stock policy and Coda."""
        shown = dict.fromkeys((next(iter(self.runs)), *self.finalists(goal)))
        return [self.capacity(policy, goal) for policy in shown]


def choice_of(
    node: Node,
    host_gb: float,
    storage_gb: float,
    max_wait_s: float | None,
    slo: Slo,
    dp_size: int = 1,
    **options: Any,
) -> HardwareChoice:
    """Builds a choice, with the SLO as Coda's target and a bound that meets `max_wait_s`."""
    host, storage = (
        min(round(gb * 1e9 / node.token_bytes(tier) / dp_size), MOST_TOKENS)
        for tier, gb in (("host", host_gb), ("storage", storage_gb))
    )
    pool_gb = dp_size * node.defaults["device_tokens"] * node.token_bytes("host") / 1e9
    if (host_gb or storage_gb) and host_gb <= pool_gb:
        raise CommandError(
            f"--host-gb must be more than the {pool_gb:.0f} GB of KV on the GPUs, which it keeps "
            f"a copy of, not {host_gb:g}; 0, with no storage, leaves it out"
        )
    default = CodaConfig().resolved(bool(storage))
    wanted = {
        "max_park_s": min(DEFAULT_BOUNDS_S[bool(storage)], _BOUND_SHARE * (max_wait_s or math.inf)),
        "target_base_s": slo.slo_base_s or _LEAST_TARGET,
        "target_prefill_tps": slo.slo_prefill_tps,
        "target_token_ms": slo.slo_token_ms or _LEAST_TARGET,
    }
    settings = {name: value for name, value in wanted.items() if value != getattr(default, name)}
    system = system_of(node, dp_size, host_tokens=host, storage_tokens=storage, **options)
    return HardwareChoice(host_gb, storage_gb, system, settings)


def search_all(
    searches: Mapping[HardwareChoice, Generator[Probe, bool, object]],
    goal: Goal,
    specs_for: Callable[[HardwareChoice, str, int], list[RunSpec]],
    simulate: Simulate,
) -> None:
    """Fills each choice's `runs`. One load of every search runs at a time."""
    probes = {choice: next(search) for choice, search in searches.items()}
    while probes:
        specs = {choice: specs_for(choice, *probe[:2]) for choice, probe in probes.items()}
        later = sum(probes[choice].later * len(some) for choice, some in specs.items())
        try:
            runs = iter(simulate([spec for some in specs.values() for spec in some], later))
            results = {choice: [next(runs) for _ in some] for choice, some in specs.items()}
        except RunFailed as failure:
            # A run that fails with one session would fail at any load, so the search ends.
            if failure.load.sessions == 1:
                raise
            failed = next(c for c, some in specs.items() if some[0].labels == failure.labels)
            failed.failures.append(str(failure))
            results = {failed: []}
        for choice, seeds in results.items():
            policy = probes.pop(choice).policy
            if seeds:
                choice.runs[policy] += seeds
            with contextlib.suppress(StopIteration):
                probes[choice] = searches[choice].send(bool(seeds) and goal.is_met(seeds))


def probes_of(
    choice: HardwareChoice, estimate: Estimate, goal: Goal
) -> Generator[Probe, bool, None]:
    """Yields the search's probes, and then more until each finalist's interval has both ends."""
    yield from search_policies(choice.coda, estimate, bool(choice.host_gb), later=_MOST_WIDENINGS)
    for policy in choice.finalists(goal):
        for _ in range(_MOST_WIDENINGS):
            found = choice.capacity(policy, goal)
            low, high = found.sessions_interval
            loads = [run.load.sessions or 0 for run in choice.runs[policy]]
            if found.sessions and not (low and found.sessions_range[0]) and min(loads) > 1:
                yield Probe(policy, int(min(loads) / _WIDENING), 0)
            if high is None and (heavier := math.ceil(max(loads) * _WIDENING)) <= MOST_SESSIONS:
                yield Probe(policy, heavier, 0)
