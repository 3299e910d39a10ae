"""Puts the tables and figures of every section on one page."""

from collections.abc import Sequence
from importlib.resources import files

import jinja2

from coda_sglang.lab.plan.capacity import Goal
from coda_sglang.lab.report import charts, overview, tables
from coda_sglang.lab.report.canvas import Chart, Palette, printable, report_style
from coda_sglang.lab.report.sections import Section
from coda_sglang.lab.report.timeline import timeline
from coda_sglang.lab.summary import Summary


def render_page(
    sections: Sequence[Section],
    sources: Sequence[str],
    summary: Summary | None = None,
    goal: Goal | None = None,
) -> str:
    """`sources` names the result files. A `summary` with no `goal` omits the note on capacity."""
    has_capacities, goal = summary is None or goal is not None, goal or Goal()
    palette = Palette([policy for section in sections for policy in section.policies])
    with report_style():
        parts = [
            {
                "section": section,
                "name": overview.name_of(section, sections),
                "first": section.runs[0],
                "settings": tables.describe_settings(section, sections),
                "rows": tables.result_rows(section),
                "charts": _draw_charts(section, palette),
            }
            for section in sections
        ]
        on_time = overview.on_time_chart(sections, goal, palette)
    verdicts = [summary.verdict] if summary else overview.verdicts(sections, goal)
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        headline=summary.headline if summary else overview.hardware_of(sections),
        parts=parts,
        sources=sources,
        columns=tables.COLUMNS,
        goal=str(goal) if has_capacities and verdicts else "",
        verdicts=verdicts,
        summary=summary,
        on_time=on_time,
    )


def _draw_charts(section: Section, palette: Palette) -> list[Chart]:
    return [
        charts.throughput(section, palette),
        charts.latency(section, palette),
        charts.reuse(section),
        charts.waits_by_context(section, palette),
        timeline(section),
    ]
