"""`coda plan`'s work: the searches for every hardware choice, side by side, and the plan file."""

from __future__ import annotations

import contextlib
import math
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from coda_sglang.bench.capacity import Capacity, Goal, best_of, capacity_of, recommended, verdict
from coda_sglang.bench.results import Run
from coda_sglang.bench.scenario import Slo
from coda_sglang.config import DEFAULT_BOUNDS_S, POLICY_NAME, CodaConfig, flag_name
from coda_sglang.engine.offline.sim.setup import MOST_TOKENS, System
from coda_sglang.errors import BenchError
from coda_sglang.simulate.node import Node
from coda_sglang.simulate.search import Search, search_policies
from coda_sglang.simulate.spec import RunSpec
from coda_sglang.simulate.systems import system_of

FORMAT_VERSION = 1
# A parked request's first token comes a little after the bound.
_BOUND_SHARE = 0.8
_STEP_DOWN = 0.85


@dataclass(eq=False)
class Choice:
    host_gb: float
    storage_gb: float
    system: System
    # Coda's settings that differ from its defaults.
    settings: dict[str, float]
    runs: defaultdict[str, list[Run]] = field(default_factory=lambda: defaultdict(list))

    @property
    def name(self) -> str:
        storage = f"{self.storage_gb:,.0f} GB of storage" if self.storage_gb else "no storage"
        return f"{self.host_gb:,.0f} GB of host memory and {storage}"

    @property
    def coda(self) -> str:
        return ":".join([POLICY_NAME, *(f"coda_{k}={v:g}" for k, v in self.settings.items())])

    def capacities(self, goal: Goal) -> list[Capacity]:
        """Of fcfs, of the best stock policy if that is another, and of Coda."""
        first, *others, coda = (
            capacity_of(policy.partition(":")[0], runs, goal) for policy, runs in self.runs.items()
        )
        best = max((first, *others), key=lambda capacity: capacity.sessions)
        return [first, coda] if best is first else [first, best, coda]


def choice_of(
    node: Node,
    host_gb: float,
    storage_gb: float,
    max_wait_s: float | None,
    slo: Slo,
    **options: Any,
) -> Choice:
    """A bound that is set is kept at any cost, so one is set only if `max_wait_s` asks for it."""
    host, storage = (
        min(round(gb * 1e9 / node.token_bytes(tier)), MOST_TOKENS)
        for tier, gb in (("host", host_gb), ("storage", storage_gb))
    )
    pool_gb = node.defaults["device_tokens"] * node.token_bytes("host") / 1e9
    if (host_gb or storage_gb) and host_gb <= pool_gb:
        raise BenchError(
            f"--host-gb must be more than the {pool_gb:,.0f} GB of KV on the GPUs, which it keeps "
            f"a copy of, not {host_gb:g}; 0, with no storage, leaves it out"
        )
    default = CodaConfig().resolved(bool(storage))
    wanted = {
        "max_park_s": min(DEFAULT_BOUNDS_S[bool(storage)], _BOUND_SHARE * (max_wait_s or math.inf)),
        "target_base_s": slo.slo_base_s or 0.001,
        "target_prefill_tps": slo.slo_prefill_tps,
        "target_token_ms": slo.slo_token_ms,
    }
    settings = {name: value for name, value in wanted.items() if value != getattr(default, name)}
    system = system_of(node, host_tokens=host, storage_tokens=storage, **options)
    return Choice(host_gb, storage_gb, system, settings)


def search_all(
    choices: Sequence[Choice],
    guess: int,
    goal: Goal,
    specs_for: Callable[[Choice, str, int], list[RunSpec]],
    simulate: Callable[[list[RunSpec]], list[Run]],
) -> None:
    """Fills each choice's `runs`. One load of every search runs at a time."""
    searches = {choice: _probes(choice, guess, goal) for choice in choices}
    probes = {choice: next(search) for choice, search in searches.items()}
    while probes:
        specs = {choice: specs_for(choice, *probe) for choice, probe in probes.items()}
        runs = iter(simulate([spec for some in specs.values() for spec in some]))
        for choice, some in specs.items():
            seeds = [next(runs) for _ in some]
            choice.runs[probes.pop(choice)[0]] += seeds
            with contextlib.suppress(StopIteration):
                probes[choice] = searches[choice].send(goal.is_met(seeds))


def _probes(choice: Choice, guess: int, goal: Goal) -> Search:
    """A load passes on the seeds' mean, so one seed may need lighter loads to show its own most."""
    most = yield from search_policies(choice.coda, guess)
    for policy, runs in choice.runs.items():
        while (found := capacity_of(policy, runs, goal)).sessions and not found.sessions_range[0]:
            if not (lighter := int(_STEP_DOWN * min(run.load.sessions or 0 for run in runs))):
                break
            yield policy, lighter
    return most


def plan_document(
    node: Node, choices: Sequence[Choice], goal: Goal, **facts: Any
) -> dict[str, Any]:
    """`choices` are in order of price."""
    named = {choice.name: choice for choice in choices}
    capacities = {name: choice.capacities(goal) for name, choice in named.items()}
    best = recommended(capacities)
    return {
        "format_version": FORMAT_VERSION,
        "verdict": verdict(capacities),
        "launch": _launch(node, named[best], best_of(capacities[best])),
        "goal": goal,
        **facts,
        "options": [
            {"host_gb": choice.host_gb, "storage_gb": choice.storage_gb}
            | msgspec.structs.asdict(capacity)
            for name, choice in named.items()
            for capacity in capacities[name]
        ],
    }


def _launch(node: Node, choice: Choice, best: Capacity) -> str:
    words = ["python", "-m", "sglang.launch_server", *node.flags, "--schedule-policy", best.policy]
    if choice.host_gb:
        # SGLang takes it for each rank.
        size = math.floor(choice.host_gb / node.tp_size)
        ratio = choice.system.host_tokens / choice.system.device_tokens
        words += ["--enable-hierarchical-cache"]
        words += ["--hicache-size", str(size)] if size else ["--hicache-ratio", f"{ratio:.2f}"]
    if choice.storage_gb:
        words += ["--hicache-storage-backend", "file"]
    for name, value in choice.settings.items() if best.is_coda else ():
        words += [flag_name(name), f"{value:g}"]
    return shlex.join(words)
