"""Qwen Code's chats, from ~/.qwen/projects. No text is kept."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from datetime import datetime
from pathlib import Path

import msgspec

from coda_sglang.lab.traces.readers.agent_logs import Conversation, Reply, entries
from coda_sglang.lab.traces.readers.json_objects import TokenCount
from coda_sglang.lab.traces.readers.notes import Notes
from coda_sglang.lab.traces.trace import UNNAMED_TOOL


class _Usage(msgspec.Struct, rename="camel"):
    prompt_token_count: TokenCount = 0
    cached_content_token_count: TokenCount = 0
    candidates_token_count: TokenCount = 0
    total_token_count: TokenCount = 0


class _Call(msgspec.Struct):
    name: str = UNNAMED_TOOL


class _Part(msgspec.Struct, rename="camel"):
    function_call: _Call | None = None


class _Message(msgspec.Struct):
    parts: list[_Part] = []


class _Line(msgspec.Struct, rename="camel"):
    uuid: str
    type: str
    timestamp: datetime
    message: _Message = msgspec.field(default_factory=_Message)
    usage_metadata: _Usage = msgspec.field(default_factory=_Usage)


def has_line(keys: Collection[str]) -> bool:
    """Its lines have the keys of Claude Code's, and these too."""
    return "sessionId" in keys and ("systemPayload" in keys or "usageMetadata" in keys)


def read(path: Path, lines: Iterable[str], notes: Notes) -> list[Conversation]:
    replies, asked_s = [], None
    for line in entries(path, lines, _Line, notes):
        at_s, usage = line.timestamp.timestamp(), line.usage_metadata
        if line.type in ("user", "tool_result"):
            asked_s = at_s
        elif line.type == "assistant":
            prompt_len = usage.prompt_token_count
            # Some providers count the reasoning only in the total.
            output_len = max(usage.candidates_token_count, usage.total_token_count - prompt_len)
            counts = prompt_len, usage.cached_content_token_count, output_len
            tools = {part.function_call.name for part in line.message.parts if part.function_call}
            replies.append(Reply(asked_s or at_s, at_s, line.uuid, *counts, tools))
            asked_s = None
    return [Conversation(path.stem, replies)]
