"""Builds SGLang's scheduler in this process and turns its own event loop one step at a time.

Three things are replaced: the sockets to the tokenizer and detokenizer, and the model's forward
pass. SGLang allows one scheduler in a process.
"""

from __future__ import annotations

import json
import os
import tempfile
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt import environ
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.io_struct import AbortReq, TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.mem_cache.pool_host import mha
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs

from coda_sglang.engine.hooks import Hook, install

VOCAB_SIZE = 2048
END_TOKEN = 2
FIXED_KEYWORDS = {
    "model_path": None,
    "load_format": "dummy",
    "device": "cpu",
    "skip_tokenizer_init": True,
    "disable_overlap_schedule": True,
    "grammar_backend": "none",
    "log_level": "error",
    "random_seed": 0,
}

_COMPONENTS = "managers.scheduler_components"
# The smallest model that SGLang will build pools for. It is never run.
_PLACEHOLDER_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": VOCAB_SIZE,
    "eos_token_id": END_TOKEN,
}


class EmbeddedScheduler:
    """`forward` is given each batch that SGLang builds, and returns a token for each request."""

    def __init__(
        self, forward: Callable[[Any], list[int]], context_length: int, **server_keywords: Any
    ) -> None:
        self._forward = forward
        self._inbox: list[Any] = []
        self._outbox: list[Any] = []
        load_plugins()
        receive = f"{_COMPONENTS}.request_receiver.SchedulerRequestReceiver._pull_raw_reqs"
        send = f"{_COMPONENTS}.output_sender.SenderWrapper.send_output"
        install(
            [
                Hook(receive, HookType.REPLACE, self._receive),
                Hook(send, HookType.REPLACE, self._send),
            ]
        )
        self.scheduler = _build_scheduler(context_length, server_keywords)
        self.scheduler.tp_worker.forward_batch_generation = self._run_forward
        # There is no KV to move, only its bookkeeping.
        mha.transfer_kv_direct = lambda **_: None
        # From 1.0, a server stops reading the environment when its event loop begins.
        getattr(environ, "freeze_env_reads", lambda: None)()

    def submit(self, rid: str, prompt: array[int], max_new_tokens: int, **fields: Any) -> None:
        sampling = SamplingParams(
            max_new_tokens=max_new_tokens, temperature=0, ignore_eos=fields.pop("ignore_eos", False)
        )
        sampling.normalize(None)
        self._inbox.append(
            TokenizedGenerateReqInput(
                rid=rid,
                input_text=None,
                input_ids=prompt,
                input_embeds=None,
                mm_inputs=None,
                token_type_ids=None,
                sampling_params=sampling,
                return_logprob=False,
                logprob_start_len=-1,
                top_logprobs_num=0,
                token_ids_logprob=None,
                stream=False,
                **fields,
            )
        )

    def abort(self, rid: str) -> None:
        """As in a server, this aborts every request whose id starts with `rid`."""
        self._inbox.append(AbortReq(rid=rid))

    def step(self) -> list[Any]:
        """One turn of the event loop. Returns the messages that the scheduler sent."""
        self.scheduler.gracefully_exit = False
        self.scheduler.event_loop_normal()
        sent, self._outbox = self._outbox, []
        return sent

    def _receive(self, _receiver: Any) -> list[Any]:
        # The loop receives once in each turn, and reads this flag when the next begins.
        self.scheduler.gracefully_exit = True
        received, self._inbox = self._inbox, []
        return received

    def _send(self, _sender: Any, output: Any, *_: Any) -> None:
        self._outbox.append(output)

    def _run_forward(self, batch: Any, **_: Any) -> Any:
        return GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None),
            next_token_ids=torch.tensor(self._forward(batch), dtype=torch.int64),
        )


def _build_scheduler(context_length: int, server_keywords: dict[str, Any]) -> Any:
    # Looked up now, because loading the plugins replaces `publish`.
    from sglang.srt.runtime_context import SpawnRanks, publish

    with tempfile.TemporaryDirectory() as directory, patch("tempfile.tempdir", directory):
        config = _PLACEHOLDER_MODEL | {"max_position_embeddings": context_length}
        Path(directory, "config.json").write_text(json.dumps(config))
        # A file, so that the one-rank process group needs no listening port to form.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{directory}/group"
        keywords = server_keywords | FIXED_KEYWORDS | {"model_path": directory}
        server_args = Engine.server_args_class(**keywords)
        server_args.resolve_once()
        server_args.check_server_args()
        ports = PortArgs.init_new(server_args)
        publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
        scheduler = Scheduler(server_args, ports)
    # Nothing routes to this scheduler, so its load reports have no reader.
    if scheduler.load_snapshot_writer is not None:
        scheduler.load_snapshot_writer.close()
        scheduler.load_snapshot_writer = None
    return scheduler
