"""`coda report`: turns result files into one HTML page."""

import contextlib
import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from coda_sglang.commands.console import say
from coda_sglang.errors import CommandError
from coda_sglang.lab.commands.options import option, save
from coda_sglang.lab.load.scenario import Slo

if TYPE_CHECKING:
    from coda_sglang.lab.plan.capacity import Goal
    from coda_sglang.lab.plan.plan_file import Plan
    from coda_sglang.lab.report.sections import Section
    from coda_sglang.lab.summary import Summary


def _slo_option(help_text: str) -> Any:
    return option("SLO", help_text, show_default="each run's own")


def _plan_in(path: Path) -> "Plan | None":
    from coda_sglang.lab.plan.plan_file import Plan

    with contextlib.suppress(OSError, ValueError, RecursionError):
        return msgspec.json.decode(path.read_bytes(), type=Plan)
    return None


def report(
    results: Annotated[
        list[Path],
        typer.Argument(metavar="RESULT...", help="Files from --json of plan, simulate or replay."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")],
    slo_base_s: Annotated[
        float | None, _slo_option("Latency that every request is allowed.")
    ] = None,
    slo_prefill_tps: Annotated[
        float | None, _slo_option("Prompt tokens for each extra second allowed.")
    ] = None,
    slo_token_ms: Annotated[
        float | None, _slo_option("Latency allowed for each output token.")
    ] = None,
) -> None:
    """Compare runs in tables and plots, on one self-contained HTML page."""
    from coda_sglang.lab.files import check_writable
    from coda_sglang.lab.load.results import read_results, runs_beside
    from coda_sglang.lab.report.sections import make_sections, with_slo

    given = {
        "slo_base_s": slo_base_s,
        "slo_prefill_tps": slo_prefill_tps,
        "slo_token_ms": slo_token_ms,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    Slo(**changes)  # Refuses a bad value before the slow part.
    check_writable(out, results)
    # In `coda report --out *.json`, the shell hands the first result to --out.
    if out.suffix.lower() == ".json":
        raise CommandError(f"--out is the HTML page to write, and {out} looks like a result file")

    plans = {path: plan for path in results if (plan := _plan_in(path))}
    results = [runs_beside(path) if path in plans else path for path in results]
    check_writable(out, results)
    # Records have no reference cycles, so collecting while millions load would only cost time.
    gc.disable()
    try:
        sections = make_sections(with_slo(run, changes) for p in results for run in read_results(p))
    finally:
        gc.enable()
    if not sections:
        raise CommandError(f"there are no runs in {', '.join(map(str, results))}")
    # A plan's verdict holds only for its own runs, under its own SLO.
    plan = next(iter(plans.values()), None) if len(results) == 1 and not changes else None
    names = [path.name for path in results]
    summary_and_goal = (plan.summary(), plan.stated_goal) if plan else ()
    write_page(out, sections, names, *summary_and_goal)
    runs = sum(len(section.runs) for section in sections)
    summary = f"Wrote {out} from {runs:,} {'run' if runs == 1 else 'runs'}"
    if len(sections) > 1:
        summary += f", in {len(sections)} sections since their settings differ"
    say(summary)


def write_page(
    out: Path,
    sections: "list[Section]",
    sources: list[str],
    summary: "Summary | None" = None,
    goal: "Goal | None" = None,
) -> None:
    """Writes the page. An earlier report is overwritten, and any other file is first copied."""
    from coda_sglang.lab.files import write_file
    from coda_sglang.lab.report.page import render_page

    page = render_page(sections, sources, summary, goal).encode()
    is_report = out.exists() and b"<title>Coda report</title>" in out.read_bytes()[:1000]
    (write_file if is_report else save)(out, page)
