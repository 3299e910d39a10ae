"""Finds a request's session: the one whose last prompt the request repeats.

Only the tokens can make a request a continuation. A client's id rules out the sessions of other
ids, and links a new conversation to its agent's last one.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from coda_sglang.policy.sessions.continuation import earliest_fork
from coda_sglang.policy.sessions.passages import moved_into
from coda_sglang.policy.sessions.session import Session, common_length, same_start

# A shorter prompt, such as a health check's, is the start of too many others to be a history.
_LEAST_HISTORY_TOKENS = 4


class Relation(Enum):
    # The last prompt again: a retry, another sample, or someone else's identical prompt.
    REPEATS = auto()
    # The session's next request, with the last prompt at its start.
    APPENDS = auto()
    # The session's next request, in which an earlier edit has shifted the last prompt's text.
    REWRITES = auto()
    # A new session that extends a prompt which is still open, or which has another id.
    FORKS = auto()
    # A new session with the id and the start of an idle one: a compaction, or a sub-agent.
    FOLLOWS = auto()


class Match(NamedTuple):
    session: Session
    relation: Relation
    # The length of the common prefix.
    shared: int

    @property
    def is_continuation(self) -> bool:
        return self.relation in (Relation.APPENDS, Relation.REWRITES)

    @property
    def is_same_session(self) -> bool:
        return self.is_continuation or self.relation is Relation.REPEATS


def match(
    prompt: array[int], sessions: Iterable[Session], client_id: int | None, fork_tokens: int
) -> Match | None:
    """`sessions` are those of the prompt's namespace, least recently active first."""
    own, others = list[Session](), list[Session]()
    for known in sessions:
        may_be_own = client_id is None or known.client_id in (None, client_id)
        (own if may_be_own else others).append(known)

    def related(session: Session, relation: Relation) -> Match:
        return Match(session, relation, common_length(session.tokens, prompt))

    if session := _longest_prefix_match(prompt, own):
        if len(prompt) == session.prompt_len:
            return related(session, Relation.REPEATS)
        return related(session, Relation.FORKS if session.open_requests else Relation.APPENDS)
    live = [s for s in own if not s.is_superseded]
    moved = moved_into(prompt, [s for s in live if not s.open_requests])
    if rewritten := [related(session, Relation.REWRITES) for session in moved]:
        return max(rewritten, key=lambda found: found.shared)
    if session := _longest_prefix_match(prompt, others):
        return related(session, Relation.FORKS)
    # The start must match, since a side request, such as for a title, has another system prompt.
    start = len(prompt) - earliest_fork(len(prompt), fork_tokens)
    same_id = (s for s in reversed(live) if s.client_id is not None and s.client_id == client_id)
    session = next((s for s in same_id if same_start(s.tokens, prompt, start)), None)
    return related(session, Relation.FOLLOWS) if session and not session.open_requests else None


def _longest_prefix_match(prompt: array[int], sessions: Sequence[Session]) -> Session | None:
    """Returns the session whose last prompt matches furthest. Ties go to an idle session."""
    best, most, length = None, 0, len(prompt)
    for session in sessions:
        tokens, last_len = session.tokens, session.prompt_len
        # A prompt of equal length is either the same one or another session's.
        least = session.least_repeated_len if length > last_len else length
        # Comparing one token rules out most sessions, which keeps a full table cheap to search.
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
    # A prefix that another session also has, such as a system prompt, identifies neither.
    is_common_prefix = any(s is not best and same_start(s.tokens, prompt, most) for s in sessions)
    return None if is_common_prefix else best
