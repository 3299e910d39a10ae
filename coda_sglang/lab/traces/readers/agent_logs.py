"""What the readers of agents' logs share: parsing lines, and turning replies into sessions."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from coda_sglang.lab.traces.readers.notes import Notes
from coda_sglang.lab.traces.trace import (
    HUMAN,
    MAX_LOG_LINE_CHARS,
    MAX_OBJECT_PARTS,
    Round,
    Session,
    as_gap,
)
from coda_sglang.lab.traces.tree import Span, link_by_time, linked

_LINES, _REPLIES = "Lines left out", "Replies left out"


class Record(msgspec.Struct):
    """The fields that a reader needs from one line of a log."""

    def is_counted(self) -> bool:
        """Returns whether the reader's replies include this record's token counts."""
        raise NotImplementedError


T = TypeVar("T", bound=Record)
Lines = Iterable[tuple[int, str]]


class Reply(Span, gc=False):
    # This value is the same in every file that repeats the reply.
    identity: Hashable = None
    prompt_len: int = 0
    cached_len: int = 0
    output_len: int = 0
    tools: tuple[str, ...] = ()


@lru_cache(maxsize=4_096)
def tool_set(*names: str) -> tuple[str, ...]:
    """Returns the names, sorted and unique. The cache lets many replies share one tuple."""
    return tuple(sorted(set(names)))


class Conversation(NamedTuple):
    name: str
    replies: list[Reply]
    # The agent's id for this conversation and, if it is a sub-agent, the id of its parent.
    key: str | None = None
    parent_key: str | None = None
    # Replies without ids are only compared among these conversations: this one, then those that it
    # may have copied from. The default compares the replies of all conversations.
    origins: tuple[str | None, ...] = (None,)
    began_s: float = 0.0


def records(path: Path, lines: Lines, kind: type[T], notes: Notes) -> Iterator[T]:
    """Yields the lines that parse as `kind`. Notes all others, and token counts that go unread."""
    for number, line in lines:
        where = f"{path}, line {number}"
        if len(line) > MAX_LOG_LINE_CHARS or line.count(",") > MAX_OBJECT_PARTS:
            limits = f"{MAX_LOG_LINE_CHARS:,} characters or {MAX_OBJECT_PARTS:,} commas"
            notes.add(_LINES, f"over the limit of {limits}", where)
            continue
        if has_zeros := "\0" in line:
            notes.add("Gaps in a log", "where a crash left zeros", where)
        for part in filter(str.strip, re.split("\0+", line) if has_zeros else [line]):
            try:
                # Agents cut text between the halves of a surrogate pair, which msgspec refuses.
                record = msgspec.convert(fields := json.loads(part), kind, strict=False)
                if record.is_counted():
                    notes.add_read(fields)
                else:
                    notes.add_unread(fields, f"records of type {fields.get('type')!r:.40}", where)
                del fields  # A long line's text is freed before the next line is read.
                yield record
            except msgspec.ValidationError as error:
                notes.add(_LINES, "of an unexpected form", f"{where}: {error}")
            except (ValueError, RecursionError):
                notes.add(_LINES, "half written or damaged", where)


def _without_repeats(conversations: Iterable[Conversation], notes: Notes) -> list[Conversation]:
    """Keeps a repeated reply in the original conversation, or else in the one that ended first."""
    seen: defaultdict[str | None, set[Hashable]] = defaultdict(set)
    kept = []
    for each in sorted(
        conversations, key=lambda c: (c.began_s, len(c.origins), c.replies[-1].ended_s, c.name)
    ):
        known = [seen[origin] for origin in each.origins]
        own = [r for r in each.replies if not any(r.identity in some for some in known)]
        # If an original's file is missing, its first copy counts as the original.
        for some in known[:1] + [some for some in known if not some]:
            some.update(reply.identity for reply in each.replies)
        repeats = len(each.replies) - len(own)
        notes.add(_REPLIES, "repeated by a resumed or forked session", each.name, repeats)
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
    kept = sorted(_without_repeats(counted, notes), key=lambda each: each.name)
    places = {each.key: place for place, each in enumerate(kept) if each.key}
    links = {
        child: link_by_time(parent, kept[parent].replies, Span(own[0].sent_s, own[-1].ended_s))
        for child, (_, own, _, parent_key, *_) in enumerate(kept)
        if (parent := places.get(parent_key or "")) is not None
    }
    sessions = [
        Session(name, tuple(map(_round, [None, *own], own, [*own[1:], None])), own[0].sent_s)
        for name, own, *_ in kept
    ]
    return linked(sessions, links)


def _round(before: Reply | None, reply: Reply, after: Reply | None) -> Round:
    # A provider's cache expires, so its cached length is the prefix only if the prompt shrank.
    prefix_len = reply.cached_len
    if before is not None and reply.prompt_len >= before.prompt_len:
        context_len = before.prompt_len + before.output_len
        prefix_len = context_len if context_len < reply.prompt_len else before.prompt_len
    prefix_len = min(prefix_len, reply.prompt_len - 1)
    gap_s = as_gap(after.sent_s - reply.ended_s) if after else 0.0
    tool = sys.intern("+".join(reply.tools) or HUMAN)
    return Round(prefix_len, reply.prompt_len - prefix_len, reply.output_len, gap_s, tool)
