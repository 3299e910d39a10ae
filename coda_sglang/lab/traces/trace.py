"""The types that every trace format is read into, and the limits on a trace."""

from pathlib import Path

import msgspec

from coda_sglang.errors import CommandError

MAX_LINE_CHARS = 65_536
"""The longest line of a CSV. JSON is limited by object, since one line may hold a whole trace."""
MAX_LOG_LINE_CHARS = 12_000_000
"""The longest line of an agent's log. Parsing takes up to 12 bytes for each character."""
HEAD_LINES = 100
"""A file's format is detected from this many lines, since the first may be a title or damaged."""
MAX_OBJECT_BYTES = 128 * 2**20
MAX_OBJECT_VALUES, MAX_OBJECT_PARTS = 20_000_000, 1_000_000
"""The most values, and nested objects, in a JSON object. Parsing more takes gigabytes."""
MAX_BLOCKS = 1_000_000
MAX_BLANK_LINES = 2**21
"""Twice the rows of a spreadsheet."""
MAX_EMPTY_SESSIONS = 100_000
MAX_EXPANSION = 300
"""The largest ratio of decompressed to compressed size."""
MAX_TOKENS = 10_000_000
"""The largest prompt, and the largest reply."""
MAX_GAP_S = 365 * 24 * 3600

HUMAN = "human"
"""The tool of a reply that made no tool call, and so waits for a person."""
UNNAMED_TOOL = "tool"
"""The tool of a reply that made a call whose name was not recorded."""
SUB_AGENT = "/subagent"
"""This text is part of the id of a session that another session started."""


class TraceError(CommandError):
    """A trace that cannot be read, with the place and the cause."""

    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        super().__init__(path, line, cause)
        self.path = path
        self.line = line
        self.cause = cause
        self.place = str(path) if line is None else f"{path}, line {line}"

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


class Round(msgspec.Struct, frozen=True, gc=False):
    """One request and its reply."""

    prefix_len: int
    """Prompt tokens that repeat the start of the session's previous prompt and reply."""
    input_len: int
    """Prompt tokens after the prefix."""
    output_len: int
    gap_s: float = 0.0
    """The time from the end of this reply to the session's next request."""
    tool: str | None = None
    """The tools that the reply called, joined by `+`; or `HUMAN`; or None if not known."""

    @property
    def prompt_len(self) -> int:
        return self.prefix_len + self.input_len

    @property
    def context_len(self) -> int:
        return self.prompt_len + self.output_len


class SubAgent(msgspec.Struct, frozen=True):
    session: "Session"
    round: int
    """The index of the parent's round whose reply started the sub-agent."""
    start_after_s: float
    """The time from the end of that reply to the sub-agent's first request."""
    resume_after_s: float | None
    """The time from its last reply to the parent's next request, if the parent waited for it."""


class Session(msgspec.Struct, frozen=True, omit_defaults=True):
    """A trace lists a sub-agent twice: within its parent, and as a session of its own."""

    id: str
    rounds: tuple[Round, ...]
    start_s: float | None = None
    """When the first request arrived, on a clock that all sessions of the trace share."""
    sub_agents: tuple[SubAgent, ...] = ()
    is_sub_agent: bool = False

    @property
    def rounds_in_tree(self) -> int:
        return len(self.rounds) + sum(child.session.rounds_in_tree for child in self.sub_agents)


def as_gap(seconds: float) -> float:
    # Logs are not always in time order, and a difference of two epoch times has rounding noise.
    return round(min(max(seconds, 0.0), MAX_GAP_S), 6)
