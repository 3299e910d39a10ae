"""Builds SGLang's scheduler in this process, and runs its event loop one iteration at a time.

The sockets to the tokenizer and detokenizer, and the model's forward pass, are replaced.
"""

from __future__ import annotations

import tempfile
from array import array
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import sglang.srt.models.registry  # noqa: F401  Slow, so a fork server should have it.
import torch
from sglang.srt import environ
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.mem_cache.pool_host import mamba, mha
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_schedule

from coda_sglang.lab.in_process import (
    DUMMY_MODEL_KEYWORDS,
    dummy_scheduler,
    greedy_request,
    replace_sockets,
)

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch


VOCAB_SIZE = 2048
END_TOKEN = 2
FIXED_KEYWORDS = DUMMY_MODEL_KEYWORDS | {"model_path": None, "random_seed": 0}

# The smallest model that SGLang will build pools for. It is never run.
_PLACEHOLDER_MODEL = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": VOCAB_SIZE,
    "eos_token_id": END_TOKEN,
}
# These fields give the placeholder model a linear-attention layer too.
HYBRID_PLACEHOLDER: dict[str, object] = {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 1),
    **dict.fromkeys(("num_experts", "num_experts_per_tok"), 1),
    "linear_conv_kernel_dim": 4,
}


class EmbeddedScheduler:
    """`forward` is given each batch that SGLang builds, and returns a token for each request."""

    def __init__(
        self,
        forward: Callable[[ScheduleBatch], list[int]],
        context_length: int,
        model_fields: Mapping[str, object] = MappingProxyType({}),
        **server_keywords: object,
    ) -> None:
        self._forward = forward
        self._inbox: list[object] = []
        self._outbox: list[Any] = []
        self._in_flight: list[object] = []
        load_plugins()
        replace_sockets(self._receive, self._send)
        config = {**_PLACEHOLDER_MODEL, **model_fields, "max_position_embeddings": context_length}
        with tempfile.TemporaryDirectory() as folder, patch("tempfile.tempdir", folder):
            self.scheduler = dummy_scheduler(Path(folder), config, server_keywords | FIXED_KEYWORDS)
        self.scheduler.tp_worker.forward_batch_generation = self._run_forward
        # A server sets this when its event loop starts. It only affects the order of GPU streams.
        self.scheduler._war_barrier_enabled = False
        # KV transfers copy nothing. Only SGLang's bookkeeping for them runs.
        mha.transfer_kv_direct = _skip
        for pool in (mha, mamba):
            pool.transfer_kv_per_layer_direct_pf_lf = _skip
            pool.transfer_kv_all_layer_direct_lf_pf = _skip
        # From 1.0, a server stops reading the environment when its event loop begins.
        getattr(environ, "freeze_env_reads", lambda: None)()

    def submit(self, rid: str, prompt: array[int], max_new_tokens: int, **fields: Any) -> None:
        self._inbox.append(greedy_request(rid, prompt, max_new_tokens, **fields))

    def abort(self, rid: str) -> None:
        """As in a server, this aborts every request whose id starts with `rid`."""
        self._inbox.append(AbortReq(rid=rid))

    def step(self) -> list[Any]:
        """Runs one iteration of the event loop, and returns the scheduler's outgoing messages."""
        self.scheduler.gracefully_exit = False
        if get_schedule().disable_overlap_schedule:
            self.scheduler.event_loop_normal()
        else:
            # SGLang 0.5 forgets the batch in flight whenever this loop is entered.
            self._in_flight = list(getattr(self.scheduler, "result_queue", ()))
            self.scheduler.event_loop_overlap()
        sent, self._outbox = self._outbox, []
        return sent

    def _receive(self, _receiver: object) -> list[object]:
        # The loop receives once an iteration, and this flag ends it before the next iteration.
        self.scheduler.gracefully_exit = True
        if self._in_flight:
            self.scheduler.result_queue.extend(self._in_flight)
        received, self._inbox = self._inbox, []
        return received

    def _send(self, _sender: object, output: object, *_: object) -> None:
        self._outbox.append(output)

    def _run_forward(self, batch: ScheduleBatch, **_: object) -> GenerationBatchResult:
        return GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None),
            next_token_ids=torch.tensor(self._forward(batch), dtype=torch.int64),
        )


def _skip(*_: object, **__: object) -> None:
    pass
