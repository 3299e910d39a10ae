"""Users' text in a CSV cell, written so that no spreadsheet takes it for a formula."""

import re

# A spreadsheet that splits at semicolons or tabs would start a new cell there.
_FORMULA = re.compile(r"(^|(?<=[;\t]))(?=['\s\"]*[=+\-@])")
_GUARD = re.compile(r"(^|(?<=[;\t]))'(?=['\s\"]*[=+\-@])")


def guarded(text: str) -> str:
    return _FORMULA.sub("'", text)


def unguarded(cell: str) -> str:
    return _GUARD.sub("", cell)
