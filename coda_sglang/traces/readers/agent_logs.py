"""What agents' own logs have in common: replies with token counts, among much else."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from coda_sglang.traces.trace import HUMAN, Round, Session, as_gap
from coda_sglang.traces.tree import Span, link_by_time, linked

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(slots=True)
class Reply:
    sent_s: float
    ended_s: float
    # The same in every file that repeats this reply.
    identity: Hashable = None
    prompt_len: int = 0
    cached_len: int = 0
    output_len: int = 0
    tools: set[str] = field(default_factory=set)


class Conversation(NamedTuple):
    name: str
    replies: list[Reply]
    # The agent's own id for it, and for a sub-agent its parent's.
    key: str | None = None
    parent_key: str | None = None


def entries(path: Path, lines: Iterable[str], kind: type[T]) -> Iterator[T]:
    """A live log's last line may be half written, and a crash leaves such a line behind."""
    for number, line in enumerate(lines, start=1):
        try:
            # Agents cut text inside a character, which only the standard parser takes.
            if line.strip():
                yield msgspec.convert(json.loads(line), kind)
        except (ValueError, RecursionError) as error:
            if line.endswith("\n"):
                logger.warning("coda: %s, line %d is left out: %s", path, number, error)


def sessions_of(conversations: Iterable[Conversation]) -> list[Session]:
    """A resumed session repeats its parent's replies, which count for the one that ended first."""
    seen: set[Hashable] = set()
    kept = []
    whole = (conversation for conversation in conversations if conversation.replies)
    for conversation in sorted(whole, key=lambda c: (c.replies[-1].ended_s, c.name)):
        own = [reply for reply in conversation.replies if reply.identity not in seen]
        seen.update(reply.identity for reply in own)
        if own:
            kept.append(conversation._replace(replies=own))
    kept.sort(key=lambda conversation: conversation.name)
    places = {
        conversation.key: place for place, conversation in enumerate(kept) if conversation.key
    }
    spans = [[Span(reply.sent_s, reply.ended_s) for reply in c.replies] for c in kept]
    links = {
        child: link_by_time(parent, spans[parent], Span(own[0].sent_s, own[-1].ended_s))
        for child, (_, own, _, parent_key) in enumerate(kept)
        if (parent := places.get(parent_key or "")) is not None
    }
    sessions = [
        Session(name, tuple(map(_round, [None, *own], own, [*own[1:], None])), own[0].sent_s)
        for name, own, *_ in kept
    ]
    return linked(sessions, links)


def _round(before: Reply | None, reply: Reply, after: Reply | None) -> Round:
    # A provider's cache expires, so what it reports counts only for a history that shrank.
    prefix_len = reply.cached_len
    if before is not None and reply.prompt_len >= before.prompt_len:
        context_len = before.prompt_len + before.output_len
        prefix_len = context_len if context_len < reply.prompt_len else before.prompt_len
    prefix_len = min(prefix_len, reply.prompt_len - 1)
    gap_s = as_gap(after.sent_s - reply.ended_s) if after else 0.0
    tool = sys.intern("+".join(sorted(reply.tools)) or HUMAN)
    return Round(prefix_len, reply.prompt_len - prefix_len, reply.output_len, gap_s, tool)
