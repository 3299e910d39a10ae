"""What a plan or a comparison concludes, as text for a terminal and for the top of a report."""

from __future__ import annotations

from typing import NamedTuple


class Table(NamedTuple):
    # The title says whether the figures were measured or simulated.
    title: str
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]


class Summary(NamedTuple):
    # The model, and what it ran on.
    headline: str
    verdict: str
    tables: list[Table]
    notes: list[str]
    command: str = ""
