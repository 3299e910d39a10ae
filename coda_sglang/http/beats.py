"""What each protocol's clients take as a sign of life."""

from __future__ import annotations

import re

import msgspec

from coda_sglang.http.streams import ANTHROPIC_ROUTE, CHAT_ROUTE, RESPONSES_ROUTE

_COMMENT = b": keep-alive\n\n"
_ANTHROPIC_PING = b'event: ping\ndata: {"type": "ping"}\n\n'
# Qwen Code's idle timer counts only chunks. The OpenAI SDKs assemble nothing from one with no
# `object`, and it has a choice since many programs read `choices[0]` unchecked.
_EMPTY_CHUNK = (
    b'data: {"id":"","object":"","created":0,"model":"",'
    b'"choices":[{"index":0,"delta":{},"finish_reason":null}]}\n\n'
)
_EMPTY_MESSAGE_DELTA = (
    b'event: message_delta\ndata: {"type":"message_delta",'
    b'"delta":{"stop_reason":null,"stop_sequence":null},"usage":{"output_tokens":0}}\n\n'
)
_IN_PROGRESS = b"event: response.in_progress\n"
_DATA = re.compile(rb"^data: (\{.*)$", re.MULTILINE)


class Beats:
    """For a protocol in which a keep-alive stands apart from the events."""

    def __init__(self, beat: bytes) -> None:
        self._beat = beat

    def beat(self) -> bytes:
        return self._beat

    def passed_on(self, events: bytes) -> bytes:
        return events


class ClaudeCodeBeats(Beats):
    """It gives up after 20 minutes of pings, and waits on through empty deltas.

    Other clients get none, since some take any `message_delta` for the end of the reply.
    """

    def __init__(self) -> None:
        super().__init__(_EMPTY_MESSAGE_DELTA)

    def passed_on(self, events: bytes) -> bytes:
        if b"event: content_block_start" in events or b"event: message_delta" in events:
            self._beat = _ANTHROPIC_PING
        return events


class ResponsesBeats(Beats):
    """Codex's idle timer ignores comments, and the protocol has no event for this.

    So the beat repeats `response.in_progress`, which adds nothing to a reply. Events are numbered,
    and each beat moves the rest on.
    """

    def __init__(self) -> None:
        super().__init__(_COMMENT)
        self._events = self._beats = 0

    def beat(self) -> bytes:
        if self._beat is _COMMENT:
            return self._beat
        self._beats += 1
        return _DATA.sub(self._numbered, self._beat)

    def passed_on(self, events: bytes) -> bytes:
        if (start := events.rfind(_IN_PROGRESS)) >= 0:
            self._beat = b"".join(events[start:].partition(b"\n\n")[:2])
        if self._beats:
            return _DATA.sub(self._numbered, events)
        self._events += len(_DATA.findall(events))
        return events

    def _numbered(self, data: re.Match[bytes]) -> bytes:
        event = msgspec.json.decode(data[1], type=dict[str, msgspec.Raw])
        self._events += 1
        return b"data: " + msgspec.json.encode({**event, "sequence_number": self._events - 1})


def beats_for(route: str, user_agent: str) -> Beats:
    if route == ANTHROPIC_ROUTE and user_agent.startswith("claude-cli/"):
        return ClaudeCodeBeats()
    if route == RESPONSES_ROUTE:
        return ResponsesBeats()
    return Beats({ANTHROPIC_ROUTE: _ANTHROPIC_PING, CHAT_ROUTE: _EMPTY_CHUNK}.get(route, _COMMENT))
