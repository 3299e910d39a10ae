"""Writes sessions as a round CSV that is safe to share: numbers in place of ids, and no dates."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence

from coda_sglang.traces.cells import guarded
from coda_sglang.traces.trace import Session

COLUMNS = (
    *("session_id", "round_idx", "input_len", "output_len", "prefix_len"),
    *("tool_wait_after_ms", "tool_name", "arrival_time"),
)


def round_csv(sessions: Sequence[Session]) -> bytes:
    text, width = io.StringIO(), len(str(len(sessions)))
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    first_s = min((s.start_s for s in sessions if s.start_s is not None), default=0.0)
    for number, session in enumerate(sessions):
        # Sessions are read back in the order of their ids.
        name = f"s{number:0{width}}"
        start = "" if session.start_s is None else round((session.start_s - first_s) * 1000)
        for index, round_ in enumerate(session.rounds):
            lengths = round_.input_len, round_.output_len, round_.prefix_len
            gap_ms, tool = round(round_.gap_s * 1000), guarded(round_.tool or "")
            writer.writerow((name, index, *lengths, gap_ms, tool, "" if index else start))
    return text.getvalue().encode(errors="replace")
