"""SGLang's scheduler with no server around it, for simulating and calibrating.

SGLang allows one scheduler in a process.
"""

from __future__ import annotations

import json
import os
from array import array
from collections.abc import Callable, Mapping
from pathlib import Path

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.plugins import load_plugins
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs

from coda_sglang.engine import patches

DUMMY_MODEL_KEYWORDS: dict[str, object] = {
    "load_format": "dummy",
    "device": "cpu",
    "skip_tokenizer_init": True,
    "grammar_backend": "none",
    "log_level": "error",
}
_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu"}
# There is no tokenizer to receive from, and no detokenizer to send to.
_PARTS = "managers.scheduler_components"
_RECEIVE = patches.Patch(
    f"{_PARTS}.request_receiver.SchedulerRequestReceiver._pull_raw_reqs", patches.REPLACE
)
_SEND = patches.Patch(f"{_PARTS}.output_sender.SenderWrapper.send_output", patches.REPLACE)


def dummy_scheduler(
    directory: Path, llama_config: Mapping[str, object], keywords: dict[str, object]
) -> Scheduler:
    """For a Llama with random weights, on the CPU."""
    load_plugins()
    # Looked up now, because loading the plugins replaces `publish`.
    from sglang.srt.runtime_context import SpawnRanks, publish

    (directory / "config.json").write_text(json.dumps({**_LLAMA, **llama_config}))
    # A file, so that the one-rank process group needs no listening port to form.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{directory}/group"
    keywords = keywords | DUMMY_MODEL_KEYWORDS | {"model_path": str(directory)}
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


def replace_sockets(receive: Callable[..., list[object] | None], send: Callable[..., None]) -> None:
    """Those from the tokenizer and to the detokenizer. Each function gets SGLang's `self` first."""
    patches.install({_RECEIVE: receive, _SEND: send})


def greedy_request(
    rid: str, prompt: array[int], max_new_tokens: int, *, ignore_eos: bool = False, **fields: object
) -> TokenizedGenerateReqInput:
    sampling = SamplingParams(max_new_tokens=max_new_tokens, temperature=0, ignore_eos=ignore_eos)
    sampling.normalize(None)
    unused = "input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob"
    return TokenizedGenerateReqInput(
        rid=rid,
        input_ids=prompt,
        sampling_params=sampling,
        return_logprob=False,
        logprob_start_len=-1,
        top_logprobs_num=0,
        stream=False,
        **dict.fromkeys(unused),
        **fields,
    )
