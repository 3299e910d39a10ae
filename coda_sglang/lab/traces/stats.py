"""A trace's statistics, as in the paper's section 3. docs/formats.md defines each key."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import msgspec
import numpy as np

from coda_sglang.lab.traces.trace import HUMAN, Round, Session

_LONGEST_PERCENTS = (1, 5, 10, 25, 50)
# The assumed time for each output token, because a trace does not record how long a reply took.
_TOKEN_S = 0.03


class Distribution(msgspec.Struct, frozen=True):
    """Percentiles are by nearest rank, as in a run's metrics."""

    count: int
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


class TraceStats(msgspec.Struct, frozen=True, kw_only=True):
    """A statistic of no samples is None."""

    sessions: int
    rounds: int
    input_tokens: int
    output_tokens: int
    most_live_sessions: int | None

    rounds_per_session: Distribution | None
    prompt_len: Distribution | None
    appended_len: Distribution | None
    output_len: Distribution | None

    context_growth: Distribution | None
    grew_4x_share: float | None

    gap_s: Distribution | None
    tool_gap_s: Distribution | None
    human_gap_s: Distribution | None
    tool_gap_s_by_name: dict[str, Distribution]
    tool_time_in_longest: dict[str, float | None]

    prefix_reuse: float | None
    tool_follow_up_share: float | None
    tool_follow_up_reuse: float | None


def describe_trace(sessions: Sequence[Session]) -> TraceStats:
    rounds = [round_ for session in sessions for round_ in session.rounds]
    # A session's last gap is left out: no request follows it, and most formats record 0.
    steps = [step for session in sessions for step in pairwise(session.rounds)]
    tool_steps = [step for step in steps if step[0].tool not in (None, HUMAN)]
    tool_gaps_s = [this.gap_s for this, _ in tool_steps]
    growths = [
        max(round_.prompt_len for round_ in session.rounds) / session.rounds[0].prompt_len
        for session in sessions
        if len(session.rounds) > 1 and session.rounds[0].prompt_len
    ]
    tools_recorded = any(round_.tool for round_ in rounds)
    return TraceStats(
        sessions=len(sessions),
        rounds=len(rounds),
        input_tokens=sum(round_.prompt_len for round_ in rounds),
        output_tokens=sum(round_.output_len for round_ in rounds),
        most_live_sessions=most_live_sessions(sessions),
        rounds_per_session=_describe([len(session.rounds) for session in sessions]),
        prompt_len=_describe([round_.prompt_len for round_ in rounds]),
        appended_len=_describe([round_.input_len for round_ in rounds]),
        output_len=_describe([round_.output_len for round_ in rounds]),
        context_growth=_describe(growths),
        grew_4x_share=_share(sum(growth >= 4 for growth in growths), len(growths)),
        gap_s=_describe([this.gap_s for this, _ in steps]),
        tool_gap_s=_describe(tool_gaps_s),
        human_gap_s=_describe([this.gap_s for this, _ in steps if this.tool == HUMAN]),
        tool_gap_s_by_name=_describe_by_tool(this for this, _ in tool_steps),
        tool_time_in_longest=_concentration(tool_gaps_s),
        prefix_reuse=_reuse(rounds),
        tool_follow_up_share=_share(len(tool_steps), len(rounds)) if tools_recorded else None,
        tool_follow_up_reuse=_reuse([following for _, following in tool_steps]),
    )


def most_live_sessions(sessions: Sequence[Session], max_gap_s: float = math.inf) -> int | None:
    """Returns the peak number of concurrent sessions, or None if the trace has no start times."""
    changes: list[tuple[float, int]] = []
    for session in sessions:
        if session.start_s is not None:
            gaps_s = sum(min(round_.gap_s, max_gap_s) for round_ in session.rounds[:-1])
            replies_s = sum(round_.output_len or 1 for round_ in session.rounds) * _TOKEN_S
            changes += (session.start_s, 1), (session.start_s + gaps_s + replies_s, -1)
    return max(accumulate(change for _, change in sorted(changes)), default=None)


def _describe(values: Sequence[float]) -> Distribution | None:
    if not values:
        return None
    ordered = np.sort(values)
    ranks = [math.ceil(len(values) * percent / 100) - 1 for percent in (50, 90, 95, 99, 100)]
    return Distribution(len(values), float(ordered.mean()), *ordered[ranks].tolist())


def _describe_by_tool(rounds: Iterable[Round]) -> dict[str, Distribution]:
    """Returns the gaps of each set of tools, with the most frequent set first."""
    gaps_s = defaultdict(list)
    for round_ in rounds:
        gaps_s[str(round_.tool)].append(round_.gap_s)
    names = sorted(gaps_s, key=lambda name: (-len(gaps_s[name]), name))
    return {name: described for name in names if (described := _describe(gaps_s[name]))}


def _concentration(gaps_s: Sequence[float]) -> dict[str, float | None]:
    """Returns the share of all tool time that the longest waits take (the paper's Figure 4)."""
    longest_first = np.sort([gap_s for gap_s in gaps_s if gap_s > 0])[::-1]
    return {
        f"{percent}%": _share(
            float(longest_first[: math.ceil(len(longest_first) * percent / 100)].sum()),
            float(longest_first.sum()),
        )
        for percent in _LONGEST_PERCENTS
    }


def _reuse(rounds: Sequence[Round]) -> float | None:
    return _share(sum(r.prefix_len for r in rounds), sum(r.prompt_len for r in rounds))


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
