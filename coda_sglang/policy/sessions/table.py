"""Recognises sessions from their prompts. A client's id makes that surer, but is not needed."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from coda_sglang.policy.sessions.continuation import FORK_TOKENS, earliest_fork, least_shared
from coda_sglang.policy.sessions.idle import IdleModel, Prospects
from coda_sglang.policy.sessions.ids import may_be_same
from coda_sglang.policy.sessions.tool_calls import PERSON, UNKNOWN

MAX_SESSIONS = 1024
EXPIRY_MS, _EXPIRY_CHECK_MS = 30 * 60_000.0, 60_000.0
# What has been learnt of absences is worked out anew this often.
PROSPECTS_MS = 5_000.0
# How soon after giving up a client is taken to be retrying.
_RETRY_MS = 60_000.0
# Tokens compared to rule a session out before its whole prompt is.
_PROBE_TOKENS = 16
# A shorter prompt is cheap to compute again.
_LONG_PROMPT_TOKENS = 1024
# A passage near a prompt's end, clear of its closing tokens, and how far an edit may move it.
_PASSAGE, _MOST_SHIFT = slice(-96, -32), 4096
# Searching for it is slow, so only the latest idle sessions' passages are looked for.
_MOST_SEARCHED = 64
# A shorter prompt, such as a health check's, is the start of too many others to be a history.
_LEAST_HISTORY_TOKENS = 4
# A system prompt is taken to be at least one part in this many of a first prompt.
_SYSTEM_PROMPT_SHARE = 8


@dataclass(slots=True, eq=False, weakref_slot=True)
class Session:
    # Requests in different namespaces share no KV.
    namespace: Hashable
    # The last prompt, followed by its reply once there is one.
    tokens: array[int] = field(default_factory=lambda: array("q"))
    prompt_len: int = 0
    first_prompt_len: int = 0
    has_continued: bool = False
    # How much of the last prompt a continuation repeats at the least.
    fork_len: int = 0
    # How much of the last prompt the cache would have, if the session were resident.
    history_len: int = 0
    # What the cache had of its first prompt, from other sessions. None until that has started.
    shared_tokens: int | None = None
    client_id: int | None = None
    # Of its last request.
    priority: int = 0
    open_requests: int = 0
    # When the last prompt first arrived, for as long as it has not been started.
    unserved_since_ms: float | None = None
    # When its last request ended, and what on. None if that request was aborted.
    idle_since_ms: float = 0.0
    waits_on: str | None = None
    # A later prompt rewrote this history. It is only a guess, so the session may yet go on.
    is_superseded: bool = False


class Arrival(NamedTuple):
    session: Session
    # Earlier than now for a retry.
    ready_ms: float
    is_continuation: bool
    # About how much of the prompt has been computed before.
    seen_tokens: int = 0
    # The part of that which is sure: a client may write the reply anew.
    repeated_tokens: int = 0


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
            _same_start(s.tokens, prompt, shared) for s in others
        ):
            return None
        return session

    def broken_at(
        self, prompt: array[int], namespace: Hashable, client_id: int | None = None
    ) -> int | None:
        """Where `prompt` leaves an idle session that it would continue, but for an early change."""
        text, width = prompt.tobytes(), prompt.itemsize
        known = reversed(self._known(namespace, client_id))
        idle = (s for s in known if s.prompt_len >= _LONG_PROMPT_TOKENS and not s.open_requests)
        for session in islice(idle, _MOST_SEARCHED):
            length = session.prompt_len
            passage = session.tokens[length + _PASSAGE.start : length + _PASSAGE.stop]
            first = max(0, length + _PASSAGE.start - _MOST_SHIFT)
            # A next turn goes on past the old end, which a mere common ending does not.
            last = min(length + _MOST_SHIFT, len(prompt) - 1) + _PASSAGE.stop
            if first < last and text.find(passage.tobytes(), first * width, last * width) >= 0:
                shared = common_length(session.tokens, prompt)
                return shared if shared < length / 2 else None
        return None

    def arrive(
        self, prompt: array[int], namespace: Hashable, now_ms: float, client_id: int | None = None
    ) -> Arrival:
        session = parent = self.find(prompt, namespace, client_id)
        ready_ms, is_continuation = now_ms, False
        if session is not None and len(prompt) == session.prompt_len:
            # A retry, another sample or someone else's identical prompt; not a tool's return.
            is_recent = session.open_requests or now_ms - session.idle_since_ms < _RETRY_MS
            if session.unserved_since_ms is not None and is_recent:
                ready_ms = session.unserved_since_ms
        elif session is None or session.open_requests:
            # A branch off a request that is still open goes its own way.
            history_len = len(prompt)
            if session is None and (rewritten := self._rewritten_by(prompt, namespace, client_id)):
                rewritten.is_superseded = True
                history_len = common_length(rewritten.tokens, prompt)
            if session is None and client_id is not None:
                parent = self.find(prompt, namespace)
            session = Session(namespace, first_prompt_len=len(prompt), history_len=history_len)
        else:
            is_continuation = session.has_continued = True
            session.history_len = self._shared(session, prompt)
            if session.waits_on is not None:
                self.idle.observe(session.waits_on, now_ms - session.idle_since_ms)
        seen_tokens = repeated = 0
        if parent is not None and parent.waits_on:
            seen_tokens, repeated = (
                min(len(parent.tokens), len(prompt)),
                self._shared(parent, prompt),
            )
        session.client_id = session.client_id if client_id is None else client_id
        session.tokens, session.prompt_len, session.is_superseded = prompt, len(prompt), False
        session.fork_len = earliest_fork(len(prompt), self.fork_tokens)
        session.open_requests += 1
        session.unserved_since_ms = ready_ms
        self._sessions.pop(session, None)
        self._sessions[session] = None
        self._trim(now_ms)
        return Arrival(session, ready_ms, is_continuation, seen_tokens, repeated)

    def start(self, session: Session, cached_tokens: int) -> int:
        """Its last prompt is being computed. Returns what it shares with other sessions."""
        session.unserved_since_ms = None
        if session.shared_tokens is None:
            session.shared_tokens = cached_tokens
        return session.shared_tokens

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
            session.waits_on = waits_on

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
        if shared is None or not _same_start(session.tokens, prompt, shared):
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
        own = [s for s in live if client_id is not None and s.client_id == client_id]
        return self._replaced(prompt, own) if own else self._alone_in_sharing(prompt, live)

    def _replaced(self, prompt: array[int], own: list[Session]) -> Session | None:
        """Of one client's conversations, the one that was edited or compacted into `prompt`."""
        shares = {session: common_length(session.tokens, prompt) for session in reversed(own)}
        best = max(shares, key=shares.__getitem__)
        # A title request has another system prompt, and a sub-agent's parent waits on a tool.
        is_compacted = (
            shares[best] >= min(self.fork_tokens, best.first_prompt_len / _SYSTEM_PROMPT_SHARE)
            and best.waits_on in (PERSON, UNKNOWN)
            and len(prompt) < best.prompt_len
        )
        is_edited = best.first_prompt_len <= shares[best] < best.prompt_len
        return best if (is_compacted or is_edited) and not best.open_requests else None

    def _alone_in_sharing(self, prompt: array[int], live: list[Session]) -> Session | None:
        """The idle session that alone shares more with `prompt` than a preamble."""
        if len(live) < 2:
            return None
        best, longest, preamble = None, 0, 0
        for session in live:
            if preamble + self.fork_tokens >= len(prompt):
                return None
            tokens = session.tokens
            has_next = preamble < len(tokens) and tokens[preamble] == prompt[preamble]
            if has_next and _same_start(tokens, prompt, preamble):
                shared = common_length(tokens, prompt)
                preamble = min(shared, longest)
                if shared > longest:
                    best, longest = session, shared
        if best is None or best.open_requests or longest <= preamble + self.fork_tokens:
            return None
        return best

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


def _same_start(ours: array[int], theirs: array[int], length: int) -> bool:
    probe = slice(max(0, length - _PROBE_TOKENS), length)
    return ours[probe] == theirs[probe] and ours[:length] == theirs[:length]


def common_length(ours: array[int], theirs: array[int]) -> int:
    lengths = range(1, min(len(ours), len(theirs)) + 1)
    return bisect_left(lengths, True, key=lambda length: not _same_start(ours, theirs, length))
