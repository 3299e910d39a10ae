"""Makes SGLang's admission loop follow a plan.

SGLang's own adder still decides whether a request fits, and does all allocation. But when a
request does not fit, the loop goes on to the next, unless room is being made for an overdue one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from coda_sglang.engine import compat
from coda_sglang.engine.compat import AddReqResult
from coda_sglang.engine.contract import Adder, Batch, Request, Scheduler
from coda_sglang.engine.scheduler.cache import CacheReader
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.admission.plan import (
    Plan,
    Room,
    Situation,
    has_memory,
    has_reservation,
    needs_as_much_memory,
)

# A member of SGLang's `AddReqResult`, or `_ASK_SGLANG`.
Result = object
_ASK_SGLANG = object()


def budget_of(scheduler: Scheduler, running: Batch) -> tuple[Room, int | None]:
    """Returns a pass's KV budget and chunk budget, which only SGLang's adder computes."""
    adder: Adder = compat.Adder(
        scheduler.page_size,
        scheduler.tree_cache,
        scheduler.token_to_kv_pool_allocator,
        running,
        scheduler.new_token_ratio_tracker.current,
        scheduler.max_prefill_tokens,
        scheduler.chunked_prefill_size,
        len(running.reqs) * scheduler.is_mixed_chunk,
    )
    return Room(adder.rem_total_tokens, adder.cur_rem_tokens), adder.rem_chunk_tokens


def without_adapter(
    scheduler: Scheduler, running: Iterable[Request], waiting: Mapping[Ticket, Request]
) -> set[Ticket]:
    """Returns the waiting requests whose LoRA adapter cannot be loaded beside those in use."""
    if not scheduler.enable_lora:
        return set()
    in_use = {req.lora_id for req in running}
    can_load = scheduler.tp_worker.model_runner.lora_manager.validate_lora_batch
    return {
        ticket
        for ticket, req in waiting.items()
        if req.lora_id not in in_use and not can_load(in_use | {req.lora_id})
    }


class Attempt:
    """Tracks a plan's picks while SGLang's admission loop tries each of them."""

    def __init__(
        self,
        scheduler: Scheduler,
        cache: CacheReader,
        situation: Situation,
        picks: Mapping[Request, Ticket],
        plan: Plan[Ticket],
    ) -> None:
        self._scheduler, self._cache, self._situation = scheduler, cache, situation
        self.plan = plan
        # The picks that SGLang had no memory for.
        self.refused: list[Ticket] = []
        self._picks = picks
        self._untried = dict(picks)
        self._unsettled = set(picks)

    @property
    def is_settled(self) -> bool:
        """Whether every pick was refused for memory, so that trying again would be useless."""
        return not self._unsettled

    def is_untried(self, req: Request) -> bool:
        return req in self._untried

    def may_fit_another(self, adder: Adder) -> bool:
        if self._situation.is_idle and not adder.can_run_list:
            return bool(self._untried)
        room = Room(adder.rem_total_tokens, adder.cur_rem_tokens)
        return any(
            req in self._unsettled and has_memory(ticket, room)
            for req, ticket in self._untried.items()
        )

    def before_asking(self, adder: Adder, req: Request, has_chunked_req: bool) -> Result:
        if req not in self._untried:
            # The picks are first in the queue, so SGLang has tried or skipped all of them.
            return AddReqResult.OTHER
        ticket = self._untried.pop(req)
        if self._shares_a_prefill(adder, req):
            return self._pass_over(req)
        if (has_chunked_req or adder.new_chunked_req is not None) and _needs_chunks(adder, req):
            is_overdue = self._situation.order.is_overdue(ticket, self._situation.now_ms)
            return AddReqResult.OTHER if is_overdue else self._pass_over(req)
        return _ASK_SGLANG

    def after_refusal(self, adder: Adder, req: Request, result: Result) -> Result:
        if result is not AddReqResult.NO_TOKEN:
            return result
        if self._has_whole_pool(adder):
            # SGLang 1.0 queues a request within a page or two of the pool's size for ever.
            result = self._pass_over(req)
            req.set_finish_with_abort(
                f"The prompt and its reply exceed the KV pool of {self._cache.device_tokens} "
                "tokens. Shorten the prompt, or ask for fewer new tokens."
            )
            return result
        refused = self._picks[req]
        self.refused.append(refused)
        if has_reservation(self._situation, refused):
            # The loop ends here. The next plan decides which requests may still overtake this one.
            return AddReqResult.OTHER
        # A refusal takes SGLang longer than an admission, so picks at least as large are skipped.
        no_smaller = {r: t for r, t in self._untried.items() if needs_as_much_memory(t, refused)}
        self.refused += no_smaller.values()
        self._unsettled -= {req, *no_smaller}
        return self._pass_over(req)

    def _has_whole_pool(self, adder: Adder) -> bool:
        is_alone = self._situation.is_idle and not adder.can_run_list
        is_free = not self._cache.fingerprint().locked_tokens
        return is_alone and is_free and adder.rem_total_tokens >= self._cache.device_tokens

    def _shares_a_prefill(self, adder: Adder, req: Request) -> bool:
        # With overlap scheduling, a prefill joins the running batch before its KV is cached.
        unpublished = (leader for leader in adder.running_batch.reqs if not leader.output_ids)
        leaders = (*adder.can_run_list, *unpublished)
        return any(self._cache.will_cache_prefix(leader, req) for leader in leaders)

    def _pass_over(self, req: Request) -> Result:
        compat.drop_match(self._scheduler, req)
        return AddReqResult.CONTINUE


def _needs_chunks(adder: Adder, req: Request) -> bool:
    uncached = len(req.full_untruncated_fill_ids) - req.prefix_len - req.host_hit_length
    limit = adder.rem_chunk_tokens
    return limit is not None and adder.ceil_paged_tokens(uncached) > limit


class PlannedAdder(compat.Adder):
    """SGLang constructs this, so each pass sets class attributes. No attempt means no prefill."""

    attempt: Attempt | None = None
    guarded: Callable[..., object]

    def add_chunked_req(self, req: Request, *args: object) -> object:
        if self.attempt is None or self.attempt.plan.holds_chunk:
            return req
        self.chunked_req_limit = self.attempt.plan.chunk_limit
        return super().add_chunked_req(req, *args)

    def preempt_to_schedule(self, req: Request, *args: object) -> bool:
        is_picked = self.attempt is not None and self.attempt.is_untried(req)
        return bool(is_picked and super().preempt_to_schedule(req, *args))

    def budget_state(self) -> Result:
        # OTHER ends the loop before it matches the rest of the queue. NO_TOKEN would also
        # shut admission until a running request ends.
        has_budget = self.attempt and super().budget_state() is AddReqResult.CONTINUE
        goes_on = has_budget and self.guarded(Attempt.may_fit_another, self.attempt, self)
        return AddReqResult.CONTINUE if goes_on else AddReqResult.OTHER

    def add_one_req(
        self, req: Request, has_chunked_req: bool, truncation_align_size: int | None
    ) -> Result:
        result = self.guarded(Attempt.before_asking, self.attempt, self, req, has_chunked_req)
        if result is _ASK_SGLANG:
            result = super().add_one_req(req, has_chunked_req, truncation_align_size)
            if self.can_run_list and self.can_run_list[-1] is req:
                return self.budget_state()
            result = self.guarded(Attempt.after_refusal, self.attempt, self, req, result)
        return AddReqResult.OTHER if result is None else result
