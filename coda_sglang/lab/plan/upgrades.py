"""What would raise a node's capacity beyond the choices that a plan was asked about."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import structs

from coda_sglang.config import POLICY_NAME
from coda_sglang.lab.plan.choices import HardwareChoice
from coda_sglang.lab.plan.search import WRITE_BACK
from coda_sglang.lab.simulate.hardware.setup import MOST_TOKENS
from coda_sglang.lab.simulate.node import Node

SSD_GB = 4000
# One state is for a prompt's end, and one for the point at which a rewritten reply diverges.
_STATES_PER_PATH = 2
ATTENTION_DP = (
    "Not simulated: with --attn-dp-size each group of GPUs holds different sessions, and not a "
    "copy of the same KV. That carries several times as many sessions, with slower replies."
)


class Upgrade(NamedTuple):
    name: str
    choice: HardwareChoice
    policy: str


def upgrades_of(
    node: Node, choice: HardwareChoice, policy: str, with_ssd: HardwareChoice | None
) -> Iterator[Upgrade]:
    """`with_ssd` is `choice` with storage added, or None if no SSD is to be tried."""
    system = choice.system
    if with_ssd is not None:
        # With storage, Coda's default bound differs, and every policy uses the default write
        # policy.
        stored = with_ssd.coda if policy.startswith(POLICY_NAME) else policy
        name = f"{with_ssd.storage_gb:.0f} GB of SSD for storage"
        yield Upgrade(name, with_ssd, stored.removesuffix(WRITE_BACK))
    if system.state_slots:
        yield Upgrade(
            f"--mamba-max-states-per-path {_STATES_PER_PATH}",
            HardwareChoice(choice.host_gb, choice.storage_gb, system, choice.settings),
            f"{policy}:mamba_max_states_per_path={_STATES_PER_PATH}",
        )
    if node.dcp_device_tokens:
        growth = node.dcp_device_tokens / node.defaults["device_tokens"]
        growth = min(growth, MOST_TOKENS / max(system.device_tokens, system.host_tokens))
        sizes = "device_tokens", "host_tokens"
        larger = structs.replace(system, **{n: int(getattr(system, n) * growth) for n in sizes})
        yield Upgrade(
            f"--dcp-size {node.tp_size}, simulated as {growth:.1f} times the cache at equal speed",
            HardwareChoice(choice.host_gb, choice.storage_gb, larger, choice.settings),
            policy,
        )
