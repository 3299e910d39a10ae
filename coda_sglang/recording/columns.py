"""The round CSV's columns, and escaping for cells that a spreadsheet would run as formulas."""

import re

COLUMNS = (
    *("session_id", "round_idx", "input_len", "output_len", "prefix_len"),
    *("tool_wait_after_ms", "tool_name", "arrival_time"),
)
# A spreadsheet that splits at semicolons or tabs would start a new cell there.
_FORMULA = re.compile(r"(^|(?<=[;\t]))(?=['\s\"]*[=+\-@])")
_GUARD = re.compile(r"(^|(?<=[;\t]))'(?=['\s\"]*[=+\-@])")


def guarded(text: str) -> str:
    return _FORMULA.sub("'", text)


def unguarded(cell: str) -> str:
    return _GUARD.sub("", cell)
