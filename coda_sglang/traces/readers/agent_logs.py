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
    sessions = []
    whole = (conversation for conversation in conversations if conversation.replies)
    for name, replies in sorted(whole, key=lambda c: (c.replies[-1].ended_s, c.name)):
        own = [reply for reply in replies if reply.identity not in seen]
        seen.update(reply.identity for reply in own)
        if own:
            rounds = map(_round, [None, *own], own, [*own[1:], None])
            sessions.append(Session(name, tuple(rounds), own[0].sent_s))
    return sorted(sessions, key=lambda session: session.id)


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
