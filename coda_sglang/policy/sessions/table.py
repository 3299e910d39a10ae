"""Recognises sessions from their prompts. A client's id makes that surer, but is not needed."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from coda_sglang.policy.sessions.continuation import (
    CLOSING_TOKENS,
    FORK_TOKENS,
    earliest_fork,
    least_shared,
)
from coda_sglang.policy.sessions.footprint import blocks_of
from coda_sglang.policy.sessions.idle import IdleModel, Prospects
from coda_sglang.policy.sessions.ids import may_be_same
from coda_sglang.policy.sessions.rewrites import Rewrite, rewrite_of, rewritten_by
from coda_sglang.policy.sessions.session import Session, common_length, same_start
from coda_sglang.policy.sessions.tool_calls import PERSON, UNKNOWN

MAX_SESSIONS = 1024
EXPIRY_MS, _EXPIRY_CHECK_MS = 30 * 60_000.0, 60_000.0
# What has been learnt of absences is worked out anew this often.
PROSPECTS_MS = 5_000.0
# How soon after giving up a client is taken to be retrying.
_RETRY_MS = 60_000.0
# A shorter prompt, such as a health check's, is the start of too many others to be a history.
_LEAST_HISTORY_TOKENS = 4
# Prompts are compared in blocks, of which the table holds about this many.
_MOST_BLOCKS = 16_384


class Arrival(NamedTuple):
    session: Session
    # Earlier than now for a retry.
    ready_ms: float
    # The session as it was at its turn before, if this is a next turn.
    continues: Session | None = None
    # About how much of the prompt has been computed before.
    seen_tokens: int = 0
    # The part of that which is sure: a client may write the reply anew.
    repeated_tokens: int = 0
    rewrite: Rewrite | None = None

    @property
    def is_continuation(self) -> bool:
        return self.continues is not None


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
    ) -> Session | None:
        """The session that `prompt` continues or repeats. Changes nothing."""
        known = self._known(namespace, client_id)
        session, shared = self._longest_match(prompt, known)
        if session is None:
            return None
        # A template may rewrite a first prompt's end once. Prompts that keep forking inside it
        # are first prompts themselves, on one long preamble.
        if session.has_continued and shared < session.first_prompt_len:
            return None
        # Tokens that another session starts with too are a preamble, and identify neither.
        others = (other for other in known if other is not session)
        if shared < session.prompt_len and any(
            same_start(s.tokens, prompt, shared) for s in others
        ):
            return None
        return session

    def session_of(
        self, prompt: array[int], namespace: Hashable, client_id: int | None = None
    ) -> Session | None:
        """The same, or else the session whose history it has rewritten."""
        return self.find(prompt, namespace, client_id) or self._rewritten_by(
            prompt, namespace, client_id
        )

    def arrive(
        self, prompt: array[int], namespace: Hashable, now_ms: float, client_id: int | None = None
    ) -> Arrival:
        found = self.find(prompt, namespace, client_id)
        if found is not None and len(prompt) == found.prompt_len:
            arrival = self._repeat(found, now_ms)
        elif found is not None and not found.open_requests:
            arrival = self._next_turn(found, found, prompt, now_ms)
        elif found is None and (old := self._rewritten_by(prompt, namespace, client_id)):
            arrival = self._next_turn(old, _successor(old, prompt), prompt, now_ms)
            old.is_superseded = True
        else:
            # A branch off a request that is still open, or under a new id, goes its own way.
            parent = found or (None if client_id is None else self.find(prompt, namespace))
            arrival = self._first_turn(parent, prompt, namespace, now_ms)
        session = arrival.session
        session.client_id = session.client_id if client_id is None else client_id
        session.tokens, session.prompt_len, session.is_superseded = prompt, len(prompt), False
        session.fork_len, session.endings = earliest_fork(len(prompt), self.fork_tokens), None
        session.blocks = blocks_of(prompt, namespace, self.block_tokens)
        session.open_requests += 1
        session.unserved_since_ms = arrival.ready_ms
        self._sessions.pop(session, None)
        self._sessions[session] = None
        self._trim(now_ms)
        return arrival

    def _repeat(self, session: Session, now_ms: float) -> Arrival:
        """A retry, another sample or someone else's identical prompt; not a tool's return."""
        is_recent = session.open_requests or now_ms - session.idle_since_ms < _RETRY_MS
        since_ms = session.unserved_since_ms if is_recent else None
        seen = session.prompt_len * bool(session.waits_on)
        return Arrival(session, now_ms if since_ms is None else since_ms, None, seen, seen)

    def _next_turn(
        self, last: Session, session: Session, prompt: array[int], now_ms: float
    ) -> Arrival:
        rewrite = rewrite_of(last, prompt, is_near_end=session is last)
        shared = (
            self._shared(last, prompt) if session is last else common_length(last.tokens, prompt)
        )
        seen = min(len(last.tokens), len(prompt)) if session is last else shared
        session.history_len, session.has_continued = shared, True
        if last.waits_on in (PERSON, None):
            session.task_prompt_len = len(prompt)
        if last.waits_on is None:
            return Arrival(session, now_ms, last, rewrite=rewrite)
        self.idle.observe(last.waits_on, now_ms - last.idle_since_ms)
        return Arrival(session, now_ms, last, seen, shared, rewrite)

    def _first_turn(
        self, parent: Session | None, prompt: array[int], namespace: Hashable, now_ms: float
    ) -> Arrival:
        length = len(prompt)
        session = Session(
            namespace, first_prompt_len=length, task_prompt_len=length, history_len=length
        )
        if parent is None or not parent.waits_on:
            return Arrival(session, now_ms)
        seen = min(len(parent.tokens), length)
        return Arrival(session, now_ms, None, seen, self._shared(parent, prompt))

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
            session: (session.waits_on or UNKNOWN, now_ms - session.idle_since_ms)
            for session in self._sessions
            if not session.open_requests and not session.is_superseded
        }
        if self._prospects is None or now_ms - self._prospects_ms >= PROSPECTS_MS:
            self._prospects, self._prospects_ms = self.idle.prospects(away.values()), now_ms
        return {session: self._prospects.hit_density(*absence) for session, absence in away.items()}

    def _longest_match(
        self, prompt: array[int], known: list[Session]
    ) -> tuple[Session | None, int]:
        """Between equals, an idle session. One token rules out most, so a full table is cheap."""
        best, most, length = None, 0, len(prompt)
        for session in known:
            least = length if session.prompt_len == length else session.fork_len
            if session.prompt_len > length or session.tokens[least - 1] != prompt[least - 1]:
                continue
            wins_tie = best is not None and best.open_requests and not session.open_requests
            needed = most if wins_tie else most + 1
            last = (needed if needed > least else least) - 1
            if (
                last < session.prompt_len
                and session.tokens[last] == prompt[last]
                and (shared := self._shared(session, prompt)) >= needed
            ):
                best, most = session, shared
        return best, most

    def _shared(self, session: Session, prompt: array[int]) -> int:
        """How much of the session's last prompt `prompt` repeats; 0 if it forks too early."""
        length = session.prompt_len
        if length < min(len(prompt), _LEAST_HISTORY_TOKENS):
            return 0
        shared = least_shared(length, len(prompt), self.fork_tokens)
        if shared is None or not same_start(session.tokens, prompt, shared):
            return 0
        while shared < length and session.tokens[shared] == prompt[shared]:
            shared += 1
        return shared

    def _known(self, namespace: Hashable, client_id: int | None) -> list[Session]:
        known = [session for session in self._sessions if session.namespace == namespace]
        if client_id is None:
            return known
        return [session for session in known if may_be_same(session.client_id, client_id)]

    def _rewritten_by(
        self, prompt: array[int], namespace: Hashable, client_id: int | None
    ) -> Session | None:
        live = [s for s in self._known(namespace, client_id) if not s.is_superseded]
        return rewritten_by(prompt, live, client_id, self.fork_tokens)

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
            self.idle.observe(session.waits_on, now_ms - session.idle_since_ms, has_returned=False)


def _successor(old: Session, prompt: array[int]) -> Session:
    """The old record stays, so that its dead KV can be told from the live."""
    return Session(
        old.namespace,
        first_prompt_len=min(old.first_prompt_len, len(prompt) - CLOSING_TOKENS),
        task_prompt_len=min(old.task_prompt_len, len(prompt)),
        client_id=old.client_id,
    )
