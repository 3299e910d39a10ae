"""The sessions that a worker remembers, and what each request changes in them."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from coda_sglang.policy.sessions.continuation import CLOSING_TOKENS, FORK_TOKENS, least_repeated
from coda_sglang.policy.sessions.footprint import blocks_of
from coda_sglang.policy.sessions.idle import IdleModel, Prospects
from coda_sglang.policy.sessions.matching import Match, Relation, match
from coda_sglang.policy.sessions.rewrites import Rewrite, rewrite_of
from coda_sglang.policy.sessions.session import Session
from coda_sglang.policy.sessions.tool_calls import PERSON, UNKNOWN

MAX_SESSIONS = 1024
EXPIRY_MS, _EXPIRY_CHECK_MS = 30 * 60_000.0, 60_000.0
# What has been learnt of absences is worked out anew this often.
PROSPECTS_MS = 5_000.0
# How soon after giving up a client is taken to be retrying.
_RETRY_MS = 60_000.0
# Prompts are compared in blocks, of which the table holds about this many.
_MOST_BLOCKS = 16_384


class Arrival(NamedTuple):
    session: Session
    # Earlier than now for a retry.
    ready_ms: float
    found: Match | None = None
    # About how much of the prompt has been computed before.
    seen_tokens: int = 0
    # The part of that which is sure: a client may write the reply anew.
    repeated_tokens: int = 0
    rewrite: Rewrite | None = None

    @property
    def is_continuation(self) -> bool:
        return self.found is not None and self.found.is_next_turn

    @property
    def last(self) -> Session | None:
        """The session whose reply its agent has just read."""
        is_after = self.found and (self.is_continuation or self.found.relation is Relation.FOLLOWS)
        return self.found.session if self.found and is_after else None


@dataclass
class SessionTable:
    """Bounded by a number of sessions, and by the tokens that it keeps of them."""

    max_tokens: int
    fork_tokens: int = FORK_TOKENS
    idle: IdleModel = field(default_factory=IdleModel)
    # Least recently active first.
    _sessions: dict[Session, None] = field(default_factory=dict)
    _expired_ms: float = 0.0
    _prospects: Prospects | None = None
    _prospects_ms: float = 0.0

    def __iter__(self) -> Iterator[Session]:
        return iter(self._sessions)

    def __contains__(self, session: object) -> bool:
        return session in self._sessions

    def __len__(self) -> int:
        return len(self._sessions)

    @property
    def block_tokens(self) -> int:
        return max(1, self.max_tokens // _MOST_BLOCKS)

    def find(
        self, prompt: array[int], namespace: Hashable, client_id: int | None = None
    ) -> Match | None:
        """Changes nothing."""
        sessions = (session for session in self._sessions if session.namespace == namespace)
        return match(prompt, sessions, client_id, self.fork_tokens)

    def arrive(
        self, prompt: array[int], namespace: Hashable, now_ms: float, client_id: int | None = None
    ) -> Arrival:
        found = self.find(prompt, namespace, client_id)
        if found is None or not found.is_same_session:
            arrival = _first_turn(found, prompt, namespace, now_ms)
        elif found.is_next_turn:
            arrival = self._next_turn(found, prompt, now_ms)
        else:
            arrival = _repeat(found, now_ms)
        session = arrival.session
        session.client_id = session.client_id if client_id is None else client_id
        session.tokens, session.prompt_len, session.is_superseded = prompt, len(prompt), False
        history_len = session.history_len * session.has_continued
        session.fork_len = least_repeated(len(prompt), history_len, self.fork_tokens)
        session.endings, session.is_followed = None, False
        session.blocks = blocks_of(prompt, namespace, self.block_tokens)
        session.open_requests += 1
        session.unserved_since_ms = arrival.ready_ms
        self._sessions.pop(session, None)
        self._sessions[session] = None
        self._trim(now_ms)
        return arrival

    def _next_turn(self, found: Match, prompt: array[int], now_ms: float) -> Arrival:
        last, rewrite = found.session, rewrite_of(found, prompt)
        if found.relation is Relation.APPENDS:
            session, seen = last, min(len(last.tokens), len(prompt))
        else:
            session, seen, last.is_superseded = _successor(last, prompt), found.shared, True
        session.history_len, session.has_continued = min(found.shared, last.prompt_len), True
        if last.waits_on in (PERSON, None):
            session.task_prompt_len = len(prompt)
        if last.waits_on is None:
            return Arrival(session, now_ms, found, rewrite=rewrite)
        self.idle.observe(last.absence, now_ms - last.idle_since_ms)
        return Arrival(session, now_ms, found, seen, session.history_len, rewrite)

    def start(self, session: Session) -> None:
        """Its last prompt is being computed."""
        session.unserved_since_ms = None

    def leave(
        self, session: Session, reply: array[int], waits_on: str | None, now_ms: float
    ) -> None:
        session.open_requests -= 1
        session.idle_since_ms = now_ms
        # A very long queue may have pushed it out of the table.
        self._sessions[session] = None
        # The abort of a first try must not undo what its retry has recorded.
        if waits_on is not None or len(session.tokens) == session.prompt_len:
            session.tokens = session.tokens[: session.prompt_len] + reply
            session.waits_on, session.endings = waits_on, None
        session.shows_calls |= waits_on not in (PERSON, UNKNOWN, None)

    def expire(self, now_ms: float) -> None:
        if now_ms - self._expired_ms < _EXPIRY_CHECK_MS:
            return
        self._expired_ms = now_ms
        for session in list(self._sessions):
            if not session.open_requests and now_ms - session.idle_since_ms >= EXPIRY_MS:
                self._forget_idle(session, now_ms)

    def clear(self) -> None:
        self._sessions.clear()

    def hit_densities(self, now_ms: float) -> dict[Session, float]:
        """For each idle session that may go on, what its KV is worth."""
        away = {
            session: (session.absence, now_ms - session.idle_since_ms)
            for session in self._sessions
            if not session.open_requests and not session.is_superseded
        }
        if self._prospects is None or now_ms - self._prospects_ms >= PROSPECTS_MS:
            self._prospects, self._prospects_ms = self.idle.prospects(away.values()), now_ms
        return {session: self._prospects.hit_density(*absence) for session, absence in away.items()}

    def _trim(self, now_ms: float) -> None:
        """Idle and open sessions are bounded apart, or a long queue would push out the residents.

        The tokens of an open one are its request's, and cost nothing more.
        """
        idle = [session for session in self._sessions if not session.open_requests]
        tokens = sum([len(session.tokens) for session in idle])
        for forgotten, session in enumerate(idle):
            if tokens <= self.max_tokens and len(idle) - forgotten <= MAX_SESSIONS:
                break
            tokens -= len(session.tokens)
            self._forget_idle(session, now_ms)
        for session in [s for s in self._sessions if s.open_requests][:-MAX_SESSIONS]:
            del self._sessions[session]

    def _forget_idle(self, session: Session, now_ms: float) -> None:
        del self._sessions[session]
        # Without these, the model would expect every session to come back.
        if session.waits_on is not None and not session.is_superseded:
            self.idle.observe(session.absence, now_ms - session.idle_since_ms, has_returned=False)


def _repeat(found: Match, now_ms: float) -> Arrival:
    """A retry keeps the age of a first try that was never started."""
    session = found.session
    is_recent = session.open_requests or now_ms - session.idle_since_ms < _RETRY_MS
    since_ms = session.unserved_since_ms if is_recent else None
    seen = session.prompt_len * bool(session.waits_on)
    return Arrival(session, now_ms if since_ms is None else since_ms, found, seen, seen)


def _first_turn(
    found: Match | None, prompt: array[int], namespace: Hashable, now_ms: float
) -> Arrival:
    length = len(prompt)
    session = Session(
        namespace, first_prompt_len=length, task_prompt_len=length, history_len=length
    )
    if found is None or not found.session.waits_on:
        return Arrival(session, now_ms, found)
    repeated = min(found.shared, found.session.prompt_len)
    if found.relation is Relation.FOLLOWS:
        # Its agent is already being served, so it is cold only if it lacks the start they share.
        session.history_len, found.session.is_followed = repeated, True
    return Arrival(session, now_ms, found, found.shared, repeated)


def _successor(old: Session, prompt: array[int]) -> Session:
    """The old record stays, so that its dead KV can be told from the live."""
    return Session(
        old.namespace,
        first_prompt_len=min(old.first_prompt_len, len(prompt) - CLOSING_TOKENS),
        task_prompt_len=min(old.task_prompt_len, len(prompt)),
        client_id=old.client_id,
    )
