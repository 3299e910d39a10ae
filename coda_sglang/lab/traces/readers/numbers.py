"""Numbers as spreadsheets write them, with either decimal mark and grouped thousands."""

import re

_OTHER_MARK = {".": ",", ",": "."}
_SPACING = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f\u2009](?=\d{3}(?!\d))")
_PLAIN_DECIMAL = re.compile(r"\d+\.\d+", re.ASCII)
_SPELLINGS = {
    decimal: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}}|(?=[{decimal}]\d))"
        rf"([{decimal}]\d*)?([eE][+-]?\d+)?",
        re.ASCII,
    )
    for decimal, group in _OTHER_MARK.items()
}


class AmbiguousNumberError(ValueError):
    """A number such as 1,234, whose value depends on the file's decimal mark."""


class NumberReader:
    """Reads one file's numbers, and infers its decimal mark from the unambiguous numbers."""

    def __init__(self, usual_mark: str | None) -> None:
        self._usual_mark = usual_mark
        self._marks_seen: set[str] = set()
        self._decimal_mark: str | None = None
        self._relied_on_point = False

    def settle(self) -> None:
        """Fixes the mark for ambiguous numbers, once every other number has been read."""
        if not self._marks_seen:
            self._decimal_mark = self._usual_mark
        elif len(self._marks_seen) == 1:
            (self._decimal_mark,) = self._marks_seen

    def read(self, text: str, *, whole: bool) -> float:
        if text.isascii() and text.isdigit():
            return float(text)
        if not whole and self._marks_seen == {"."} and _PLAIN_DECIMAL.fullmatch(text):
            # Programs write three decimals on every row, and deferring all those rows is slow.
            self._relied_on_point |= text[-4:-3] == "."
            return float(text)
        text = _SPACING.sub("", text)
        readings = {
            mark: float(text.replace(_OTHER_MARK[mark], "").replace(mark, "."))
            for mark, spelling in _SPELLINGS.items()
            if spelling.fullmatch(text)
        }
        if not readings:
            raise ValueError("is not a number")
        if len(readings) == 1:
            self._see_mark(*readings)
            (value,) = readings.values()
        elif readings["."] == readings[","]:
            value = readings["."]
        elif self._decimal_mark:
            value = readings[self._decimal_mark]
        else:
            if whole and not self._usual_mark and not min(readings.values()).is_integer():
                # A count has no fraction, so the mark in this number groups thousands.
                self._see_mark(max(readings, key=readings.__getitem__))
            low, high = sorted(readings.values())
            raise AmbiguousNumberError(
                f"could be {low:g} or {high:g}; save the file without thousands separators"
            )
        if whole and not value.is_integer():
            raise ValueError("is not a whole number")
        return value

    def _see_mark(self, mark: str) -> None:
        if mark == "," and self._relied_on_point:
            raise ValueError("implies a decimal comma, and earlier rows use a decimal point")
        self._marks_seen.add(mark)
