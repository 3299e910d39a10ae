"""One conversation, as a worker remembers it."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from coda_sglang.policy.sessions.tool_calls import UNKNOWN

FOLLOWED = "(followed)"
# Tokens compared to rule a session out before its whole prompt is.
_PROBE_TOKENS = 16


@dataclass(slots=True, eq=False)
class Task:
    """Its requests that have ended: how many, their allowance and the time that they took."""

    requests: int = 0
    allowed_ms: float = 0.0
    taken_ms: float = 0.0
    # It has been counted as on time or late.
    is_judged: bool = False
    began_ms: float = 0.0
    # An operator has let it in, so its requests go first.
    is_admitted: bool = False
    # This worker refused it, and has started none of its requests. It may be running elsewhere.
    is_refused: bool = False

    @property
    def length_ms(self) -> float:
        """A task that is late counts by the time taken, so that the wait stays on few tasks."""
        return max(self.allowed_ms, self.taken_ms)


@dataclass(slots=True, eq=False, weakref_slot=True)
class Session:
    # Requests in different namespaces share no KV.
    namespace: Hashable
    # The last prompt, followed by its reply once there is one.
    tokens: array[int] = field(default_factory=lambda: array("q"))
    prompt_len: int = 0
    first_prompt_len: int = 0
    # The prompt in which its person last spoke, as far as is known.
    task_prompt_len: int = 0
    has_continued: bool = False
    # How much of the last prompt a continuation repeats at the least.
    fork_len: int = 0
    # How much of the last prompt the cache would have, if the session were resident.
    history_len: int = 0
    # The last prompt's checksums, which say what it has in common with other prompts.
    blocks: Sequence[int] = ()
    task: Task | None = None
    # Its tool calls are known to be readable, so a reply with none is for its person.
    shows_calls: bool = False
    # It joined a task that another session began, so its last reply does not end that task.
    is_sub_agent: bool = False
    client_id: int | None = None
    # Of its last request.
    priority: int = 0
    open_requests: int = 0
    # When the last prompt first arrived, for as long as it has not been started.
    unserved_since_ms: float | None = None
    # When its last request ended, and what on. None if that request was aborted.
    idle_since_ms: float = 0.0
    waits_on: str | None = None
    # Its agent has begun another conversation since: a sub-agent's, or a compacted history.
    is_followed: bool = False
    # A later prompt rewrote this history, and carries the session on in a record of its own.
    # This one may yet go on too.
    is_superseded: bool = False
    # Hashes of how `tokens` ends, once they have been needed.
    endings: tuple[int, ...] | None = None

    @property
    def absence(self) -> str:
        """The kind of absence by which its return is predicted.

        A parent comes back and a compacted history does not, so how often each happens is learnt.
        """
        return FOLLOWED if self.is_followed else self.waits_on or UNKNOWN


def same_start(ours: array[int], theirs: array[int], length: int) -> bool:
    probe = slice(max(0, length - _PROBE_TOKENS), length)
    return ours[probe] == theirs[probe] and ours[:length] == theirs[:length]


def common_length(ours: array[int], theirs: array[int]) -> int:
    lengths = range(1, min(len(ours), len(theirs)) + 1)
    return bisect_left(lengths, True, key=lambda length: not same_start(ours, theirs, length))
