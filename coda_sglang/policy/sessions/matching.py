"""The one rule for whose request a prompt is: that of the session whose last turn it repeats.

Prompts decide. A client's id rules out the sessions of other ids, and lets a new conversation
follow its agent's last one. It never makes a prompt a session's turn.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from coda_sglang.policy.sessions.continuation import earliest_fork
from coda_sglang.policy.sessions.ids import may_be_same
from coda_sglang.policy.sessions.passages import moved_into
from coda_sglang.policy.sessions.session import Session, common_length, same_start

# A shorter prompt, such as a health check's, is the start of too many others to be a history.
_LEAST_HISTORY_TOKENS = 4


class Relation(Enum):
    # The last prompt again: a retry, another sample, or someone else's identical prompt.
    REPEATS = auto()
    # The session's next turn, with the last one in its place.
    APPENDS = auto()
    # Its next turn too, but a change further up has moved the last one.
    REWRITES = auto()
    # A new session that appends to a request which is still open, or to another id's.
    FORKS = auto()
    # A new session with the id and the start of an idle one: a compaction, or a sub-agent.
    FOLLOWS = auto()


class Match(NamedTuple):
    session: Session
    relation: Relation
    # The tokens with which both start.
    shared: int

    @property
    def is_next_turn(self) -> bool:
        return self.relation in (Relation.APPENDS, Relation.REWRITES)

    @property
    def is_same_session(self) -> bool:
        return self.is_next_turn or self.relation is Relation.REPEATS


def match(
    prompt: array[int], sessions: Iterable[Session], client_id: int | None, fork_tokens: int
) -> Match | None:
    """`sessions` are those of the prompt's namespace, least recently active first."""
    own, others = list[Session](), list[Session]()
    for known in sessions:
        (own if may_be_same(known.client_id, client_id) else others).append(known)

    def related(session: Session, relation: Relation) -> Match:
        return Match(session, relation, common_length(session.tokens, prompt))

    if session := _in_place(prompt, own):
        if len(prompt) == session.prompt_len:
            return related(session, Relation.REPEATS)
        return related(session, Relation.FORKS if session.open_requests else Relation.APPENDS)
    live = [s for s in own if not s.is_superseded]
    moved = moved_into(prompt, [s for s in live if not s.open_requests])
    if rewritten := [related(session, Relation.REWRITES) for session in moved]:
        return max(rewritten, key=lambda found: found.shared)
    if session := _in_place(prompt, others):
        return related(session, Relation.FORKS)
    # A request on the side, such as for a title, has another system prompt.
    start = len(prompt) - earliest_fork(len(prompt), fork_tokens)
    named = (s for s in reversed(live) if s.client_id is not None and s.client_id == client_id)
    session = next((s for s in named if same_start(s.tokens, prompt, start)), None)
    return related(session, Relation.FOLLOWS) if session and not session.open_requests else None


def _in_place(prompt: array[int], sessions: Sequence[Session]) -> Session | None:
    """The session whose last prompt it repeats furthest, and between equals an idle one."""
    best, most, length = None, 0, len(prompt)
    for session in sessions:
        tokens, last_len = session.tokens, session.prompt_len
        # A prompt of equal length is either the same one or another session's.
        least = session.fork_len if length > last_len else length
        # One token rules out most, so a full table is cheap.
        if last_len > length or tokens[least - 1] != prompt[least - 1]:
            continue
        wins_tie = best is not None and best.open_requests and not session.open_requests
        needed = max(least, most if wins_tie else most + 1, min(length, _LEAST_HISTORY_TOKENS))
        is_possible = needed <= last_len and tokens[needed - 1] == prompt[needed - 1]
        if is_possible and same_start(tokens, prompt, needed):
            best, most = session, needed
            while most < last_len and tokens[most] == prompt[most]:
                most += 1
    if best is None or most == best.prompt_len:
        return best
    # Tokens that another session starts with too are a preamble, and identify neither.
    is_preamble = any(s is not best and same_start(s.tokens, prompt, most) for s in sessions)
    return None if is_preamble else best
