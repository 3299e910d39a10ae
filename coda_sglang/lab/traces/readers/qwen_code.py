"""Qwen Code's chats, from ~/.qwen/projects. No text is kept."""

from collections.abc import Collection
from datetime import datetime
from pathlib import Path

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


class _Line(Record, rename="camel"):
    uuid: str
    type: str
    timestamp: datetime
    message: _Message = msgspec.field(default_factory=_Message)
    usage_metadata: _Usage = msgspec.field(default_factory=_Usage)

    def is_counted(self) -> bool:
        return self.type == "assistant" and self.usage_metadata.prompt_token_count > 0


def matches(keys: Collection[str]) -> bool:
    """Qwen Code's lines also have Claude Code's keys, so this test must come first."""
    return "sessionId" in keys and ("systemPayload" in keys or "usageMetadata" in keys)


def read(path: Path, lines: Lines, notes: Notes) -> list[Conversation]:
    replies, asked_s = [], None
    for line in records(path, lines, _Line, notes):
        at_s, usage = line.timestamp.timestamp(), line.usage_metadata
        if line.type in ("user", "tool_result"):
            asked_s = at_s
        elif line.type == "assistant":
            prompt_len = usage.prompt_token_count
            # Some providers count the reasoning only in the total.
            output_len = max(usage.candidates_token_count, usage.total_token_count - prompt_len)
            counts = prompt_len, usage.cached_content_token_count, output_len
            tools = tool_set(*(p.function_call.name for p in line.message.parts if p.function_call))
            replies.append(Reply(asked_s or at_s, at_s, line.uuid, *counts, tools))
            asked_s = None
    return [Conversation(path.stem, replies)]
