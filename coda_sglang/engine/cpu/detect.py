"""Decides whether this machine gets Coda's CPU platform. Every SGLang process runs this."""

from __future__ import annotations

import os
import re
from importlib.metadata import entry_points
from pathlib import Path

from coda_sglang.config import StartupError

NAME = "coda_cpu"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
# PCI vendor, and the class prefixes under which it sells compute GPUs. AMD's ordinary
# display class is left out: it is mostly the graphics built into a processor.
_GPU_CLASSES = {"0x10de": ("0x03",), "0x1002": ("0x0380", "0x12")}


def activate() -> str | None:
    """SGLang's platform entry point: our platform's class, or None to stay out."""
    if _sglang_has_a_platform():
        return None
    if os.environ.get("SGLANG_PLATFORM") != NAME:
        # SGLang refuses to start when two platform plugins are active.
        others = entry_points(group="sglang.srt.platforms").names - {NAME}
        if others or has_gpu_hardware():
            return None
    return "coda_sglang.engine.cpu.platform:CodaCpuPlatform"


def is_active() -> bool:
    from sglang.srt.platforms import current_platform

    return type(current_platform).__name__ == "CodaCpuPlatform"


def has_gpu_hardware() -> bool:
    """Asks the PCI bus, which answers even when the driver does not."""
    for device in _PCI_DEVICES.glob("*"):
        try:
            vendor = (device / "vendor").read_text().strip()
            device_class = (device / "class").read_text()
        except OSError:
            continue
        if device_class.startswith(_GPU_CLASSES.get(vendor, ())):
            return True
    return False


def check_driver() -> None:
    from sglang.srt.platforms import SRTPlatform, current_platform

    if type(current_platform) is SRTPlatform and has_gpu_hardware():
        raise StartupError(
            "This machine has a GPU that PyTorch cannot use. Check the driver and "
            f"CUDA_VISIBLE_DEVICES. To serve on the CPU anyway, set SGLANG_PLATFORM={NAME} "
            "and pass --device cpu."
        )


def _sglang_has_a_platform() -> bool:
    from sglang.srt import platforms

    # SGLang probes its own platforms only after the plugins have declined, and has no public
    # list of them. Finding the probes by name also covers those that a later release adds.
    return any(
        probe()
        for name, probe in list(vars(platforms).items())
        if re.fullmatch(r"_?is_\w+_available", name)
    )
