"""Ties sub-agents' sessions to the sessions that started them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from coda_sglang.lab.traces.trace import Session, SubAgent, as_gap

# A deeper chain is a fault in a log, and playing it would exhaust the stack.
MAX_DEPTH = 32


class Span(NamedTuple):
    """From a request to the end of its reply, or from a session's first to its last."""

    sent_s: float
    ended_s: float


class Link(NamedTuple):
    """The fields of a `SubAgent`, with the place of its parent in a list of sessions."""

    parent: int
    round: int
    start_after_s: float
    resume_after_s: float | None


def link_by_time(parent: int, rounds: Sequence[Span], child: Span) -> Link:
    """The last request that the parent sent before the child began is the one that started it."""
    index = max((at for at, span in enumerate(rounds) if span.sent_s <= child.sent_s), default=0)
    following = rounds[index + 1 : index + 2]
    has_waited = following and following[0].sent_s >= child.ended_s
    resume_after_s = as_gap(following[0].sent_s - child.ended_s) if has_waited else None
    return Link(parent, index, as_gap(child.sent_s - rounds[index].ended_s), resume_after_s)


def linked(sessions: Sequence[Session], links: Mapping[int, Link]) -> list[Session]:
    """`links` is by the child's place. One that is in a loop, or too deep, stays on its own."""
    children = defaultdict(list)
    for child, link in links.items():
        children[link.parent].append(child)
    result = list(sessions)

    def grow(place: int, depth: int) -> Session:
        sub_agents = tuple(
            SubAgent(grow(child, depth + 1), *links[child][1:])
            for child in (sorted(children[place]) if depth < MAX_DEPTH else ())
        )
        result[place] = replace(sessions[place], sub_agents=sub_agents, is_sub_agent=depth > 0)
        return result[place]

    for place in children.keys() - links.keys():
        grow(place, 0)
    return result
