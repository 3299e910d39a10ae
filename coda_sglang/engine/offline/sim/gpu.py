"""Stands in for the model: writes scripted replies, and moves a virtual clock on."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from coda_sglang.engine.offline.sim.embedded import END_TOKEN
from coda_sglang.engine.offline.sim.setup import Setup
from coda_sglang.engine.offline.sim.timing import decode_step_ms
from coda_sglang.policy.attention.cohorts import COHORT, Planner

_REPLY_TOKEN = 20


@dataclass
class VirtualClock:
    now_s: float = 0.0


@dataclass
class SimulatedGpu:
    setup: Setup
    clock: VirtualClock
    # How many tokens each request will write. The scheduler learns it only from the last.
    reply_lengths: dict[str, int] = field(default_factory=dict)
    histories: set[str] = field(default_factory=set)
    last_batch: Any = None
    _real_step_s: float = 0.0
    _steps_paid_ahead: int = 0

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self.setup.coda_config.attention, supported=[COHORT])

    def forward(self, batch: Any) -> list[int]:
        self.last_batch = batch
        if batch.forward_mode.is_decode():
            self._decode(batch)
        else:
            self._prefill(batch)
        return [
            END_TOKEN if len(req.output_ids) + 1 >= self.reply_lengths[req.rid] else _REPLY_TOKEN
            for req in batch.reqs
        ]

    def decode_until(self, arrival_s: float) -> None:
        """Spend part of the coming decode step now, if a request arrives in the middle of it.

        In fast mode one step stands for several, and a newcomer would wait for them all.
        """
        steps = math.ceil((arrival_s - self.clock.now_s) / self._real_step_s)
        if 0 < steps < self.setup.token_weight - self._steps_paid_ahead:
            self._steps_paid_ahead += steps
            self.clock.now_s += steps * self._real_step_s

    def _decode(self, batch: Any) -> None:
        weight = self.setup.token_weight
        contexts = [length * weight for length in batch.seq_lens_cpu.tolist()]
        step_ms = decode_step_ms(
            self.setup.hardware.timing.decode_ms(contexts),
            contexts,
            self._planner.plan(contexts),
            penalize_mix=self.setup.system.mix_penalty == "paper",
        )
        self._real_step_s = step_ms / 1e3
        self.clock.now_s += (weight - self._steps_paid_ahead) * self._real_step_s
        self._steps_paid_ahead = 0

    def _prefill(self, batch: Any) -> None:
        weight, hardware = self.setup.token_weight, self.setup.hardware
        timed = [place for place, req in enumerate(batch.reqs) if req.rid not in self.histories]
        compute_ms = hardware.timing.prefill_ms(
            [batch.extend_lens[place] * weight for place in timed],
            [batch.prefix_lens[place] * weight for place in timed],
        )
        if replies := batch.forward_mode.is_mixed() and len(batch.decoding_reqs):
            # The weights are read once for both, but each reply's KV must be read too.
            decode_ms = hardware.timing.decode_ms
            compute_ms += decode_ms(batch.prefix_lens[-replies:]) - decode_ms([1] * replies)
        restore_ms = 0.0
        if batch.hicache_consumer_index >= 0:
            tokens = batch.tree_cache.cache_controller.ack_load_queue[-1].num_tokens * weight
            size = tokens * hardware.shape.kv_bytes_per_token
            restore_ms = size / self.setup.system.restore_gb_per_s / 1e6
        # HiCache restores each layer while the one before it computes.
        shorter, longer = sorted((compute_ms, restore_ms))
        self.clock.now_s += (longer + shorter / hardware.layers) / 1e3
