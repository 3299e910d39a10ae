"""kv-cache-tester's ("weka") JSON: one object for each session, with prompts as block lists."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import msgspec

from coda_sglang.lab.traces.readers.json_objects import JsonObject, TokenCount
from coda_sglang.lab.traces.trace import (
    HUMAN,
    MAX_BLOCKS,
    MAX_EMPTY_SESSIONS,
    MAX_GAP_S,
    MAX_TOKENS,
    SUB_AGENT,
    UNNAMED_TOOL,
    Round,
    Session,
    TraceError,
)
from coda_sglang.lab.traces.tree import Link, Span, link_by_time, linked

_TOOL_BY_STOP = {"tool_use": UNNAMED_TOOL, "end_turn": HUMAN}
_Duration = Annotated[float, msgspec.Meta(ge=0, le=MAX_GAP_S)]
_Blocks = list[int | float | str]
_Moment = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class _Request(msgspec.Struct):
    t: _Moment
    prompt_len: TokenCount = msgspec.field(name="in")
    output_len: TokenCount = msgspec.field(name="out")
    hash_ids: msgspec.Raw
    """These ids are most of a file, so only two prompts' ids are parsed at a time."""
    stop: str | None = None
    api_time: _Duration | None = None
    think_time: _Duration | None = None
    """The gap before this request."""


class _Entry(msgspec.Struct):
    """An item of `requests`: a request, or a sub-agent with requests of its own."""

    type: str | None = None
    t: Any = None
    requests: list[msgspec.Raw] | None = None


class _Trace(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(min_length=1)] | int
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    requests: list[msgspec.Raw]


_TRACES = msgspec.json.Decoder(_Trace, strict=False)
_ENTRIES = msgspec.json.Decoder(_Entry)
_REQUESTS = msgspec.json.Decoder(_Request, strict=False)
_BLOCKS = msgspec.json.Decoder(_Blocks)


def read(path: Path, objects: Iterable[JsonObject]) -> list[Session]:
    """Returns the sessions, sorted by id. A sub-agent's id is its parent's id and a number."""
    sessions: list[Session] = []
    empty = 0
    for source in objects:
        trace = source.decode(_TRACES)
        reader = _AgentReader(source, trace.block_size)
        reader.read(str(trace.id), trace.requests, "requests")
        sessions += linked(reader.sessions, reader.links)
        if (empty := empty + reader.empty_agents) > MAX_EMPTY_SESSIONS:
            raise source.error(f"over {MAX_EMPTY_SESSIONS:,} sessions have no request")
    if not sessions:
        raise TraceError(path, None, "the file holds no rounds")
    return sorted(sessions, key=lambda session: session.id)


class _AgentReader:
    def __init__(self, source: JsonObject, block_size: int) -> None:
        self._source = source
        self._block_size = block_size
        self.empty_agents = 0
        self.sessions: list[Session] = []
        self.links: dict[int, Link] = {}

    def read(self, name: str, entries: list[msgspec.Raw], place: str) -> Span | None:
        """Adds an agent's sub-agents, then the agent. Returns its span, if it has a request."""
        requests = []
        subagents, children = 0, {}
        for at, text in enumerate(entries):
            here = f"{place}[{at}]"
            entry = self._source.decode_part(text, _ENTRIES, here)
            if entry.requests is not None:
                subagents += 1
                child = f"{name}{SUB_AGENT}-{subagents}"
                if span := self.read(child, entry.requests, f"{here}.requests"):
                    children[len(self.sessions) - 1] = _on_parents_clock(span, entry.t)
            elif entry.type == "subagent":
                raise self._source.error(f"{here} is a sub-agent with no list of requests", text)
            else:
                requests.append((here, self._source.decode_part(text, _REQUESTS, here)))
        self.empty_agents += not requests
        if not requests:
            return None
        requests.sort(key=lambda pair: pair[1].t)
        spans = [Span(request.t, request.t + (request.api_time or 0.0)) for _, request in requests]
        for number, span in children.items():
            self.links[number] = link_by_time(len(self.sessions), spans, span)
        self.sessions.append(Session(name, tuple(self._make_rounds(requests))))
        return Span(spans[0].sent_s, spans[-1].ended_s)

    def _make_rounds(self, requests: list[tuple[str, _Request]]) -> Iterator[Round]:
        gaps_s = [_gap_s(this, following) for (_, this), (_, following) in pairwise(requests)]
        previous: _Blocks = []
        for (place, request), gap_s in zip(requests, [*gaps_s, 0.0], strict=True):
            if bytes(request.hash_ids).count(b",") >= MAX_BLOCKS:
                raise self._source.error(f"{place}.hash_ids is over the limit of {MAX_BLOCKS:,}")
            blocks = self._source.decode_part(request.hash_ids, _BLOCKS, f"{place}.hash_ids")
            prefix_len = min(_shared(previous, blocks) * self._block_size, request.prompt_len)
            tool = _TOOL_BY_STOP.get((request.stop or "").strip().lower())
            input_len = request.prompt_len - prefix_len
            yield Round(prefix_len, input_len, request.output_len, gap_s, tool)
            previous = blocks


def _on_parents_clock(span: Span, began_s: object) -> Span:
    """Shifts a sub-agent's span if the file counts its times from the sub-agent's own start."""
    if isinstance(began_s, int | float) and span.sent_s < began_s <= MAX_GAP_S:
        return Span(span.sent_s + began_s, span.ended_s + began_s)
    return span


def _gap_s(request: _Request, following: _Request) -> float:
    if following.think_time is not None:
        return following.think_time
    return min(max(following.t - request.t - (request.api_time or 0.0), 0.0), MAX_GAP_S)


def _shared(first: _Blocks, second: _Blocks) -> int:
    """Returns how many leading blocks two prompts have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
