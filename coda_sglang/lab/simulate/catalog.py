"""Builds a `Node` for any model and GPU, with SGLang's pool sizes and NVIDIA's timings."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

from coda_sglang.errors import CommandError
from coda_sglang.lab.simulate import nvidia
from coda_sglang.lab.simulate.hardware.measured import MeasuredTiming
from coda_sglang.lab.simulate.hardware.pools import Deployment, Pools
from coda_sglang.lab.simulate.hardware.setup import Hardware
from coda_sglang.lab.simulate.hardware.tabled import TabledTiming
from coda_sglang.lab.simulate.models import Model, find_model
from coda_sglang.lab.simulate.node import Node
from coda_sglang.lab.simulate.pool import CannotSize, size_pools
from coda_sglang.policy.estimate import (
    DeviceSpeed,
    ModelShape,
    accelerator_speed,
    estimate_cost_model,
    estimate_decode_cost,
)

DRAFT_PLACEHOLDER = "DRAFT_MODEL"
_LEAST_DRAFTS = 3
_KV_FLAGS = {"fp8": "fp8_e4m3", "bf16": "bf16", "auto": "auto"}


def catalog_node(
    name: str, gpu_name: str, tp_size: int, kv_dtype: str, accept_length: float
) -> Node:
    gpu, model = nvidia.find_gpu(gpu_name, tp_size), find_model(name)
    where = f"{model.name} on {tp_size} x {gpu.name}"
    drafts = max(_LEAST_DRAFTS, math.ceil(accept_length) - 1) if accept_length > 1 else 0
    flags, tables = ["--tp-size", str(tp_size)], None
    try:
        tables = nvidia.look_up(model, gpu, tp_size, kv_dtype, drafts)
        weights_bytes, kv_dtype = tables.weights_bytes, tables.kv_dtype
        flags += ["--ep-size", str(tp_size)] * (tables.expert_ranks > 1)
        notes = [
            f"Timings are from {nvidia.SOURCE}, which extrapolates to the longest contexts. Coda "
            "is given its costs, as if from a profile."
        ]
    except nvidia.NoTables as error:
        weights_bytes = nvidia.checkpoint_bytes(model) / tp_size
        notes = [
            f"NVIDIA's tables cannot time {where} ({error}). Its times and the size of its weights "
            "are rough estimates from its config; `coda calibrate` measures them."
        ]
    layers = int(model.text_config.get("num_hidden_layers", 1))
    # A draft model has one layer.
    weights_bytes *= 1 + bool(drafts) / layers
    sized = (*flags, "--kv-cache-dtype", _KV_FLAGS[kv_dtype], *_speculation_flags("EAGLE", drafts))
    deployment = Deployment(model.config, sized, *gpu[2:], weights_bytes)
    pools, caveats = _pools_of(model, deployment, tables, where)
    notes += caveats
    sheet = accelerator_speed(gpu.name.upper().replace("_", " "))
    timing: TabledTiming | MeasuredTiming = _estimated(pools.shape, sheet, accept_length)
    if tables is not None:
        # Look up again, for the attention back end that SGLang chose while sizing the pools.
        tables = nvidia.look_up(model, gpu, tp_size, kv_dtype, drafts, pools.backend.name)
        own_tokens = model.text_config.get("index_topk") or 1
        timing = tables.timing(accept_length, pools.attention_layers, own_tokens)
    if drafts:
        notes.append(f"Speculation is taken to accept {accept_length:g} tokens at every step.")
    if drafts and not model.has_draft_layers:
        notes.append(f"This model has no draft layers. Name an EAGLE3 one for {DRAFT_PLACEHOLDER}.")
    is_mla, dcp_tokens = "kv_lora_rank" in model.text_config, 0
    if is_mla and tp_size > 1:
        with contextlib.suppress(CannotSize):
            sharded = deployment._replace(flags=(*sized, "--dcp-size", str(tp_size)))
            dcp_tokens = size_pools(sharded).device_tokens
    return Node(
        hardware=Hardware(
            timing=timing,
            backend=pools.backend,
            layers=layers,
            shape=pools.shape,
            data_sheet=sheet,
            stored_shares=1 if is_mla else tp_size,
        ),
        defaults={
            "gpu": gpu.name,
            "model": model.name,
            "tp_size": tp_size,
            "kv_dtype": pools.kv_dtype,
            "accept_length": accept_length,
            "device_tokens": pools.device_tokens,
            # SGLang's default ratio.
            "host_tokens": 2 * pools.device_tokens,
            "state_slots": pools.state_slots,
            "max_running": pools.max_running,
            "page_tokens": pools.page_tokens,
            "chunk_tokens": pools.chunk_tokens,
            "restore_gb_per_s": sheet.host_link_gb_per_s,
        },
        context_tokens=pools.context_tokens,
        dcp_device_tokens=dcp_tokens,
        takes_host_size=pools.backend.name != "dsv4",
        notes=tuple(notes),
        flags=("--model-path", model.name, *flags, *_model_flags(model, pools, drafts)),
    )


def _pools_of(
    model: Model, deployment: Deployment, tables: nvidia.Tables | None, where: str
) -> tuple[Pools, list[str]]:
    """Returns the pools, and notes on them. A config that SGLang rejects is sized as a Llama."""
    too_large = CommandError(f"{where} leaves too little memory for KV; raise --tp-size")
    if deployment.weights_bytes >= deployment.free_bytes:
        raise too_large
    try:
        return size_pools(deployment), []
    except CannotSize as error:
        if "memory" in (cause := str(error)):
            raise too_large from None
    try:
        pools = size_pools(deployment._replace(config=model.as_plain_config))
    except CannotSize as error:
        raise CommandError(f"SGLang cannot size the cache of {where}: {error}") from None
    if tables is not None and tables.token_bytes:
        kv_bytes = pools.device_tokens * pools.shape.kv_bytes_per_token
        shape = replace(pools.shape, kv_bytes_per_token=tables.token_bytes)
        pools = pools._replace(device_tokens=int(kv_bytes / tables.token_bytes), shape=shape)
    return pools, [f"The pool is an estimate, since SGLang could not size it here: {cause}."]


def _model_flags(model: Model, pools: Pools, drafts: int) -> list[str]:
    flags = ["--kv-cache-dtype", _KV_FLAGS[pools.kv_dtype], *pools.memory_flags]
    flags += ["--trust-remote-code"] * ("auto_map" in model.config)
    if not drafts:
        return flags
    flags += ["--max-running-requests", str(pools.max_running)]
    if model.has_draft_layers:
        return flags + _speculation_flags("EAGLE", drafts)
    draft = "--speculative-draft-model-path", DRAFT_PLACEHOLDER
    return [*flags, *_speculation_flags("EAGLE3", drafts), *draft]


def _speculation_flags(algorithm: str, drafts: int) -> list[str]:
    flags = ["--speculative-algorithm", algorithm, "--speculative-num-steps", str(drafts)]
    flags += ["--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", str(drafts + 1)]
    return flags if drafts else []


def _estimated(shape: ModelShape, sheet: DeviceSpeed, accept_length: float) -> MeasuredTiming:
    """Estimates timings from a data sheet. Speculation counts as higher memory bandwidth."""
    drafting = replace(sheet, memory_tb_per_s=sheet.memory_tb_per_s * accept_length)
    return MeasuredTiming(estimate_cost_model(shape, sheet), estimate_decode_cost(shape, drafting))
