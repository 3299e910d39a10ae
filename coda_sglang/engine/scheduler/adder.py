"""Makes SGLang's admission loop follow Coda's plan.

SGLang's own adder still decides whether a request fits, and does all allocation. What changes is
that a refusal ends the pass only where the W_max guard demands it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from coda_sglang.engine import compat
from coda_sglang.engine.compat import AddReqResult
from coda_sglang.engine.scheduler.prices import Admission, Plan

_ASK = object()


def adder_class_for(scheduler: Any) -> type:
    """SGLang asks for a class, and does not hand the scheduler to its constructor."""
    return type("CodaAdder", (_PlannedAdder,), {"_scheduler": scheduler})


class _PlannedAdder(compat.Adder):
    """Coda's part of each method is guarded. After a fault the pass admits nobody more."""

    _scheduler: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._admission: Admission = self._scheduler.coda.admission
        self._is_idle = self._scheduler.chunked_req is None and self.running_batch.is_empty()
        self._guarded = self._scheduler.coda_supervisor.call
        self._plan = Plan([])
        # Ordered like the plan; a dict for its quick removal.
        self._untried: dict[Any, None] = {}
        self._guarded(self._make_plan)

    def add_chunked_req(self, req: Any, *args: Any) -> Any:
        self.chunked_req_limit = self._plan.chunk_limit
        return super().add_chunked_req(req, *args)

    def budget_state(self) -> Any:
        # OTHER ends the loop before it matches the rest of the queue. NO_TOKEN would also
        # shut admission until a running request ends.
        if super().budget_state() is AddReqResult.CONTINUE and self._guarded(
            self._has_hopeful_pick
        ):
            return AddReqResult.CONTINUE
        return AddReqResult.OTHER

    def add_one_req(self, req: Any, has_chunked_req: bool, truncation_align_size: Any) -> Any:
        result = self._guarded(self._before_asking, req, has_chunked_req)
        if result is _ASK:
            result = super().add_one_req(req, has_chunked_req, truncation_align_size)
            if self.can_run_list and self.can_run_list[-1] is req:
                return self.budget_state()
            result = self._guarded(self._after_refusal, req, result)
        return AddReqResult.OTHER if result is None else result

    def _make_plan(self) -> None:
        """Only the adder knows the memory budget, so it is not done sooner."""
        scheduler, waiting = self._scheduler, self._scheduler.waiting_queue
        self._plan = scheduler.coda.plan(
            scheduler.chunked_req, self, self._adapter_test(), is_idle=self._is_idle
        )
        self._untried = dict.fromkeys(self._plan.picks)
        if self._untried:
            rest = [req for req in waiting if req not in self._untried]
            compat.reorder(waiting, self._plan.picks + rest)
        # SGLang's loop passes over a request that is loading without asking the adder.
        cache = self._admission.cache
        if cache.storage_loads and any(map(cache.is_loading, self._untried)):
            self._admission.must_retry = True

    def _adapter_test(self) -> Callable[[Any], bool]:
        """Likewise over one whose LoRA adapter has no place beside those in use."""
        scheduler = self._scheduler
        if not scheduler.enable_lora:
            return lambda _: True
        running = (*self.running_batch.reqs, scheduler.chunked_req)
        in_use = {req.lora_id for req in running if req is not None}
        can_load = scheduler.tp_worker.model_runner.lora_manager.validate_lora_batch
        return lambda req: req.lora_id in in_use or can_load(in_use | {req.lora_id})

    def _before_asking(self, req: Any, has_chunked_req: bool) -> Any:
        admission = self._admission
        if req not in self._untried:
            # The loop is past the picks, having put off some of them for its own reasons.
            admission.must_retry = True
            return AddReqResult.OTHER
        del self._untried[req]
        if self._shares_a_prefill(req):
            admission.must_retry = True
            return self._pass_over(req)
        if (has_chunked_req or self.new_chunked_req is not None) and self._needs_chunks(req):
            if admission.policy.is_overdue(req.coda, admission.clock.now_ms):
                return AddReqResult.OTHER
            return self._pass_over(req)
        return _ASK

    def _after_refusal(self, req: Any, result: Any) -> Any:
        admission = self._admission
        if result is AddReqResult.NO_TOKEN:
            if self._has_whole_pool():
                return self._refuse(req)
            req.coda.refused_ms = admission.clock.now_ms
            if admission.makes_room_for(req.coda):
                # The next plan knows that it does not fit, and who may still pass it.
                admission.must_retry = True
                return AddReqResult.OTHER
            return self._pass_over(req)
        admission.must_retry = True
        return result

    def _has_hopeful_pick(self) -> bool:
        if self._is_idle and not self.can_run_list:
            return bool(self._untried)
        room_total, room_now = self.rem_total_tokens, self.cur_rem_tokens
        return any(req.coda.may_fit(room_total, room_now) for req in self._untried)

    def _has_whole_pool(self) -> bool:
        cache = self._admission.cache
        is_alone = self._is_idle and not self.can_run_list and not cache.fingerprint().locked_tokens
        return bool(is_alone and self.rem_total_tokens >= cache.device_tokens)

    def _refuse(self, req: Any) -> Any:
        """SGLang 1.0 queues a request within a page or two of the pool's size for ever."""
        result = self._pass_over(req)
        req.set_finish_with_abort(
            f"The prompt and its reply exceed the KV pool of {self._admission.cache.device_tokens} "
            "tokens. Shorten the prompt, or ask for fewer new tokens."
        )
        req.coda.cache_version, self._admission.must_retry = -1, True
        return result

    def _needs_chunks(self, req: Any) -> bool:
        uncached = len(req.full_untruncated_fill_ids) - req.prefix_len - req.host_hit_length
        limit = self.rem_chunk_tokens
        return limit is not None and self.ceil_paged_tokens(uncached) > limit

    def _shares_a_prefill(self, req: Any) -> bool:
        # With overlap scheduling, a prefill joins the running batch before its KV is cached.
        unpublished = (leader for leader in self.running_batch.reqs if not leader.output_ids)
        return any(
            self._admission.cache.will_cache_prefix(leader, req)
            for leader in (*self.can_run_list, *unpublished)
        )

    def _pass_over(self, req: Any) -> Any:
        compat.drop_match(self._scheduler, req)
        return AddReqResult.CONTINUE
