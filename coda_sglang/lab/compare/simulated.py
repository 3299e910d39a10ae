"""Builds the simulated counterpart of each measured run."""

from __future__ import annotations

import contextlib
import re
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from coda_sglang.config import KEYWORD_PREFIX, POLICY_NAME
from coda_sglang.errors import CommandError
from coda_sglang.lab.compare.result_file import ServerFacts
from coda_sglang.lab.load.results import Run
from coda_sglang.lab.simulate.hardware.backend import Backend
from coda_sglang.lab.simulate.hardware.setup import TOKEN_WEIGHTS, Hardware
from coda_sglang.lab.simulate.hardware.tabled import TabledTiming
from coda_sglang.lab.simulate.node import Node
from coda_sglang.lab.simulate.spec import ROUTINGS, RunSpec
from coda_sglang.lab.simulate.systems import node_of, system_of
from coda_sglang.lab.traces.trace import Session
from coda_sglang.policy.estimate import ModelShape, accelerator_speed
from coda_sglang.profile import read_profile

# The size of the storage tier is unknown, and is assumed to be this many times the cache's.
_STORED_CACHES = 10


def node_for(
    facts: ServerFacts, model_path: str, profile_path: str | None, probed: TabledTiming
) -> tuple[Node, str]:
    """Returns a node from the profile, NVIDIA's tables or `probed`, and the name of that source."""
    if profile_path is not None:
        return node_of(read_profile(Path(profile_path))), "the server's profile"
    if gpu := gpu_in(facts.device):
        with contextlib.suppress(CommandError):
            shape = facts.tp_size, facts.kv_dtype, facts.accept_length
            return node_of(None, gpu, model_path, *shape), "NVIDIA's tables"
    sheet = accelerator_speed(facts.device)
    hardware = Hardware(
        timing=probed,
        backend=Backend("unknown"),
        layers=1,
        shape=ModelShape(0, 0, facts.token_bytes),
        data_sheet=sheet,
    )
    defaults = {"gpu": facts.device, "model": facts.model, "tp_size": facts.tp_size}
    node = Node(hardware=hardware, defaults=defaults, context_tokens=facts.device_tokens, flags=())
    return node, "a few requests that were timed on this server"


def gpu_in(device: str) -> str | None:
    if find_spec("aiconfigurator_core") is None:
        return None
    from coda_sglang.lab.simulate.nvidia import known_gpus

    words = set(re.findall(r"[a-z0-9]+", device.lower()))
    return next((gpu for gpu in sorted(known_gpus()) if set(gpu.split("_")) <= words), None)


def spec_of(run: Run, facts: ServerFacts, node: Node, sessions: list[Session]) -> RunSpec:
    # Fast mode divides lengths by its token weight, for which scaled-down replies are too short.
    mode = "fast" if run.workload.length_scale == 1 else "exact"
    system = system_of(
        node,
        mode=mode,
        device_tokens=facts.device_tokens,
        host_tokens=facts.host_tokens,
        storage_tokens=_STORED_CACHES * facts.cache_tokens * facts.has_storage,
        chunk_tokens=facts.chunk_tokens,
        page_tokens=facts.page_tokens,
        max_running=facts.max_running,
    )
    settings: dict[str, object] = dict(facts.stock_settings)
    if run.labels.policy == POLICY_NAME:
        settings |= {KEYWORD_PREFIX + name: value for name, value in facts.coda_settings.items()}
    words = (f":{name}={str(value).lower()}" for name, value in settings.items())
    labels = replace(
        run.labels,
        policy=run.labels.policy + "".join(words),
        routing=run.labels.routing if run.labels.routing in ROUTINGS else ROUTINGS[0],
        timing="simulated",
    )
    scale = run.workload.length_scale / TOKEN_WEIGHTS[mode]
    return RunSpec(
        labels=labels,
        system=system,
        hardware=node.hardware,
        sessions=sessions,
        workload=replace(run.workload, length_scale=scale),
        load=run.load,
        slo=run.slo,
        is_replay=True,
    )
