"""Collectives between ranks. Every rank must call each one at the same point."""

from __future__ import annotations

import math

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_exec, get_parallel

from coda_sglang.engine.contract import Scheduler


def all_agree(scheduler: Scheduler, digest: int | None) -> bool:
    """Whether all ranks that share the queue have this digest. None stands for a fault."""
    if get_parallel().attn_tp_size == 1:
        return digest is not None
    # One reduction finds both the largest digest and the smallest.
    bounds = torch.tensor([1, 1] if digest is None else [digest, -digest], dtype=torch.int64)
    torch.distributed.all_reduce(
        bounds, torch.distributed.ReduceOp.MAX, scheduler.attn_tp_cpu_group
    )
    largest, least_negated = bounds.tolist()
    return bool(largest == -least_negated)


def least_of_other_groups(scheduler: Scheduler, value: float) -> float:
    """Returns the lowest `value` among the other groups of attention data parallelism."""
    parallel = get_parallel()
    values = torch.full([parallel.tp_size // parallel.attn_tp_size], math.inf, dtype=torch.float64)
    values[parallel.attn_dp_rank] = value
    torch.distributed.all_reduce(values, torch.distributed.ReduceOp.MIN, scheduler.tp_cpu_group)
    values[parallel.attn_dp_rank] = math.inf
    return float(values.min())


def pipeline_passes() -> int:
    """Returns the number of micro-batches in the pipeline, which is 1 without a pipeline."""
    parallel = get_parallel()
    return int(parallel.pp_size + parallel.pp_async_batch_depth) if parallel.pp_size > 1 else 1


def steps_with_other_groups() -> bool:
    """Whether attention groups learn of each other's prefills, and so all reach the same step.

    They do not where SGLang skips its all-gather, as under --dwdp-size. Under elastic expert
    parallelism, ranks come and go.
    """
    return bool(
        get_parallel().attn_dp_size > 1
        and not envs.SGLANG_SCHEDULER_SKIP_ALL_GATHER.get()
        and not get_exec().moe.elastic_ep_backend
    )
