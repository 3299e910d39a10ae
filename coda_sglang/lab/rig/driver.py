"""Makes SGLang's scheduler build a batch of a given shape, without computing its context's KV.

The KV pool is filled with noise once. The forward passes that lead up to the batch are skipped, so
a context of any length costs only its bookkeeping.
"""

from __future__ import annotations

import itertools
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult

from coda_sglang.engine.attention.selector import selector_of
from coda_sglang.engine.scheduler.clock import is_group_leader
from coda_sglang.lab.in_process import greedy_request, replace_sockets
from coda_sglang.lab.rig.stopwatch import Stopwatch

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner


# Special tokens tend to sit at either end of a vocabulary.
_PLAIN_TOKENS = 0.1, 0.9
_NEVER = 1 << 30
_MOST_STALLS = 10_000

# Takes a batch and its real forward pass. Returns that pass's result, or None to skip the pass.
Visitor = Callable[[Any, Callable[[], Any]], Any]


class Driver:
    def __init__(self, scheduler: Scheduler, event_loop: Callable[[Scheduler], None]) -> None:
        self.scheduler = scheduler
        self.runner = scheduler.tp_worker.model_runner
        self.timed = Stopwatch(self.runner.device)
        self._event_loop = event_loop
        self._inbox: list[object] = []
        self._ids = itertools.count()
        # Seeded, because every rank must build the same batches.
        self._random = np.random.default_rng(0)
        self._visit: Visitor = skip
        self._real_forward = scheduler.tp_worker.forward_batch_generation
        scheduler.tp_worker.forward_batch_generation = self._forward
        replace_sockets(self._receive, lambda *_, **__: None)
        if scheduler.enable_hierarchical_cache:
            # This KV is noise, which must never reach a store that servers read.
            scheduler.tree_cache.write_through_threshold = _NEVER
            scheduler.tree_cache.enable_storage = scheduler.enable_hicache_storage = False
        if selector_of(scheduler).supported:
            fill_with_noise(self.runner)

    def tokens(self, count: int) -> array[int]:
        low, high = (int(share * self.scheduler.model_config.vocab_size) for share in _PLAIN_TOKENS)
        tokens = self._random.integers(low, high, count, dtype=np.int64)
        # Each prompt gets a different first token, so that the cache matches nothing by chance.
        tokens[:1] = low + next(self._ids) % (high - low)
        return array("q", tokens.tobytes())

    def run(self, prompts: Sequence[array[int]], new_tokens: int, visit: Visitor) -> None:
        """Runs the prompts to completion. They join the batch in this order."""
        scheduler, pending, stalls = self.scheduler, deque(prompts), 0
        self._visit = visit
        while pending or not scheduler.is_fully_idle():
            # SGLang prefers prefill to decode, so no request decodes until the last has joined.
            if pending and not len(scheduler.waiting_queue) and scheduler.chunked_req is None:
                rid = f"calibrate-{next(self._ids):09d}"
                self._inbox = [greedy_request(rid, pending.popleft(), new_tokens, ignore_eos=True)]
            scheduler.gracefully_exit = False
            self._event_loop(scheduler)
            scheduler.gracefully_exit = False
            stalls += scheduler.last_batch is None
            if stalls > _MOST_STALLS:
                raise RuntimeError("SGLang does not schedule the requests to be measured")

    def _receive(self, _receiver: object) -> list[object] | None:
        # The loop receives once an iteration, and this flag ends it before the next iteration.
        self.scheduler.gracefully_exit = True
        received, self._inbox = self._inbox, []
        # Attention DP groups step together, so each group's leader gets the same requests.
        return received if is_group_leader() else None

    def _forward(self, batch: ScheduleBatch, **options: object) -> object:
        result = self._visit(batch, lambda: self._real_forward(batch, **options))
        if result is not None:
            return result
        return GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None),
            next_token_ids=torch.tensor(self.tokens(len(batch.reqs)), device=self.runner.device),
        )


def fill_with_noise(runner: ModelRunner) -> None:
    """Fills the KV pool with random values, so that a faulty attention path gives a wrong output.

    It stops at the pool's size. A pool that is sized after its graphs are captured has further rows
    with no memory behind them.
    """
    pool = runner.token_to_kv_pool
    for buffer in (*pool.k_buffer, *pool.v_buffer):
        buffer[: runner.max_total_num_tokens + pool.page_size].normal_()


def skip(_batch: ScheduleBatch, _forward: Callable[[], object]) -> None:
    return None
