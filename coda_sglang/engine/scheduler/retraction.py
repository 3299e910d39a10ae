"""Sends a request that has started back to the queue, by SGLang's own retraction."""

from __future__ import annotations

from coda_sglang.engine import compat
from coda_sglang.engine.contract import Batch, Request, Scheduler
from coda_sglang.policy.admission.candidate import Standing


def can_pause(req: Request) -> bool:
    return req.beam_group is None and compat.can_resume(req)


def pause(scheduler: Scheduler, running: Batch, req: Request, now_ms: float) -> None:
    compat.retract(scheduler, running, req)
    running.filter_batch(keep_indices=[n for n, r in enumerate(running.reqs) if r is not req])
    # It has had its turn, and waits for the next like a new request.
    req.coda.ready_ms, req.coda.standing, req.coda.was_paused = now_ms, Standing.READY, True
    scheduler._add_request_to_queue(req, is_retracted=True)


def can_set_aside(scheduler: Scheduler, chunked: Request) -> bool:
    """Whether a half-done prefill would go on from the cache.

    It must have come further than the last time, so that it ends whoever else comes.
    """
    reusable = chunked._compute_max_prefix_len(len(chunked.full_untruncated_fill_ids))
    is_worth_keeping = chunked.coda.set_aside_tokens < chunked.prefix_len <= reusable
    return is_worth_keeping and not scheduler.tree_cache.disable and can_pause(chunked)


def set_aside(scheduler: Scheduler, chunked: Request) -> bool:
    """False while its last chunk is still on the device, as under overlap scheduling."""
    if compat.has_chunk_in_flight(chunked):
        return False
    chunked.coda.set_aside_tokens = chunked.prefix_len
    compat.retract_chunked(scheduler, chunked)
    scheduler._add_request_to_queue(chunked, is_retracted=True)
    return True
