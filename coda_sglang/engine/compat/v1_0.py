"""SGLang 1.0."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.managers.scheduler_components import prefill_admission
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.model_executor import pool_configurator as pools

from coda_sglang.engine.contract import Batch, Cache, Queue, Ranker, Request, Scheduler

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner


AddReqResult: Any = prefill_admission.AddReqResult
Adder: Any = prefill_admission.PrefillAdder

# Of the contract, what only the other line has.
LACKS = {
    "Request.inflight_middle_chunks",
    "Batch.release_req",
    "Scheduler.policy",
    "Scheduler.result_queue",
    "Scheduler._release_aborted_request",
    "Scheduler.send_abort_output",
}


def check_model(scheduler: Scheduler) -> None:
    """Refuse a model whose cache Coda cannot drive on this line. Here there is none."""


def ranker_of(scheduler: Scheduler) -> Ranker:
    """Its `calc_priority` takes the waiting queue, and may return it in another order."""
    return scheduler.schedule_planner


def set_ranker(scheduler: Scheduler, ranker: Ranker) -> None:
    scheduler.schedule_planner = ranker


def waiting_in(scheduler: Scheduler) -> Collection[Request]:
    """The requests that have yet to start. On split servers, most wait in queues of their own."""
    if (prefill := scheduler.disagg_prefill_bootstrap_queue) is not None:
        return [*scheduler.waiting_queue, *prefill.queue, *prefill.room_waiters]
    if (decode := scheduler.disagg_decode_prealloc_queue) is not None:
        return [entry.req for entry in decode.queue.items() if not entry.is_rebootstrap]
    return scheduler.waiting_queue


def has_just_queued(scheduler: Scheduler, req: Request) -> bool:
    """SGLang may have refused it instead. A decode server resumes retracted replies by itself."""
    is_resumed = scheduler.disagg_decode_prealloc_queue is not None and req.is_retracted
    return req.owner_list is not None and not is_resumed


def refuse(scheduler: Scheduler, req: Request, message: str) -> None:
    """Ends a waiting request with HTTP 503. `abort_request` would end all with its id as prefix."""
    scheduler._abort_unavailable(req, message=message)


def has_ended(req: Request) -> bool:
    """True as soon as an abort is requested. A request that ends in a queue just leaves it."""
    return bool(req.finished() or req.to_finish or req.owner_list is None)


def released_among(scheduler: Scheduler, reqs: Iterable[Request]) -> list[Request]:
    """Returns the requests that SGLang has freed, and whose KV it has cached."""
    return [req for req in reqs if req.finished() or req.owner_list is None]


def micro_batches(scheduler: Scheduler) -> list[Batch]:
    """A pipeline's running batches. `running_batch` is the one that is being scheduled."""
    return getattr(scheduler, "running_mbs", [])


def reorder(waiting_queue: Queue, reqs: list[Request]) -> None:
    waiting_queue.reorder(reqs)


def drop_match(scheduler: Scheduler, req: Request) -> None:
    """Undo what the admission loop's match staged for a request that stays queued."""
    scheduler._drop_unadmitted_match(req)


def cache_key(req: Request, tokens: array[int]) -> RadixKey:
    """With images, the tokens alone do not name a request's KV."""
    return RadixKey.from_req(req, tokens)


def user_salt(req: Request) -> str | None:
    """The cache salt as the client sent it. SGLang may derive another from the images."""
    return req._user_cache_salt


def staged_tokens(tree_cache: Cache, req: Request) -> int:
    """The end of a finished storage load that `buffer_only` holds outside the tree."""
    return int(tree_cache.staged_storage_prefix_end(req.cache_request_handle))


def cache_bytes(runner: ModelRunner) -> tuple[float, float]:
    """On one rank: for each token of a request, and for the request whatever its length.

    These are the figures that SGLang sizes its pools by, a draft model's KV included. A pool's
    `mem_usage` is 0 for some, and counts a window's pool as if every token were in it.
    """
    sizes = pools.create_memory_pool_configurator(runner.kv_cache_configurator)
    per_token, per_window_token = _pool_bytes(sizes)
    recurrent = mambaish_config(runner.model_config)
    state = recurrent.mamba2_cache_params.mamba_cache_per_req if recurrent else 0
    return per_token, state + per_window_token * (runner.sliding_window_size or 0)


def _pool_bytes(sizes: Any) -> tuple[float, float]:
    if isinstance(sizes, pools.DSV4PoolConfigurator):
        is_window_fixed = sizes._unified or sizes.swa_cap_tokens is not None
        window_share = 0 if is_window_fixed else sizes.swa_ratio * sizes.bytes_per_swa_token
        return sizes.bytes_per_full_token - window_share, sizes.bytes_per_swa_token
    if isinstance(sizes, pools.HybridSWAPoolConfigurator) and sizes._full_layers_num:
        return sizes._full_cell_bytes(), sizes._swa_cell_bytes()
    return sizes._cell_size, 0


def can_resume(req: Request) -> bool:
    """Whether a request can be retracted, and go on after another prefill."""
    return bool(req.resumable_by_reprefill)


def retract(scheduler: Scheduler, batch: Batch, req: Request) -> None:
    """Frees a running request's memory as SGLang's preemption does."""
    scheduler.request_retirer.retract(req, evict_for_req_count=0, offload_kv=False)


def has_step_in_flight(scheduler: Scheduler) -> bool:
    """Whether a batch has been launched whose result has not been read."""
    return bool(len(scheduler.inflight_steps))


def has_chunk_in_flight(req: Request) -> bool:
    return bool(req.inflight_steps)


def retract_chunked(scheduler: Scheduler, req: Request) -> None:
    """The same for a half-done prefill. Queueing it again takes it off SGLang's list of those."""
    scheduler.request_retirer.retract(req, evict_for_req_count=0, offload_kv=False)
