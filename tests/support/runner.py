"""A real SGLang model runner in this process, and batches for it. A process can have only one."""

import os

import torch
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardBatch
from sglang.srt.model_executor.forward_mode import ForwardMode

from coda_sglang.lab.in_process import dummy_scheduler

VOCAB = 256


def build_scheduler(directory, *, heads, kv_heads, head_size, layers, context, **keywords):
    """For a Llama with dummy weights."""
    config = {
        "hidden_size": 16 * heads,
        "intermediate_size": 32,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "vocab_size": VOCAB,
        "max_position_embeddings": context,
    }
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    return dummy_scheduler(directory, config, {"disable_overlap_schedule": True} | keywords)


def make_batch(runner, lengths, new_lengths=None):
    """A decode batch, or with `new_lengths` a prefill. Request rows and KV slots are shuffled."""
    table = runner.req_to_token_pool.req_to_token
    requests = torch.randperm(len(table) - 1)[: len(lengths)] + 1
    slots = (torch.randperm(runner.max_total_num_tokens)[: sum(lengths)] + 1).split(lengths)
    for request, own in zip(requests, slots, strict=True):
        table[request, : len(own)] = own
    new = new_lengths or [1] * len(lengths)
    prefixes = [length - count for length, count in zip(lengths, new, strict=True)]
    batch = ForwardBatch(
        forward_mode=ForwardMode.EXTEND if new_lengths else ForwardMode.DECODE,
        batch_size=len(lengths),
        input_ids=torch.randint(VOCAB, (sum(new),)),
        positions=torch.cat([*map(torch.arange, prefixes, lengths)]),
        req_pool_indices=requests,
        seq_lens=torch.tensor(lengths),
        seq_lens_cpu=torch.tensor(lengths),
        seq_lens_sum=sum(lengths),
        out_cache_loc=torch.cat([own[at:] for own, at in zip(slots, prefixes, strict=True)]),
        spec_algorithm=runner.spec_algorithm,
        capture_hidden_mode=CaptureHiddenMode.NULL,
    )
    if new_lengths:
        batch.extend_prefix_lens, batch.extend_prefix_lens_cpu = torch.tensor(prefixes), prefixes
        batch.extend_seq_lens, batch.extend_seq_lens_cpu = torch.tensor(new), new
    runner.runner_ids.bind_own_plan(batch)
    return batch, slots
