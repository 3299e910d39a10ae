"""Makes SGLang's admission loop follow Coda's plan.

SGLang's own adder still decides whether a request fits, and does all allocation. What changes is
that a refusal ends the pass only where the W_max guard demands it.
"""

from __future__ import annotations

from typing import Any

from coda_sglang.engine import compat
from coda_sglang.engine.admission import Admission, Plan
from coda_sglang.engine.compat import AddReqResult


def adder_class_for(scheduler: Any) -> type:
    """SGLang asks for a class, and does not hand the scheduler to its constructor."""
    return type("CodaAdder", (_PlannedAdder,), {"_scheduler": scheduler})


class _PlannedAdder(compat.Adder):
    _scheduler: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Plans the pass. Only the adder knows the memory budget, so it is not done sooner."""
        super().__init__(*args, **kwargs)
        scheduler = self._scheduler
        self._admission: Admission = scheduler.coda.admission
        chunked, waiting = scheduler.chunked_req, scheduler.waiting_queue
        self._is_idle = chunked is None and self.running_batch.is_empty()
        self._guarded = scheduler.coda_supervisor.call
        # After a fault this pass admits nobody, and the next is SGLang's own.
        plan = self._guarded(scheduler.coda.plan, chunked, self, is_idle=self._is_idle)
        self._plan = plan or Plan([])
        # Ordered like the plan; a dict for its quick removal.
        self._untried = dict.fromkeys(self._plan.picks)
        if self._untried:
            rest = [req for req in waiting if req not in self._untried]
            compat.reorder(waiting, self._plan.picks + rest)
        # SGLang's loop passes over a request that is loading without asking the adder.
        cache = self._admission.cache
        if cache.storage_loads and any(map(cache.is_loading, self._untried)):
            self._admission.must_retry = True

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
        if req not in self._untried:
            # The loop is past the picks, having put off some of them for its own reasons.
            self._admission.must_retry = True
            return AddReqResult.OTHER
        del self._untried[req]
        admission, now_ms = self._admission, self._admission.clock.now_ms

        if self._guarded(self._shares_a_prefill, req):
            admission.must_retry = True
            return self._pass_over(req)
        if (has_chunked_req or self.new_chunked_req is not None) and self._needs_chunks(req):
            if admission.policy.is_overdue(req.coda, now_ms):
                return AddReqResult.OTHER
            return self._pass_over(req)

        admitted_before = len(self.can_run_list)
        result = super().add_one_req(req, has_chunked_req, truncation_align_size)
        if len(self.can_run_list) > admitted_before:
            return self.budget_state()
        if result is AddReqResult.NO_TOKEN:
            if self._has_whole_pool():
                return self._refuse(req)
            req.coda.refused_ms = now_ms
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
        return bool(self.ceil_paged_tokens(uncached) > self.rem_chunk_tokens)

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
