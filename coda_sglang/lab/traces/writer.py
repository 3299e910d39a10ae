"""Writes sessions as a round CSV that is safe to share: numbers in place of ids, and no dates."""

import csv
import io
from collections.abc import Sequence

from coda_sglang.lab.traces.trace import Session
from coda_sglang.recording.columns import COLUMNS, guarded

LINK_COLUMNS = "parent_id", "parent_round", "start_after_ms", "resume_after_ms"


def round_csv(sessions: Sequence[Session]) -> bytes:
    text, width = io.StringIO(), len(str(len(sessions)))
    writer = csv.writer(text, lineterminator="\n")
    # Ids are padded with zeros, because the reader sorts sessions by id.
    names = {id(session): f"s{number:0{width}}" for number, session in enumerate(sessions)}
    links = {
        id(child.session): (
            *(names[id(parent)], child.round),
            *map(_milliseconds, (child.start_after_s, child.resume_after_s)),
        )
        for parent in sessions
        for child in parent.sub_agents
        if id(child.session) in names
    }
    no_link = ("",) * len(LINK_COLUMNS) if links else ()
    writer.writerow(COLUMNS + (LINK_COLUMNS if links else ()))
    first_s = min((s.start_s for s in sessions if s.start_s is not None), default=0.0)
    for session in sessions:
        start = "" if session.start_s is None else _milliseconds(session.start_s - first_s)
        first_row = start, *links.get(id(session), no_link)
        for index, round_ in enumerate(session.rounds):
            lengths = round_.input_len, round_.output_len, round_.prefix_len
            wait = _milliseconds(round_.gap_s), guarded(round_.tool or "")
            rest = ("", *no_link) if index else first_row
            writer.writerow((names[id(session)], index, *lengths, *wait, *rest))
    return text.getvalue().encode(errors="replace")


def _milliseconds(seconds: float | None) -> int | str:
    return "" if seconds is None else round(seconds * 1000)
