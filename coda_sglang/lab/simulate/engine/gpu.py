"""Replaces the model's forward pass: returns scripted tokens, and advances a virtual clock."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property

from sglang.srt.managers.schedule_batch import ScheduleBatch

from coda_sglang.attention.cohorts import COHORT
from coda_sglang.lab.simulate.engine.embedded import END_TOKEN
from coda_sglang.lab.simulate.hardware.setup import Setup

_REPLY_TOKEN = 20


@dataclass
class VirtualClock:
    now_s: float = 0.0


@dataclass
class SimulatedGpu:
    """Runs batches one after another, while the scheduler prepares the next, as a real GPU does."""

    setup: Setup
    clock: VirtualClock
    # Reply lengths by request id. The scheduler learns a length only from the end token.
    reply_lengths: dict[str, int] = field(default_factory=dict)
    # The ids of requests whose prefill takes no time.
    histories: set[str] = field(default_factory=set)
    # The end times of batches whose results are still unread, and the time when the GPU is free.
    _ends_s: deque[float] = field(default_factory=deque)
    _free_s: float = 0.0
    # For the last batch: the time of one real decode step (0 for a prefill), and if a reply ended.
    _real_step_s: float = 0.0
    _ends_a_reply: bool = False
    _steps_run_ahead: int = 0

    @cached_property
    def _splits(self) -> bool:
        return self.setup.coda_config.attention == COHORT

    def forward(self, batch: ScheduleBatch) -> list[int]:
        # Use sequence lengths, since `output_ids` lag by a token under overlap scheduling.
        lengths = batch.seq_lens_cpu.tolist()
        tokens_left = [
            self.reply_lengths.get(req.rid, 0) - (length + 1 - len(req.origin_input_ids))
            for req, length in zip(batch.reqs, lengths, strict=True)
        ]
        self._free_s, self._real_step_s = max(self._free_s, self.clock.now_s), 0.0
        if batch.forward_mode.is_decode():
            self._decode(lengths, tokens_left)
        else:
            self._prefill(batch)
        self._ends_s.append(self._free_s)
        self._ends_a_reply = 0 in tokens_left
        return [_REPLY_TOKEN if left > 0 else END_TOKEN for left in tokens_left]

    def wait_for_result(self) -> None:
        self.clock.now_s = max(self.clock.now_s, self._ends_s.popleft())

    def wait_for_transfer(self, tokens: int) -> None:
        self._free_s = max(self._free_s, self.clock.now_s) + self._transfer_ms(tokens) / 1e3

    def skip_real_steps(self, arrival_s: float | None) -> None:
        """Advances the clock so that a new request waits for one real decode step at most.

        In fast mode a simulated step stands for several real ones. Only the last of those is left
        in flight. If a request arrives during the next simulated step, the real steps before its
        arrival are run now, and deducted from that step.
        """
        if not (step_s := self._real_step_s):
            return
        self.clock.now_s = max(self.clock.now_s, self._free_s - step_s)
        if arrival_s is not None and not self._ends_a_reply:
            steps = math.ceil((arrival_s - self.clock.now_s) / step_s)
            if 0 < steps < self.setup.token_weight - self._steps_run_ahead:
                self._steps_run_ahead += steps
                self.clock.now_s += steps * step_s
                self._free_s += steps * step_s

    def _decode(self, lengths: list[int], tokens_left: list[int]) -> None:
        """Under overlap scheduling, a reply that has ended stays in the batch for one real step."""
        first_step_s = self._real_step_s = self._step_s(lengths)
        continuing = [
            length for length, left in zip(lengths, tokens_left, strict=True) if left >= 0
        ]
        later_steps = self.setup.token_weight - 1 - self._steps_run_ahead if continuing else 0
        if later_steps and continuing != lengths:
            self._real_step_s = self._step_s(continuing)
        self._free_s += first_step_s + later_steps * self._real_step_s
        self._steps_run_ahead = 0

    def _transfer_ms(self, tokens: int) -> float:
        size = tokens * self.setup.token_weight * self.setup.hardware.shape.kv_bytes_per_token
        return size / self.setup.system.restore_gb_per_s / 1e6

    def _step_s(self, lengths: list[int]) -> float:
        contexts = [length * self.setup.token_weight for length in lengths]
        hardware = self.setup.hardware
        return hardware.backend.step_ms(hardware.timing.decode_ms, contexts, self._splits) / 1e3

    def _prefill(self, batch: ScheduleBatch) -> None:
        weight, hardware = self.setup.token_weight, self.setup.hardware
        timed = [place for place, req in enumerate(batch.reqs) if req.rid not in self.histories]
        compute_ms = hardware.timing.prefill_ms(
            [batch.extend_lens[place] * weight for place in timed],
            [batch.prefix_lens[place] * weight for place in timed],
        )
        if replies := batch.forward_mode.is_mixed() and len(batch.decoding_reqs):
            # A mixed batch reads the weights once, but also each decoding request's KV.
            decode_ms = hardware.timing.decode_ms
            compute_ms += decode_ms(batch.prefix_lens[-replies:]) - decode_ms([1] * replies)
        restore_ms = 0.0
        if batch.hicache_consumer_index >= 0:
            restored = batch.tree_cache.cache_controller.ack_load_queue[-1]
            restore_ms = self._transfer_ms(restored.num_tokens)
        # HiCache restores each layer while the one before it computes.
        shorter, longer = sorted((compute_ms, restore_ms))
        self._free_s += (longer + shorter / hardware.layers) / 1e3
