"""Links sub-agents' sessions to the sessions that started them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from coda_sglang.lab.traces.trace import Session, SubAgent, as_gap

# A deeper chain is a fault in a log, and replaying it would exhaust the stack.
MAX_DEPTH = 32


class Span(Struct):
    """When a request, or a session's first request, was sent, and when the last reply ended."""

    sent_s: float
    ended_s: float


class Link(NamedTuple):
    """The fields of a `SubAgent`, with the index of its parent in a list of sessions."""

    parent: int
    round: int
    start_after_s: float
    resume_after_s: float | None


def link_by_time(parent: int, rounds: Sequence[Span], child: Span) -> Link:
    """Links the child to the last request that the parent sent before the child began."""
    index = max((at for at, span in enumerate(rounds) if span.sent_s <= child.sent_s), default=0)
    following = rounds[index + 1 : index + 2]
    has_waited = following and following[0].sent_s >= child.ended_s
    resume_after_s = as_gap(following[0].sent_s - child.ended_s) if has_waited else None
    return Link(parent, index, as_gap(child.sent_s - rounds[index].ended_s), resume_after_s)


def linked(sessions: Sequence[Session], links: Mapping[int, Link]) -> list[Session]:
    """Applies `links`, keyed by the child's index. A child in a loop or too deep is skipped."""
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
