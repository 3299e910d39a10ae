"""`coda trace`: prints a trace's statistics, or converts the trace to a round CSV."""

from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from coda_sglang.commands.console import say
from coda_sglang.lab.commands.options import save
from coda_sglang.lab.traces.trace import SUB_AGENT

if TYPE_CHECKING:
    from coda_sglang.lab.traces.stats import Distribution, TraceStats

_STATISTICS = ("mean", "p50", "p90", "p95", "p99", "max")
_TOOLS_SHOWN = 8
_TITLE_WIDTH = 21

trace = typer.Typer(help="Look at trace files, or convert them.")


Files = Annotated[
    list[Path],
    typer.Argument(metavar="FILE...", help="Traces or agents' logs, or folders of them."),
]


@trace.command()
def convert(
    files: Files,
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="Gzipped if it ends in .gz.")],
    sub_agents: Annotated[bool, typer.Option(help="Keep sub-agents' sessions.")] = True,
) -> None:
    """Write a round CSV that is safe to share: counts, times and tool names only."""
    import gzip

    from coda_sglang.lab.files import check_writable
    from coda_sglang.lab.traces.readers import list_trace_files, read_traces
    from coda_sglang.lab.traces.writer import round_csv

    check_writable(out, list_trace_files(files))
    sessions = [
        s for s in read_traces(files) if sub_agents or not (s.is_sub_agent or SUB_AGENT in s.id)
    ]
    content = round_csv(sessions)
    save(out, gzip.compress(content, mtime=0) if out.suffix.lower() == ".gz" else content)
    say(f"Wrote {out}: {len(sessions):,} sessions, {sum(len(s.rounds) for s in sessions):,} rounds")


@trace.command()
def stats(
    files: Files,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Also write the figures to this file.")
    ] = None,
) -> None:
    """Show a trace's totals, context growth, tool times and prefix reuse."""
    from coda_sglang.lab.files import check_writable
    from coda_sglang.lab.traces.readers import list_trace_files, read_traces
    from coda_sglang.lab.traces.stats import describe_trace

    if json_path is not None:
        check_writable(json_path, list_trace_files(files))
    described = describe_trace(read_traces(files))
    if json_path is not None:
        save(json_path, msgspec.json.format(msgspec.json.encode(described)) + b"\n")
    _print_stats(described)


def _print_stats(stats: "TraceStats") -> None:
    totals = {
        "Sessions": stats.sessions,
        "Rounds": stats.rounds,
        "Input tokens": stats.input_tokens,
        "Output tokens": stats.output_tokens,
    }
    if stats.most_live_sessions is not None:
        totals["Most live at once"] = stats.most_live_sessions
    for title, total in totals.items():
        say(f"{title:<{_TITLE_WIDTH}}{total:,}")

    _print_heading("Sizes")
    _print_row("Rounds a session", stats.rounds_per_session)
    _print_row("Prompt tokens", stats.prompt_len)
    _print_row("Appended tokens", stats.appended_len)
    _print_row("Output tokens", stats.output_len)
    _print_row("Context growth, times", stats.context_growth, decimals=2)
    if stats.grew_4x_share is not None:
        say(f"{stats.grew_4x_share:.1%} of multi-round sessions grow to 4 times or more.")

    _print_heading("Gaps, seconds")
    _print_row("All", stats.gap_s, decimals=3)
    _print_row("Waiting on a person", stats.human_gap_s, decimals=3)
    _print_row("Waiting on tools", stats.tool_gap_s, decimals=3)
    if len(stats.tool_gap_s_by_name) > 1:
        for name, gaps_s in islice(stats.tool_gap_s_by_name.items(), _TOOLS_SHOWN):
            _print_row(f"  {name}", gaps_s, decimals=3)
    longest = stats.tool_time_in_longest
    if longest["1%"] is not None:
        say(
            f"The longest 1% of tool waits take {longest['1%']:.1%} of tool time, "
            f"and the longest 10% take {longest['10%']:.1%}."
        )

    if stats.prefix_reuse is not None:
        say("")
        say(f"Prefix reuse is {stats.prefix_reuse:.1%} of input tokens.")
    if stats.tool_follow_up_reuse is not None:
        say(
            f"{stats.tool_follow_up_share:.1%} of rounds follow a tool call, "
            f"and their reuse is {stats.tool_follow_up_reuse:.1%}."
        )


def _print_heading(title: str) -> None:
    say("")
    say(f"{title:<{_TITLE_WIDTH}}" + "".join(f" {name:>9}" for name in ("count", *_STATISTICS)))


def _print_row(title: str, values: "Distribution | None", decimals: int = 0) -> None:
    if values is None:
        return
    numbers = [getattr(values, name) for name in _STATISTICS]
    cells = "".join(f" {number:>9,.{decimals if number < 100 else 0}f}" for number in numbers)
    if len(title) > _TITLE_WIDTH:
        title = title[: _TITLE_WIDTH - 3] + "..."
    say(f"{title:<{_TITLE_WIDTH}} {values.count:>9,}{cells}")
