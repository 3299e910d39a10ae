"""Decides whether this machine gets Coda's CPU platform. Every SGLang process runs this."""

from __future__ import annotations

import os
import re
from importlib.metadata import entry_points

from coda_sglang.engine.startup.hardware import CPU_PLATFORM, has_gpu_hardware


def activate() -> str | None:
    """SGLang's platform entry point. Returns the path of Coda's platform class, or None."""
    if _sglang_has_a_platform():
        return None
    if os.environ.get("SGLANG_PLATFORM") != CPU_PLATFORM:
        # SGLang refuses to start when two platform plugins are active.
        others = entry_points(group="sglang.srt.platforms").names - {CPU_PLATFORM}
        if others or has_gpu_hardware():
            return None
    return "coda_sglang.engine.cpu.platform:CodaCpuPlatform"


def is_active() -> bool:
    from sglang.srt.platforms import current_platform

    return type(current_platform).__name__ == "CodaCpuPlatform"


def _sglang_has_a_platform() -> bool:
    from sglang.srt import platforms

    # SGLang probes its own platforms only after the plugins have declined, and has no public
    # list of them. Finding the probes by name also covers those that a later release adds.
    return any(
        probe()
        for name, probe in list(vars(platforms).items())
        if re.fullmatch(r"_?is_\w+_available", name)
    )
