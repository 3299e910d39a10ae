"""Reads what a request says of its task: the agent's hints, or else its last message."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec

from coda_sglang.policy.sessions.ids import Speaker

UNREADABLE = msgspec.DecodeError, UnicodeError, RecursionError
# Claude Code's classes of request, and Codex's kinds, that go on with a task.
_AGENTS_OWN = "subagent", "workflow", "compaction"
# Agents add these to a conversation at any point, so they say nothing of who spoke last.
_INSTRUCTIONS = "system", "developer"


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
    """The client's name for the task, and who spoke last. Either is None if it is not known."""
    codex: dict[str, Any] = {}
    with contextlib.suppress(*UNREADABLE):
        codex = msgspec.json.decode(headers.get("x-codex-turn-metadata", ""), type=dict[str, Any])
    kind = headers.get("x-claude-code-request-class") or codex.get("request_kind")
    if kind == "auxiliary":
        return None, Speaker.PERSON
    name = headers.get("x-claude-code-prompt-id") or codex.get("root_turn_id", codex.get("turn_id"))
    if kind in _AGENTS_OWN or codex.get("subagent_kind"):
        return name, Speaker.AGENT
    with contextlib.suppress(*UNREADABLE):
        conversation = msgspec.json.decode(body, type=_Conversation)
        return name, _last_speaker(conversation, has_session_id and not name)
    return name, None


def _last_speaker(conversation: _Conversation, may_be_sub_agent: bool) -> Speaker | None:
    items = conversation.input
    given = [_Message("user")] if isinstance(items, str) else conversation.messages or items
    said = [message for message in given if message.role not in _INSTRUCTIONS]
    if said and (said[-1].role != "user" or _has_tool_result(said[-1])):
        return Speaker.AGENT
    if not (said and conversation.tools):
        # An agent that declares no tools may send their results as a user's messages.
        return None
    # A sub-agent and a compacted history open a new conversation under their agent's session id.
    is_opening = all(m.role == "user" for m in said) and not conversation.previous_response_id
    return Speaker.OPENING if is_opening and may_be_sub_agent else Speaker.PERSON


def _has_tool_result(message: _Message) -> bool:
    with contextlib.suppress(*UNREADABLE):
        parts = msgspec.json.decode(message.content, type=list[_Part])
        return any(part.type == "tool_result" for part in parts)
    return False
