"""TraceLab's JSONL: one object for each round, in any order, with the times of its events."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import pairwise
from typing import Annotated

import msgspec
from msgspec.structs import replace

from coda_sglang.lab.traces.readers.json_objects import JsonObject, TokenCount
from coda_sglang.lab.traces.trace import (
    HUMAN,
    MAX_GAP_S,
    SUB_AGENT,
    UNNAMED_TOOL,
    Round,
    Session,
    as_gap,
)

_INPUT_EVENTS = ("user_message", "tool_result")
_REPLY_EVENTS = ("reasoning", "text", "tool_call")
_Milliseconds = Annotated[float, msgspec.Meta(ge=-MAX_GAP_S * 1000, le=MAX_GAP_S * 1000)]


class _Event(msgspec.Struct, gc=False):
    event_type: str
    timestamp: datetime | None = None


class _ToolCall(msgspec.Struct, gc=False):
    tool_name: str | None = None
    emitted_at: datetime | None = None
    result_at: datetime | None = None
    tool_wall_latency_ms: _Milliseconds | None = None


class _Row(msgspec.Struct, gc=False):
    session_id: Annotated[str, msgspec.Meta(min_length=1)] | int
    round_index: Annotated[int, msgspec.Meta(ge=0)]
    input_tokens_total: TokenCount
    prefix_tokens: TokenCount
    output_tokens: TokenCount
    timing_events: list[_Event] | None = None
    tools: list[_ToolCall] | None = None
    parent_session_id: str | int | None = None


class _TimedRound(msgspec.Struct, gc=False):
    """The part of a row that is kept until the session's next round is known."""

    index: int
    sent_s: float | None
    replied_s: float | None
    round: Round
    """The round, whose gap so far is only the wait for its tools."""


_ROWS = msgspec.json.Decoder(_Row, strict=False)


def read(objects: Iterable[JsonObject]) -> list[Session]:
    """Returns the sessions, sorted by id."""
    sessions: defaultdict[str, list[_TimedRound]] = defaultdict(list)
    for source in objects:
        row = source.decode(_ROWS)
        if row.prefix_tokens > row.input_tokens_total:
            raise source.error("prefix_tokens is more than input_tokens_total")
        # Most sub-agents have their own id, but a sub-agent that is logged inline has its parent's.
        suffix = SUB_AGENT if row.parent_session_id == row.session_id else ""
        sessions[f"{row.session_id}{suffix}"].append(_time_round(row))
    return [_join(name, sessions.pop(name)) for name in sorted(sessions)]


def _time_round(row: _Row) -> _TimedRound:
    calls = row.tools or []
    inputs_s = []
    replies_s = [_seconds(call.emitted_at) for call in calls if call.emitted_at]
    for event in row.timing_events or ():
        if event.timestamp and event.event_type in _INPUT_EVENTS:
            inputs_s.append(_seconds(event.timestamp))
        elif event.timestamp and event.event_type in _REPLY_EVENTS:
            replies_s.append(_seconds(event.timestamp))
    replied_s = max(replies_s, default=None)
    if replies_s:
        # Input that came while the reply was being written did not start the request.
        reply_start_s = min(replies_s)
        inputs_s = [input_s for input_s in inputs_s if input_s <= reply_start_s]

    # Tools run in parallel, so the wait is the longest and not the sum.
    wait_s = max((_wait_s(call, replied_s) for call in calls), default=0.0)
    names = sorted({call.tool_name or UNNAMED_TOOL for call in calls})
    tool = None if row.tools is None else sys.intern("+".join(names) or HUMAN)
    input_len = row.input_tokens_total - row.prefix_tokens
    round_ = Round(row.prefix_tokens, input_len, row.output_tokens, as_gap(wait_s), tool)
    return _TimedRound(row.round_index, max(inputs_s, default=None), replied_s, round_)


def _wait_s(call: _ToolCall, replied_s: float | None) -> float:
    """Returns how long a tool call ran after the reply ended."""
    if replied_s is not None and call.result_at:
        return _seconds(call.result_at) - replied_s
    head_start_s = replied_s - _seconds(call.emitted_at) if replied_s and call.emitted_at else 0.0
    return (call.tool_wall_latency_ms or 0.0) / 1000 - head_start_s


def _join(name: str, timed: list[_TimedRound]) -> Session:
    # The published trace repeats some indexes. All rows are kept, whatever their order in the file.
    timed.sort(key=lambda t: (t.index, t.replied_s or 0.0, t.round.prompt_len, t.round.output_len))
    rounds = [each.round for each in timed]
    for at, (this, following) in enumerate(pairwise(timed)):
        if this.replied_s is not None and following.sent_s is not None:
            rounds[at] = replace(this.round, gap_s=as_gap(following.sent_s - this.replied_s))
    return Session(name, tuple(rounds), timed[0].sent_s)


def _seconds(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
