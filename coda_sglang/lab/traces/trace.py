"""What every trace format is read into: sessions, each a list of rounds."""

from pathlib import Path

import msgspec

from coda_sglang.errors import CommandError

MAX_LINE_CHARS = 65_536
"""The longest line of a CSV. JSON is limited by object, since one line may hold a whole trace."""
MAX_OBJECT_BYTES = 128 * 2**20
MAX_OBJECT_VALUES, MAX_OBJECT_PARTS = 20_000_000, 1_000_000
"""The values in a JSON object, and the objects among them. Parsing more takes gigabytes."""
MAX_BLOCKS = 1_000_000
MAX_BLANK_LINES = 2**21
"""Twice the rows of a spreadsheet."""
MAX_EMPTY_SESSIONS = 100_000
MAX_GZIP_RATIO = 300
MAX_TOKENS = 10_000_000
"""The largest prompt, and the largest reply."""
MAX_GAP_S = 365 * 24 * 3600

HUMAN = "human"
"""The tool of a reply that made no tool call, and so waits for a person."""
UNNAMED_TOOL = "tool"
"""The tool of a reply that made a call whose name was not recorded."""


SUB_AGENT = "/subagent"
"""In the id of a session that another started."""


class TraceError(CommandError):
    """A trace that cannot be read, with the place and the cause."""

    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        super().__init__(path, line, cause)
        self.path = path
        self.line = line
        self.cause = cause

    def __str__(self) -> str:
        place = self.path if self.line is None else f"{self.path}, line {self.line}"
        return f"{place}: {self.cause}"


class Round(msgspec.Struct, frozen=True, gc=False):
    """One request and its reply."""

    prefix_len: int
    """Prompt tokens that repeat the start of the session's previous prompt and reply."""
    input_len: int
    """Prompt tokens after those."""
    output_len: int
    gap_s: float = 0.0
    """From the end of this reply to the session's next request."""
    tool: str | None = None
    """What the reply ended on: tool names joined by `+`, `HUMAN`, or None when not known."""

    @property
    def prompt_len(self) -> int:
        return self.prefix_len + self.input_len

    @property
    def context_len(self) -> int:
        return self.prompt_len + self.output_len


class SubAgent(msgspec.Struct, frozen=True):
    session: "Session"
    round: int
    """The parent's round whose reply started it."""
    start_after_s: float
    """From the end of that reply to its own first request."""
    resume_after_s: float | None
    """From its last reply to the parent's next request. None if the parent did not wait for it."""


class Session(msgspec.Struct, frozen=True, omit_defaults=True):
    """A trace lists a sub-agent twice: within its parent, and as a session of its own."""

    id: str
    rounds: tuple[Round, ...]
    start_s: float | None = None
    """When its first request came, on a clock that its trace's sessions share."""
    sub_agents: tuple[SubAgent, ...] = ()
    is_sub_agent: bool = False

    @property
    def rounds_in_tree(self) -> int:
        return len(self.rounds) + sum(child.session.rounds_in_tree for child in self.sub_agents)


def as_gap(seconds: float) -> float:
    # Logs are not always in time order, and a difference of two epoch times has rounding noise.
    return round(min(max(seconds, 0.0), MAX_GAP_S), 6)
