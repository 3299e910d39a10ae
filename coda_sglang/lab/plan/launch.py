"""The command that starts the server that was simulated."""

from __future__ import annotations

import json
import math
import shlex
from importlib.metadata import version

from coda_sglang.lab.simulate.hardware.setup import CHECKPOINTS_LEVEL, System, server_keywords
from coda_sglang.lab.simulate.node import Node

STORE_FOLDER = "/var/cache/sglang-kv"
# SGLang detects both parsers from the model's chat template.
_PARSERS = "--tool-call-parser", "auto", "--reasoning-parser", "auto"


def launch_command(node: Node, system: System, policy: str, context: int, dp_size: int = 1) -> str:
    """`policy` is written as `name[:keyword=value]...`, as for `coda simulate`."""
    words = ["python", "-m", "sglang.launch_server", *node.flags]
    words += ["--dp-size", str(dp_size)] * (dp_size > 1)
    for keyword, value in server_keywords(policy).items():
        flag = "--" + keyword.replace("_", "-")
        # The policy's value replaces the node's, such as speculation's cap on running requests.
        place = words.index(flag) if flag in words else len(words)
        words[place : place + 2] = flag, str(value)
    words += [*_PARSERS, "--context-length", str(context)]
    words += ["--chunked-prefill-size", str(system.chunk_tokens)]
    words += ["--page-size", str(system.page_tokens)]
    if system.state_slots:
        words += ["--hybrid-cache-checkpoints-level", str(CHECKPOINTS_LEVEL)]
    if system.host_tokens:
        words += _host_flags(node, system)
    if system.storage_tokens:
        words += _storage_flags(node, system)
    return shlex.join(words)


def _host_flags(node: Node, system: System) -> list[str]:
    # SGLang takes whole gigabytes, for each rank. One token more makes up for rounding.
    size = math.floor((system.host_tokens + 1) * node.token_bytes("host") / node.tp_size / 1e9)
    ratio = system.host_tokens / system.device_tokens
    if size and node.takes_host_size:
        return ["--enable-hierarchical-cache", "--hicache-size", str(size)]
    return ["--enable-hierarchical-cache", "--hicache-ratio", f"{ratio:.2f}"]


def _storage_flags(node: Node, system: System) -> list[str]:
    # Each rank that writes counts only its own files against the cap.
    rank_mb = round(system.storage_tokens * node.hardware.shape.kv_bytes_per_token / 1e6)
    backend = "file" if version("sglang").startswith("0.") else "fast_file"
    return [
        *("--hicache-storage-backend", backend, "--file-storage-path", STORE_FOLDER),
        *("--hicache-storage-backend-extra-config", json.dumps({"max_size": f"{rank_mb}M"})),
        *("--hicache-storage-prefetch-policy", "wait_complete"),
    ]
