"""Reads a request's task id and last speaker, from the agent's headers or the last message."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from coda_sglang.http.streams import parse_json
from coda_sglang.policy.sessions.ids import Speaker

# The request classes of Claude Code, and request kinds of Codex, that continue a task.
_CONTINUING_KINDS = "subagent", "workflow", "compaction"
# Agents add messages with these roles at any point, so they do not show who spoke last.
_INSTRUCTION_ROLES = "system", "developer"


class _Part(msgspec.Struct):
    type: Any = None


class _Message(msgspec.Struct):
    """A message of Chat Completions or Messages, or an item of Responses."""

    role: Any = None
    content: msgspec.Raw = msgspec.Raw()


class _Conversation(msgspec.Struct):
    messages: list[_Message] = []
    input: list[_Message] | str = []
    tools: list[msgspec.Raw] | None = None
    previous_response_id: Any = None


def task_of(
    headers: Mapping[str, str], body: bytes, *, has_session_id: bool
) -> tuple[object, Speaker | None]:
    """Returns the client's id for the task, and who spoke last. Either is None if unknown."""
    codex = parse_json(headers.get("x-codex-turn-metadata", ""), dict[str, Any], {})
    kind = headers.get("x-claude-code-request-class") or codex.get("request_kind")
    if kind == "auxiliary":
        return None, Speaker.PERSON
    name = headers.get("x-claude-code-prompt-id") or codex.get("root_turn_id", codex.get("turn_id"))
    if kind in _CONTINUING_KINDS or codex.get("subagent_kind"):
        return name, Speaker.AGENT
    conversation = parse_json(body, _Conversation, _Conversation())
    return name, _last_speaker(conversation, has_session_id and not name)


def _last_speaker(conversation: _Conversation, may_be_sub_agent: bool) -> Speaker | None:
    items = conversation.input
    given = [_Message("user")] if isinstance(items, str) else conversation.messages or items
    messages = [message for message in given if message.role not in _INSTRUCTION_ROLES]
    if messages and (messages[-1].role != "user" or _has_tool_result(messages[-1])):
        return Speaker.AGENT
    if not (messages and conversation.tools):
        # An agent that declares no tools may send their results as a user's messages.
        return None
    # A sub-agent and a compacted history open a new conversation under their agent's session id.
    is_opening = all(m.role == "user" for m in messages) and not conversation.previous_response_id
    return Speaker.OPENING if is_opening and may_be_sub_agent else Speaker.PERSON


def _has_tool_result(message: _Message) -> bool:
    return any(part.type == "tool_result" for part in parse_json(message.content, list[_Part], []))
