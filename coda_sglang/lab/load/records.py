"""What is kept of each request: enough to compute every metric again, under any SLO."""

from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

Outcome = Literal["completed", "failed", "unfinished"]

# Gaps are rounded to a geometric grid, within 2%, so that a long reply has a small record.
_GAP_GRID_RATIO = 1.04
_SHORTEST_GAP_S = 1e-6


class Window(msgspec.Struct, frozen=True):
    """The measured part of a run. Like all times here, in seconds from the run's start."""

    window_start_s: float
    window_end_s: float

    @property
    def length_s(self) -> float:
        return self.window_end_s - self.window_start_s


class CachedTokens(msgspec.Struct, frozen=True):
    """Prompt tokens whose KV was reused, by the tier it was found in."""

    device: int = 0
    host: int = 0
    storage: int = 0


class RequestRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    session: int
    """The session's number, in the order in which the workload drew it."""
    trace_session: str
    round: int
    last_round: bool
    tool: str | None
    outcome: Outcome
    sent_s: float
    """When the first attempt was sent."""
    first_token_s: float | None
    end_s: float
    """For an unfinished request, when the window closed."""
    prompt_tokens: int
    appended_tokens: int
    """The part of the prompt that does not repeat the session's previous prompt and reply."""
    reusable_tokens: int
    """The prompt tokens that would be cached if none of the session's KV had been evicted."""
    device_tokens: int
    host_tokens: int
    storage_tokens: int
    requested_tokens: int
    output_tokens: int
    window_tokens: int
    """Output tokens that arrived inside the window."""
    token_gaps: list[tuple[float, int]]
    """Time between tokens inside the window, as (seconds, how many tokens)."""
    timeouts: int
    errors: int
    last_error: str | None
    seat: int = 0
    """The session's slot in a closed loop. When a session ends, the next one takes its seat."""
    parent: int | None = None
    """For a sub-agent, the `session` that started it."""


def summarize_chunks(
    times_s: Sequence[float], counts: Sequence[int], since_s: float, token_weight: int
) -> tuple[int, list[tuple[float, int]]]:
    """Returns the number of tokens that arrived from `since_s` on, and their gaps.

    The time between two chunks is divided equally among the tokens of the later chunk.
    """
    times = np.asarray(times_s, dtype=np.float64)
    tokens = np.asarray(counts, dtype=np.int64) * token_weight
    inside = times >= since_s
    gap_tokens = tokens[1:][inside[1:]]
    gaps_s = np.maximum(np.diff(times)[inside[1:]] / gap_tokens, _SHORTEST_GAP_S)
    steps, step_of_gap = np.unique(
        np.rint(np.log(gaps_s) / np.log(_GAP_GRID_RATIO)), return_inverse=True
    )
    totals = np.bincount(step_of_gap, weights=gap_tokens)
    gaps = [
        (float(f"{_GAP_GRID_RATIO**step:.4g}"), int(total))
        for step, total in zip(steps.tolist(), totals.tolist(), strict=True)
    ]
    return int(tokens[inside].sum()), gaps
