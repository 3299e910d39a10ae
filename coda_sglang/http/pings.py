"""The keep-alive that each streaming protocol's clients accept."""

from __future__ import annotations

import re

import msgspec

from coda_sglang.http.streams import ANTHROPIC_ROUTE, CHAT_ROUTE, RESPONSES_ROUTE

_COMMENT = b": keep-alive\n\n"
_ANTHROPIC_PING = b'event: ping\ndata: {"type": "ping"}\n\n'
# Qwen Code's idle timer counts only chunks. The OpenAI SDKs ignore a chunk with an empty `object`.
# The chunk has one choice because many programs read `choices[0]` unchecked.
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


class Pings:
    """Sends a fixed keep-alive, and forwards the stream's own events unchanged."""

    def __init__(self, ping: bytes) -> None:
        self._ping = ping

    def next_ping(self) -> bytes:
        return self._ping

    def forward(self, events: bytes) -> bytes:
        return events


class ClaudeCodePings(Pings):
    """Sends empty deltas before the reply, as Claude Code gives up after 20 minutes of `ping`s.

    Other clients get no such delta, since some take any `message_delta` for the end of the reply.
    """

    def __init__(self) -> None:
        super().__init__(_EMPTY_MESSAGE_DELTA)

    def forward(self, events: bytes) -> bytes:
        if b"event: content_block_start" in events or b"event: message_delta" in events:
            self._ping = _ANTHROPIC_PING
        return events


class ResponsesPings(Pings):
    """Repeats `response.in_progress`, which adds nothing to a reply, and renumbers later events.

    Codex's idle timer ignores comments, and the Responses protocol has no keep-alive event.
    """

    def __init__(self) -> None:
        super().__init__(_COMMENT)
        self._events_sent = self._pings_sent = 0

    def next_ping(self) -> bytes:
        if self._ping is _COMMENT:
            return self._ping
        self._pings_sent += 1
        return _DATA.sub(self._numbered, self._ping)

    def forward(self, events: bytes) -> bytes:
        if (start := events.rfind(_IN_PROGRESS)) >= 0:
            self._ping = b"".join(events[start:].partition(b"\n\n")[:2])
        if self._pings_sent:
            return _DATA.sub(self._numbered, events)
        self._events_sent += len(_DATA.findall(events))
        return events

    def _numbered(self, data: re.Match[bytes]) -> bytes:
        event = msgspec.json.decode(data[1], type=dict[str, msgspec.Raw])
        self._events_sent += 1
        return b"data: " + msgspec.json.encode({**event, "sequence_number": self._events_sent - 1})


def pings_for(route: str, user_agent: str) -> Pings:
    if route == ANTHROPIC_ROUTE and user_agent.startswith("claude-cli/"):
        return ClaudeCodePings()
    if route == RESPONSES_ROUTE:
        return ResponsesPings()
    return Pings({ANTHROPIC_ROUTE: _ANTHROPIC_PING, CHAT_ROUTE: _EMPTY_CHUNK}.get(route, _COMMENT))
