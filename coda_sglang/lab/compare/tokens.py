"""Checks that Coda changes no reply, as far as the stock server agrees with itself.

A GPU's arithmetic depends on the batch, so a prompt's greedy reply may differ with its company.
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
# Replies in a batch part at random, so Coda's may do so in this share of the prompts more.
_CHANCE_SHARE = 0.25


class Replies(msgspec.Struct, frozen=True):
    # To each prompt by itself, and then to all of them at once, with an empty cache each time.
    alone: list[list[int]]
    together: list[list[int]]


def ask(endpoint: Endpoint, server: ServerInfo) -> Replies:
    """Every other prompt starts with the one before, so that the cache is used too."""
    rng, prompts = random.Random(0), list[list[int]]()
    most = min(_MOST_PROMPT_TOKENS, round(server.longest_replayed * _PROMPT_SHARE))
    for number in range(_PROMPTS):
        fresh = rng.choices(server.token_ids, k=rng.randint(1, max(1, most // 2)))
        prompts.append(prompts[-1] + fresh if number % 2 else fresh)

    flush_cache(endpoint)
    alone = [generate(endpoint, [prompt], _REPLY_TOKENS)[0] for prompt in prompts]
    flush_cache(endpoint)
    return Replies(alone, generate(endpoint, prompts, _REPLY_TOKENS))


def judge(stock: Replies, coda: Replies) -> str:
    """What was found, for the report. It raises if the replies differ."""
    steady = [n for n, reply in enumerate(stock.alone) if reply == stock.together[n]]
    alone = sum(coda.alone[n] == stock.alone[n] for n in steady)
    together = sum(ours == theirs for ours, theirs in zip(coda.together, stock.alone, strict=True))
    count = len(stock.alone)
    found = (
        f"Stock gave {len(steady)} of {count} prompts the same reply alone and in a batch. Coda "
        f"gave stock's reply to {alone} of those alone, and to {together} of all in a batch."
    )
    if alone < len(steady) or together < len(steady) - _CHANCE_SHARE * count:
        raise CommandError(f"the replies differ under Coda, so nothing was compared. {found}")
    return found
