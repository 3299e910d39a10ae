"""Codex's rollouts, from ~/.codex/sessions. No text is kept."""

from collections.abc import Collection
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from coda_sglang.lab.traces.readers.agent_logs import (
    Conversation,
    Lines,
    Record,
    Reply,
    records,
    tool_set,
)
from coda_sglang.lab.traces.readers.json_objects import TokenCount
from coda_sglang.lab.traces.readers.notes import Notes


class _Usage(msgspec.Struct):
    input_tokens: TokenCount = 0
    cached_input_tokens: TokenCount = 0
    output_tokens: TokenCount = 0


class _Totals(msgspec.Struct, frozen=True, gc=False):
    input_tokens: int = 0
    output_tokens: int = 0


class _Counts(msgspec.Struct):
    total_token_usage: _Totals
    last_token_usage: _Usage


class _Payload(msgspec.Struct):
    type: str = ""
    role: str | None = None
    name: str | None = None
    info: _Counts | None = None
    id: Any = None
    forked_from_id: str | None = None
    source: Any = None


class _Line(Record):
    timestamp: datetime
    type: str
    payload: _Payload

    def is_counted(self) -> bool:
        info = self.payload.info if self.payload.type == "token_count" else None
        return bool(info and info.last_token_usage.input_tokens)


def matches(keys: Collection[str]) -> bool:
    return all(key in keys for key in ("timestamp", "type", "payload"))


def read(path: Path, lines: Lines, notes: Notes) -> list[Conversation]:
    replies: dict[_Totals, Reply] = {}
    # A fork or a sub-agent may start with a copy of its parent's lines, with new timestamps.
    heads: list[_Line] = []
    asked_s, reply = None, None
    for line in records(path, lines, _Line, notes):
        at_s, item, info = line.timestamp.timestamp(), line.payload, line.payload.info
        if line.type == "session_meta":
            heads.append(line)
        elif line.type == "response_item" and _is_input(item):
            asked_s = at_s
        elif line.type == "response_item":
            reply = reply or Reply(asked_s or at_s, at_s)
            reply.ended_s = at_s
            if item.type.endswith("_call"):
                reply.tools = tool_set(*reply.tools, item.name or item.type.removesuffix("_call"))
        # A count may be logged twice, with the same running totals.
        elif item.type == "token_count" and info and info.total_token_usage not in replies:
            reply, usage = reply or Reply(asked_s or at_s, at_s), info.last_token_usage
            reply.identity = info.total_token_usage
            reply.prompt_len, reply.cached_len, reply.output_len = msgspec.structs.astuple(usage)
            replies[info.total_token_usage], reply = reply, None
    if not heads:
        return [Conversation(path.stem, [*replies.values()], origins=(str(path),))]
    ids = ((str(h.payload.id), h.payload.forked_from_id, _parent_of(h.payload)) for h in heads)
    origins = tuple(dict.fromkeys(filter(None, chain.from_iterable(ids))))
    parent, began_s = _parent_of(heads[0].payload), heads[0].timestamp.timestamp()
    return [Conversation(path.stem, [*replies.values()], origins[0], parent, origins, began_s)]


def _parent_of(head: _Payload) -> str | None:
    match head.source:
        case {"subagent": {"thread_spawn": {"parent_thread_id": str(parent)}}}:
            return parent
    return None


def _is_input(item: _Payload) -> bool:
    if item.type == "message":
        return item.role != "assistant"
    return item.type != "reasoning" and not item.type.endswith("_call")
