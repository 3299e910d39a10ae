"""SGLang 0.5. The functions are described in the module for 1.0."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterable
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, cast

from sglang.srt.managers import schedule_batch
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.schedule_policy import CLIP_MAX_NEW_TOKENS, AddReqResult, PrefillAdder
from sglang.srt.mem_cache.radix_cache import RadixKey

from coda_sglang.engine.contract import Batch, Cache, Ranker, Request, Scheduler
from coda_sglang.engine.versions import unsupported

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner


LACKS = {
    "Queue",
    "Ranker",
    "Retirer",
    *("Arrivals", "Reservations", "Receipts", "Wrapped", "Transfers", "Sender"),
    "Request.owner_list",
    "Scheduler.disagg_prefill_bootstrap_queue",
    "Scheduler.disagg_decode_prealloc_queue",
    "Scheduler.disagg_decode_transfer_queue",
    "Request.resumable_by_reprefill",
    "Request.inflight_steps",
    "Request._user_cache_salt",
    "Cache.staged_storage_prefix_end",
    "Scheduler.schedule_planner",
    "Scheduler.request_retirer",
    "Scheduler.inflight_steps",
    "Scheduler._drop_unadmitted_match",
    "Scheduler._abort_unavailable",
}


class Adder(PrefillAdder):
    """Adds two guards that 1.0 has, and that sharing a batch with a chunk depends on."""

    def add_chunked_req(self, req: Request) -> Any:
        unfinished = super().add_chunked_req(req)
        if unfinished is not None and self.chunked_req_limit is not None:
            # Riders must not take the memory that the rest of this request needs.
            rest = len(req.full_untruncated_fill_ids) - req.extend_end
            reply = min(req.sampling_params.max_new_tokens, CLIP_MAX_NEW_TOKENS)
            self.memory_budget.total_offset += self.ceil_paged_tokens(rest) + reply
        return unfinished

    def _select_prefill_admission(self, req: Request, **shape: Any) -> Any:
        # A rider whose restore fails falls back to a prefill, which may need chunks of its own.
        admission = super()._select_prefill_admission(req, **shape)
        if shape["has_chunked_req"] and getattr(admission, "is_chunked", False):
            return AddReqResult.OTHER
        return admission


def check_model(scheduler: Scheduler) -> None:
    # This line frees a matched state slot only when its loop stops at that request.
    if scheduler.is_hybrid_ssm:
        raise unsupported("Mamba-style models on SGLang 0.5", "Upgrade to SGLang 1.0")


def ranker_of(scheduler: Scheduler) -> Ranker:
    return scheduler.policy


def set_ranker(scheduler: Scheduler, ranker: Ranker) -> None:
    scheduler.policy = ranker


def waiting_in(scheduler: Scheduler) -> Collection[Request]:
    return scheduler.waiting_queue


def has_just_queued(scheduler: Scheduler, req: Request) -> bool:
    return bool(len(scheduler.waiting_queue)) and scheduler.waiting_queue[-1] is req


def refuse(scheduler: Scheduler, req: Request, message: str) -> None:
    reason = {"type": "abort", "status_code": HTTPStatus.SERVICE_UNAVAILABLE, "message": message}
    scheduler._release_aborted_request(req)
    cast(list[Request], scheduler.waiting_queue).remove(req)
    scheduler.send_abort_output(AbortReq(rid=req.rid, finished_reason=reason), req)


def has_ended(req: Request) -> bool:
    """For running requests only, since this release does not mark one that ends in the queue."""
    return bool(req.finished() or req.to_finish)


def released_among(scheduler: Scheduler, reqs: Iterable[Request]) -> list[Request]:
    batches = (scheduler.running_batch, scheduler.last_batch)
    live = {req for batch in batches if batch for req in batch.reqs if not req.finished()}
    live.update(scheduler.waiting_queue, filter(None, [scheduler.chunked_req]))
    return [req for req in reqs if req not in live]


def micro_batches(scheduler: Scheduler) -> list[Batch]:
    return []


def reorder(waiting_queue: list[Request], reqs: list[Request]) -> None:
    waiting_queue[:] = reqs


def drop_match(scheduler: Scheduler, req: Request) -> None:
    """A match stages something only for the models that `check_model` refuses."""


def cache_key(req: Request, tokens: array[int]) -> RadixKey:
    return RadixKey(tokens, req.extra_key, cache_salt=req.cache_salt)


def user_salt(req: Request) -> str | None:
    return req.cache_salt


def staged_tokens(tree_cache: Cache, req: Request) -> int:
    """This line does not say."""
    return 0


def cache_bytes(runner: ModelRunner) -> tuple[float, float]:
    return runner.token_to_kv_pool.mem_usage * 2**30 / runner.max_total_num_tokens, 0


def can_resume(req: Request) -> bool:
    return True


def retract(scheduler: Scheduler, batch: Batch, req: Request) -> None:
    batch.release_req(batch.reqs.index(req), 0)


def has_step_in_flight(scheduler: Scheduler) -> bool:
    return bool(getattr(scheduler, "result_queue", None))


def has_chunk_in_flight(req: Request) -> bool:
    return bool(req.inflight_middle_chunks)


def retract_chunked(scheduler: Scheduler, req: Request) -> None:
    schedule_batch.retract_all(
        reqs=[req],
        req_to_token_pool=scheduler.req_to_token_pool,
        token_to_kv_pool_allocator=scheduler.token_to_kv_pool_allocator,
        tree_cache=scheduler.tree_cache,
        hisparse_coordinator=scheduler.hisparse_coordinator,
        offload_kv=False,
    )
    scheduler.chunked_req = None
