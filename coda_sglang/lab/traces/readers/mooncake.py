"""Mooncake's JSONL: one object for each request. Sessions are inferred from the block hashes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated

import msgspec
from msgspec.structs import replace

from coda_sglang.lab.traces.readers.json_objects import JsonObject, TokenCount
from coda_sglang.lab.traces.trace import MAX_BLOCKS, Round, Session, as_gap

_BLOCK_TOKENS = 512
# Prompts that share only one block share a system prompt, not a session.
_LEAST_BLOCKS = 2


class _Request(msgspec.Struct, gc=False):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e14)]
    input_length: TokenCount
    output_length: TokenCount
    hash_ids: list[int]


@dataclass
class _Chain:
    start_s: float
    last_s: float = 0.0
    rounds: list[Round] = field(default_factory=list)


_REQUESTS = msgspec.json.Decoder(_Request, strict=False)


def read(objects: Iterable[JsonObject]) -> list[Session]:
    """A request continues a session if it repeats all whole blocks of its last prompt."""
    requests = list(map(_request, objects))
    chains: list[_Chain] = []
    # A block's id identifies the whole prefix that ends with that block.
    by_last_block: dict[int, _Chain] = {}
    first_users: dict[int, _Chain] = {}
    for request in sorted(requests, key=lambda r: (r.timestamp, r.input_length, r.hash_ids)):
        at_s, length = request.timestamp / 1000, request.input_length
        blocks = request.hash_ids[: length // _BLOCK_TOKENS]
        shared = max((n for n, block in enumerate(blocks, 1) if block in by_last_block), default=0)
        if shared:
            chain = by_last_block.pop(blocks[shared - 1])
            chain.rounds[-1] = replace(chain.rounds[-1], gap_s=as_gap(at_s - chain.last_s))
        else:
            chains.append(chain := _Chain(at_s))
        prefix_len = min(shared * _BLOCK_TOKENS, max(0, length - 1))
        chain.rounds.append(Round(prefix_len, length - prefix_len, request.output_length))
        chain.last_s = at_s
        for block in blocks:
            first_users.setdefault(block, chain)
        # If another session used the last block first, this prompt is only a shared preamble.
        if len(blocks) >= _LEAST_BLOCKS and first_users[blocks[-1]] is chain:
            by_last_block[blocks[-1]] = chain
    return [Session(str(n), tuple(chain.rounds), chain.start_s) for n, chain in enumerate(chains)]


def _request(source: JsonObject) -> _Request:
    if source.text.count(b",") > MAX_BLOCKS:
        raise source.error(f"hash_ids is over the limit of {MAX_BLOCKS:,}")
    return source.decode(_REQUESTS)
