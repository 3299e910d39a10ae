"""The sessions that a worker remembers, and what each request changes in them."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple
from zlib import crc32

from coda_sglang.policy.sessions.continuation import CLOSING_TOKENS, FORK_TOKENS, least_repeated
from coda_sglang.policy.sessions.idle import IdleModel
from coda_sglang.policy.sessions.matching import Match, Relation, match
from coda_sglang.policy.sessions.rewrites import Rewrite, rewrite_of
from coda_sglang.policy.sessions.session import Session
from coda_sglang.policy.sessions.tool_calls import PERSON, UNKNOWN

MAX_SESSIONS = 1024
EXPIRY_MS, _EXPIRY_CHECK_MS = 30 * 60_000.0, 60_000.0
# Hit densities are estimated again at this interval.
ESTIMATE_MS = 5_000.0
# A repeated prompt is a retry if it comes within this time of the abort.
_RETRY_MS = 60_000.0
# The block size is chosen so that a full table has about this many blocks.
_MOST_BLOCKS = 16_384


class Arrival(NamedTuple):
    session: Session
    # A retry keeps the arrival time of its first try.
    ready_ms: float
    found: Match | None = None
    # An estimate of how many of the prompt's tokens have been computed before.
    seen_tokens: int = 0
    # The part of `seen_tokens` that is certain. A client may have re-rendered the last reply.
    repeated_tokens: int = 0
    rewrite: Rewrite | None = None

    @property
    def is_continuation(self) -> bool:
        return self.found is not None and self.found.is_continuation

    @property
    def last(self) -> Session | None:
        """The session that this request continues or follows, if there is one."""
        if self.found and (self.is_continuation or self.found.relation is Relation.FOLLOWS):
            return self.found.session
        return None


@dataclass
class SessionTable:
    """The table is bounded both in sessions and in the tokens that it keeps of them."""

    max_tokens: int
    fork_tokens: int = FORK_TOKENS
    idle: IdleModel = field(default_factory=IdleModel)
    # Least recently active first.
    _sessions: dict[Session, None] = field(default_factory=dict)
    _expiry_checked_ms: float = 0.0
    _hit_density: Callable[[str, float], float] | None = None
    _estimated_ms: float = 0.0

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
        """Returns the session that the prompt belongs or is related to, and changes nothing."""
        sessions = (session for session in self._sessions if session.namespace == namespace)
        return match(prompt, sessions, client_id, self.fork_tokens)

    def arrive(
        self, prompt: array[int], namespace: Hashable, now_ms: float, client_id: int | None = None
    ) -> Arrival:
        found = self.find(prompt, namespace, client_id)
        if found is None or not found.is_same_session:
            arrival = _new_session(found, prompt, namespace, now_ms)
        elif found.is_continuation:
            arrival = self._continue(found, prompt, now_ms)
        else:
            arrival = _repeat(found, now_ms)
        session = arrival.session
        session.client_id = session.client_id if client_id is None else client_id
        session.tokens, session.prompt_len, session.is_superseded = prompt, len(prompt), False
        history_len = session.history_len * session.has_continued
        session.least_repeated_len = least_repeated(len(prompt), history_len, self.fork_tokens)
        session.endings, session.is_followed = None, False
        session.blocks = _block_checksums(prompt, namespace, self.block_tokens)
        session.open_requests += 1
        session.unserved_since_ms = arrival.ready_ms
        self._sessions.pop(session, None)
        self._sessions[session] = None
        self._trim(now_ms)
        return arrival

    def _continue(self, found: Match, prompt: array[int], now_ms: float) -> Arrival:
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
        self.idle.observe(last.idle_cause, now_ms - last.idle_since_ms)
        return Arrival(session, now_ms, found, seen, session.history_len, rewrite)

    def start(self, session: Session) -> None:
        """Records that the session's last prompt has been admitted."""
        session.unserved_since_ms = None

    def leave(
        self, session: Session, reply: array[int], waits_on: str | None, now_ms: float
    ) -> None:
        session.open_requests -= 1
        session.idle_since_ms = now_ms
        # A very long queue may have pushed the session out of the table.
        self._sessions[session] = None
        # The abort of a first try must not undo what its retry has recorded.
        if waits_on is not None or len(session.tokens) == session.prompt_len:
            session.tokens = session.tokens[: session.prompt_len] + reply
            session.waits_on, session.endings = waits_on, None
        session.has_readable_calls |= waits_on not in (PERSON, UNKNOWN, None)

    def expire(self, now_ms: float) -> None:
        if now_ms - self._expiry_checked_ms < _EXPIRY_CHECK_MS:
            return
        self._expiry_checked_ms = now_ms
        for session in list(self._sessions):
            if not session.open_requests and now_ms - session.idle_since_ms >= EXPIRY_MS:
                self._forget_idle(session, now_ms)

    def clear(self) -> None:
        self._sessions.clear()

    def hit_densities(self, now_ms: float) -> dict[Session, float]:
        """Returns the hit density of each idle session that may still continue."""
        away = {
            session: (session.idle_cause, now_ms - session.idle_since_ms)
            for session in self._sessions
            if not session.open_requests and not session.is_superseded
        }
        if self._hit_density is None or now_ms - self._estimated_ms >= ESTIMATE_MS:
            self._hit_density, self._estimated_ms = self.idle.estimate(away.values()), now_ms
        return {session: self._hit_density(*absence) for session, absence in away.items()}

    def _trim(self, now_ms: float) -> None:
        """Bounds idle and open sessions separately, or a long queue would push out the residents.

        An open session's tokens are not counted, since its request holds them anyway.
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
        # Without these samples, the model would expect every session to come back.
        if session.waits_on is not None and not session.is_superseded:
            idle_ms = now_ms - session.idle_since_ms
            self.idle.observe(session.idle_cause, idle_ms, has_returned=False)


def _block_checksums(prompt: array[int], namespace: Hashable, block_tokens: int) -> array[int]:
    """Returns a checksum of the prompt up to the end of each block, equal on every rank."""
    checksum, tokens, blocks = crc32(repr(namespace).encode()), memoryview(prompt), array("L")
    for start in range(0, len(prompt), block_tokens):
        blocks.append(checksum := crc32(tokens[start : start + block_tokens], checksum))
    return blocks


def _repeat(found: Match, now_ms: float) -> Arrival:
    """A retry keeps the age of a first try that was never started."""
    session = found.session
    is_recent = session.open_requests or now_ms - session.idle_since_ms < _RETRY_MS
    since_ms = session.unserved_since_ms if is_recent else None
    seen = session.prompt_len * bool(session.waits_on)
    return Arrival(session, now_ms if since_ms is None else since_ms, found, seen, seen)


def _new_session(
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
        # The agent is already being served, so the session is cold only without the shared prefix.
        session.history_len, found.session.is_followed = repeated, True
    return Arrival(session, now_ms, found, found.shared, repeated)


def _successor(old: Session, prompt: array[int]) -> Session:
    """Returns a record for a rewritten history. The old one stays, to identify its dead KV."""
    return Session(
        old.namespace,
        first_prompt_len=min(old.first_prompt_len, len(prompt) - CLOSING_TOKENS),
        task_prompt_len=min(old.task_prompt_len, len(prompt)),
        client_id=old.client_id,
    )
