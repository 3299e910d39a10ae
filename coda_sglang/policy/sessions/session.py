"""A worker's records of a session and of a task."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from coda_sglang.policy.sessions.tool_calls import UNKNOWN

FOLLOWED = "(followed)"
# This many tokens are compared first, to rule a session out before comparing its whole prompt.
_PROBE_TOKENS = 16


@dataclass(slots=True, eq=False)
class Task:
    """A task's finished requests: their count, their total allowance and their total latency."""

    requests: int = 0
    allowed_ms: float = 0.0
    taken_ms: float = 0.0
    # The task has been counted as on time or late.
    is_counted: bool = False
    began_ms: float = 0.0
    # An operator has admitted the task, so its requests go first.
    is_admitted: bool = False
    # This worker refused the task and has started none of its requests. It may run elsewhere.
    is_refused: bool = False

    @property
    def length_ms(self) -> float:
        """A late task's length is its latency, so it stays behind and few tasks are delayed."""
        return max(self.allowed_ms, self.taken_ms)


@dataclass(slots=True, eq=False, weakref_slot=True)
class Session:
    # Requests in different namespaces share no KV.
    namespace: Hashable
    # The last prompt, followed by its reply once there is one.
    tokens: array[int] = field(default_factory=lambda: array("q"))
    prompt_len: int = 0
    first_prompt_len: int = 0
    # The length of the prompt in which the person last spoke, as far as is known.
    task_prompt_len: int = 0
    has_continued: bool = False
    # The fewest tokens of the last prompt that a continuation must repeat.
    least_repeated_len: int = 0
    # The tokens of the last prompt that would be cached if the session were resident.
    history_len: int = 0
    # Checksums of the last prompt's blocks, used to count a shared prefix once.
    blocks: Sequence[int] = ()
    task: Task | None = None
    # Coda can recognise this session's tool calls, so a reply with none waits on the person.
    has_readable_calls: bool = False
    # The session joined a task that another began, so its last reply does not end that task.
    is_sub_agent: bool = False
    client_id: int | None = None
    # The priority of the last request.
    priority: int = 0
    open_requests: int = 0
    # When the last prompt first arrived. None once that prompt has been admitted.
    unserved_since_ms: float | None = None
    # When the last request ended, and the tool or person that it waits on (None after an abort).
    idle_since_ms: float = 0.0
    waits_on: str | None = None
    # The agent has since begun another conversation: a sub-agent's, or a compacted history.
    is_followed: bool = False
    # A later prompt rewrote this history, and the session goes on in a new record. A request may
    # still continue this record too.
    is_superseded: bool = False
    # Hashes of the last passage of the prompt and of the reply, computed on first use.
    endings: tuple[int, ...] | None = None

    @property
    def idle_cause(self) -> str:
        """The category by which the session's return is predicted: usually the tool's name.

        Followed sessions have their own, as a sub-agent's parent returns and a compacted one does
        not.
        """
        return FOLLOWED if self.is_followed else self.waits_on or UNKNOWN


def same_start(ours: array[int], theirs: array[int], length: int) -> bool:
    probe = slice(max(0, length - _PROBE_TOKENS), length)
    return ours[probe] == theirs[probe] and ours[:length] == theirs[:length]


def common_length(ours: array[int], theirs: array[int]) -> int:
    lengths = range(1, min(len(ours), len(theirs)) + 1)
    return bisect_left(lengths, True, key=lambda length: not same_start(ours, theirs, length))
