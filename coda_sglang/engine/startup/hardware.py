"""Tells a machine with no GPU from one whose GPU does not work."""

from __future__ import annotations

from pathlib import Path

from coda_sglang.config import StartupError

CPU_PLATFORM = "coda_cpu"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
# PCI vendor, and the class prefixes under which it sells compute GPUs. AMD's ordinary
# display class is left out: it is mostly the graphics built into a processor.
_GPU_CLASSES = {"0x10de": ("0x03",), "0x1002": ("0x0380", "0x12")}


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
            f"CUDA_VISIBLE_DEVICES. To serve on the CPU anyway, set SGLANG_PLATFORM={CPU_PLATFORM} "
            "and pass --device cpu."
        )
