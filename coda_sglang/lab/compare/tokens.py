"""Checks that Coda changes no reply, as far as the stock server is deterministic.

A GPU's arithmetic depends on the batch, so a prompt's greedy reply may depend on the batch too.
"""

from __future__ import annotations

import random

import msgspec

from coda_sglang.commands.endpoint import Endpoint
from coda_sglang.errors import CommandError
from coda_sglang.lab.load.protocol import ServerInfo
from coda_sglang.lab.load.sglang_routes import flush_cache, generate

_PROMPTS, _REPLY_TOKENS = 12, 8
# A prompt has up to this share of the longest request, and up to this many tokens.
_PROMPT_SHARE, _MOST_PROMPT_TOKENS = 1 / 8, 4096
# Batched replies diverge at random, so Coda's may differ for this share more of the prompts.
_CHANCE_SHARE = 0.25


class Replies(msgspec.Struct, frozen=True):
    # The replies to the prompts sent one by one, and sent as a batch. The cache starts empty.
    alone: list[list[int]]
    together: list[list[int]]


def collect_replies(endpoint: Endpoint, server: ServerInfo) -> Replies:
    """Returns replies to fixed prompts. Every second one extends the last, to hit the cache."""
    rng, prompts = random.Random(0), list[list[int]]()
    most = min(_MOST_PROMPT_TOKENS, round(server.longest_replayed * _PROMPT_SHARE))
    for number in range(_PROMPTS):
        fresh = rng.choices(server.token_ids, k=rng.randint(1, max(1, most // 2)))
        prompts.append(prompts[-1] + fresh if number % 2 else fresh)

    flush_cache(endpoint)
    alone = [generate(endpoint, [prompt], _REPLY_TOKENS)[0] for prompt in prompts]
    flush_cache(endpoint)
    return Replies(alone, generate(endpoint, prompts, _REPLY_TOKENS))


def check_replies(stock: Replies, coda: Replies) -> str:
    """Returns a summary for the report, or raises if Coda's replies differ from stock's."""
    stable = [n for n, reply in enumerate(stock.alone) if reply == stock.together[n]]
    alone = sum(coda.alone[n] == stock.alone[n] for n in stable)
    together = sum(ours == theirs for ours, theirs in zip(coda.together, stock.alone, strict=True))
    count = len(stock.alone)
    found = (
        f"Stock gave {len(stable)} of {count} prompts the same reply alone and in a batch. Coda "
        f"gave stock's reply to {alone} of those alone, and to {together} of all in a batch."
    )
    if alone < len(stable) or together < len(stable) - _CHANCE_SHARE * count:
        raise CommandError(f"the replies differ under Coda, so nothing was compared. {found}")
    return found
