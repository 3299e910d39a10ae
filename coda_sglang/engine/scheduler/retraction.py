"""Sends a request that has started back to the queue, by SGLang's own retraction."""

from __future__ import annotations

from coda_sglang.engine import compat
from coda_sglang.engine.contract import Batch, Request, Scheduler
from coda_sglang.engine.startup.modes import side_of


def can_pause(req: Request) -> bool:
    return req.beam_group is None and compat.can_resume(req)


def pause(scheduler: Scheduler, running: Batch, req: Request) -> None:
    compat.retract(scheduler, running, req)
    running.filter_batch(keep_indices=[n for n, r in enumerate(running.reqs) if r is not req])
    scheduler._add_request_to_queue(req, is_retracted=True)


def can_set_aside(scheduler: Scheduler, chunked: Request, last_set_aside_tokens: int) -> bool:
    """Whether a chunked prefill could be requeued, and later resume from the cache.

    It must have advanced since it was last set aside, so that new arrivals cannot starve it.
    """
    reusable = chunked._compute_max_prefix_len(len(chunked.full_untruncated_fill_ids))
    is_worth_keeping = last_set_aside_tokens < chunked.prefix_len <= reusable
    # A prefill server has begun to send its KV, and cannot take that back.
    has_cache = not (scheduler.tree_cache.disable or side_of(scheduler.server_args))
    return is_worth_keeping and has_cache and can_pause(chunked)


def set_aside(scheduler: Scheduler, chunked: Request) -> None:
    compat.retract_chunked(scheduler, chunked)
    scheduler._add_request_to_queue(chunked, is_retracted=True)
