"""What agents' own logs have in common: replies with token counts, among much else."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from coda_sglang.lab.traces.readers.notes import Notes
from coda_sglang.lab.traces.trace import HUMAN, Round, Session, as_gap
from coda_sglang.lab.traces.tree import Span, link_by_time, linked

_LINES, _REPLIES = "Lines left out", "Replies left out"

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
    # For replies that have no ids: its own key, those of the conversations that it may have copied
    # them from, and when it began. With ids, all conversations are compared.
    origins: tuple[str | None, ...] = (None,)
    began_s: float = 0.0


def entries(path: Path, lines: Iterable[str], kind: type[T], notes: Notes) -> Iterator[T]:
    """A live log's last line may be half written. A crash leaves such a line, or zeros, behind."""
    for number, line in enumerate(lines, start=1):
        for part in filter(str.strip, line.removeprefix("\ufeff").split("\0")):
            try:
                # Agents cut text inside a character, which only the standard parser takes.
                yield msgspec.convert(json.loads(part), kind, strict=False)
            except msgspec.ValidationError as error:
                notes.add(_LINES, "of an unexpected form", f"{path}, line {number}: {error}")
            except (ValueError, RecursionError):
                notes.add(_LINES, "half written or damaged", f"{path}, line {number}")
        if "\0" in line:
            notes.add("Gaps in a log", "where a crash left zeros", f"{path}, line {number}")


def _without_repeats(conversations: Iterable[Conversation], notes: Notes) -> list[Conversation]:
    """A reply counts for the original, or else for the conversation that ended first."""
    seen: defaultdict[str | None, set[Hashable]] = defaultdict(set)
    kept = []
    for each in sorted(
        conversations, key=lambda c: (c.began_s, len(c.origins), c.replies[-1].ended_s, c.name)
    ):
        known = [seen[origin] for origin in each.origins]
        own = [r for r in each.replies if not any(r.identity in some for some in known)]
        # If an original's file is missing, its first copy stands in for it.
        for some in known[:1] + [some for some in known if not some]:
            some.update(reply.identity for reply in each.replies)
        notes.add(
            _REPLIES,
            "repeated by a resumed or forked session",
            each.name,
            len(each.replies) - len(own),
        )
        if own:
            kept.append(each._replace(replies=own))
    return kept


def sessions_of(conversations: Iterable[Conversation], notes: Notes) -> list[Session]:
    counted = []
    for each in conversations:
        # Agents also log their own notices, and requests that failed, as replies.
        replies = [reply for reply in each.replies if reply.prompt_len]
        notes.add(_REPLIES, "with no token counts", each.name, len(each.replies) - len(replies))
        counted += [each._replace(replies=replies)] * bool(replies)
    kept = _without_repeats(counted, notes)
    kept.sort(key=lambda conversation: conversation.name)
    places = {
        conversation.key: place for place, conversation in enumerate(kept) if conversation.key
    }
    spans = [[Span(reply.sent_s, reply.ended_s) for reply in c.replies] for c in kept]
    links = {
        child: link_by_time(parent, spans[parent], Span(own[0].sent_s, own[-1].ended_s))
        for child, (_, own, _, parent_key, *_) in enumerate(kept)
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
