"""Estimates costs from the model's shape and the device's data sheet, when there is no profile.

Admission only compares costs, so the ratios between tiers matter more than the milliseconds.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from coda_sglang.policy.cost import CostModel, Curve, DecodeCost

_SHARE_OF_PEAK_FLOPS = 0.5
_STORAGE_BYTES_PER_S = 2e9
_FORWARD_OVERHEAD_MS = 5.0
_DECODE_OVERHEAD_MS = 1.5
_WEIGHT_BYTES = 2
_TRANSFER_OVERHEAD_MS = 0.1


@dataclass(frozen=True)
class ModelShape:
    """One tensor-parallel rank's share of the model."""

    active_parameters: float
    # Query heads x head size, over the layers that attend to the whole context.
    attention_width: float
    kv_bytes_per_token: float
    # For a mixture of experts: the expert parameters that a token uses, and their share of all.
    active_expert_parameters: float = 0.0
    expert_share: float = 1.0
    # Memory per request that does not grow with context: a recurrent state or a sliding window.
    state_bytes: float = 0.0
    # The part of the KV that a decode step reads. Sparse attention reads only an index.
    scanned_share: float = 1.0


@dataclass(frozen=True)
class DeviceSpeed:
    peak_tflops: float
    memory_tb_per_s: float
    host_link_gb_per_s: float


_PCIE_4, _PCIE_5 = 22.0, 45.0
# Dense 16-bit peaks.
_ACCELERATORS = {
    "A10G?": DeviceSpeed(125, 0.6, _PCIE_4),
    "A100|A800": DeviceSpeed(312, 2.0, _PCIE_4),
    "L4": DeviceSpeed(121, 0.3, _PCIE_4),
    "L40S": DeviceSpeed(362, 0.86, _PCIE_4),
    "H20": DeviceSpeed(148, 4.0, _PCIE_5),
    "H100|H800|G?H200": DeviceSpeed(989, 3.35, _PCIE_5),
    "G?B200|G?B300": DeviceSpeed(2250, 8.0, _PCIE_5),
    "MI300X|MI325X": DeviceSpeed(1307, 5.3, _PCIE_5),
}


def accelerator_speed(device_name: str) -> DeviceSpeed:
    """An accelerator that is not listed is priced as an A100."""
    for pattern, speed in _ACCELERATORS.items():
        if re.search(rf"\b({pattern})\b", device_name):
            return speed
    return _ACCELERATORS["A100|A800"]


def cpu_speed(threads: int) -> DeviceSpeed:
    return DeviceSpeed(peak_tflops=0.1 * threads, memory_tb_per_s=0.02, host_link_gb_per_s=4.0)


def estimate_cost_model(model: ModelShape, device: DeviceSpeed) -> CostModel:
    flops_per_ms = device.peak_tflops * 1e9 * _SHARE_OF_PEAK_FLOPS
    restore_ms = model.kv_bytes_per_token / (device.host_link_gb_per_s * 1e6)
    load_ms = model.kv_bytes_per_token / _STORAGE_BYTES_PER_S * 1e3
    return CostModel(
        restore=Curve.linear(_TRANSFER_OVERHEAD_MS, restore_ms),
        load=Curve.linear(_TRANSFER_OVERHEAD_MS, load_ms),
        prefill=Curve.linear(_FORWARD_OVERHEAD_MS, 2 * model.active_parameters / flops_per_ms),
        # One multiply-add for the score and one for the value.
        ms_per_token_pair=4 * model.attention_width / flops_per_ms,
        state_tokens=model.state_bytes / model.kv_bytes_per_token,
    )


def estimate_decode_cost(model: ModelShape, device: DeviceSpeed) -> DecodeCost:
    """Only the relative sizes matter, since overload control scales them to measured steps."""
    bytes_per_ms = device.memory_tb_per_s * 1e9
    dense_ms = (
        (model.active_parameters - model.active_expert_parameters) * _WEIGHT_BYTES / bytes_per_ms
    )
    all_experts = model.active_expert_parameters / model.expert_share
    return DecodeCost(
        fixed_ms=_DECODE_OVERHEAD_MS + dense_ms,
        ms_per_context_token=model.kv_bytes_per_token * model.scanned_share / bytes_per_ms,
        ms_per_request=model.state_bytes / bytes_per_ms,
        all_experts_ms=all_experts * _WEIGHT_BYTES / bytes_per_ms,
        expert_share=model.expert_share,
    )
