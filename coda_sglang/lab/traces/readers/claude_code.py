"""Claude Code's transcripts, from ~/.claude/projects. No text is kept."""

from collections import Counter, defaultdict
from collections.abc import Collection
from datetime import datetime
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
from coda_sglang.lab.traces.trace import SUB_AGENT, UNNAMED_TOOL

_CHARS_PER_TOKEN = 4


class _Usage(msgspec.Struct):
    input_tokens: TokenCount | None = None
    cache_creation_input_tokens: TokenCount | None = None
    cache_read_input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None


class _Block(msgspec.Struct):
    type: str = ""
    name: str | None = None
    text: Any = ""
    thinking: Any = ""
    input: Any = ""


class _Message(msgspec.Struct):
    id: str | None = None
    usage: _Usage | None = None
    stop_reason: str | None = None
    content: list[_Block] | str | None = None


class _Line(Record, rename="camel"):
    type: str = ""
    timestamp: datetime | None = None
    message: _Message | str | None = None
    uuid: str | None = None
    parent_uuid: str | None = None
    is_sidechain: bool = False
    agent_id: str | None = None
    session_id: str | None = None

    def is_counted(self) -> bool:
        message = self.message if isinstance(self.message, _Message) else _Message()
        is_reply = self.type == "assistant" and self.timestamp and message.id and message.usage
        return bool(is_reply) or self.type == "cost-state"  # That type has the session's totals.


def matches(keys: Collection[str]) -> bool:
    return "type" in keys and any(k in keys for k in ("sessionId", "leafUuid", "messageId"))


def read(path: Path, lines: Lines, notes: Notes) -> list[Conversation]:
    replies: defaultdict[str | None, dict[str, Reply]] = defaultdict(dict)
    asked_s: dict[str | None, float] = {}
    # Older versions log sub-agents in their parent's file, each as a chain of parentUuid links.
    roots: dict[str | None, str | None] = {}
    # The characters so far of replies with no stop_reason, whose usage may be the stream's first.
    unfinished: Counter[tuple[str | None, str]] = Counter()
    counted_lines: set[int] = set()
    # A sub-agent's lines have its parent's session id, even in a file of their own.
    key = path.stem
    for line in records(path, lines, _Line, notes):
        agent, key = None, line.session_id or key
        if line.is_sidechain:
            root = roots.get(line.parent_uuid) or line.uuid
            agent = line.agent_id or roots.setdefault(line.uuid, root)
        if line.type not in ("user", "assistant") or line.timestamp is None:
            continue
        at_s, message = line.timestamp.timestamp(), line.message
        if line.type == "user":
            asked_s[agent] = at_s
        elif isinstance(message, _Message) and message.id and message.usage:
            if message.id not in replies[agent]:
                replies[agent][message.id] = Reply(asked_s.pop(agent, at_s), at_s, message.id)
            _add(replies[agent][message.id], message, message.usage, at_s)
            if message.stop_reason:
                del unfinished[agent, message.id]
            elif not line.uuid or hash(line.uuid) not in counted_lines:
                counted_lines.add(hash(line.uuid))
                unfinished[agent, message.id] += _chars(message)
    for (agent, reply_id), chars in unfinished.items():
        reply, estimate = replies[agent][reply_id], chars // _CHARS_PER_TOKEN
        # Some versions never log a stop_reason, but do log the true count.
        if estimate > 2 * reply.output_len:
            reply.output_len = estimate
            why = f"estimated at {_CHARS_PER_TOKEN} characters a token"
            notes.add("Replies whose length was not logged", why, path)
    return [
        Conversation(
            path.stem if agent is None else f"{path.stem}{SUB_AGENT}-{agent}",
            [*by_id.values()],
            key=key if agent is None else None,
            parent_key=None if agent is None else key,
        )
        for agent, by_id in replies.items()
    ]


def _chars(message: _Message) -> int:
    if not isinstance(message.content, list):
        return len(message.content or "")
    return sum(len(f"{block.text}{block.thinking}{block.input}") for block in message.content)


def _add(reply: Reply, message: _Message, usage: _Usage, at_s: float) -> None:
    """Adds one line to a reply. Each block has a line, and only the last has the true counts."""
    reply.ended_s, reply.output_len = at_s, usage.output_tokens or 0
    reply.cached_len = usage.cache_read_input_tokens or 0
    uncached = (usage.input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    reply.prompt_len = reply.cached_len + uncached
    blocks = message.content if isinstance(message.content, list) else ()
    names = (block.name or UNNAMED_TOOL for block in blocks if block.type == "tool_use")
    reply.tools = tool_set(*reply.tools, *names)
