"""opencode's database, in ~/.local/share/opencode. No text is kept."""

import json
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from coda_sglang.lab.traces.readers.agent_logs import Conversation, Record, Reply, records, tool_set
from coda_sglang.lab.traces.readers.json_objects import TokenCount
from coda_sglang.lab.traces.readers.notes import Notes
from coda_sglang.lab.traces.trace import TraceError

# A message's own end time includes its tools, so a reply ends with the model's last part.
_REPLIES = """
    SELECT json_object(
        'session', message.session_id,
        'parent', session.parent_id,
        'sent_ms', json_extract(message.data, '$.time.created'),
        'tokens', json_extract(message.data, '$.tokens'),
        'tools', json_group_array(json_extract(part.data, '$.tool')),
        'ended_ms', max(coalesce(
            json_extract(part.data, '$.state.time.start'), json_extract(part.data, '$.time.end')
        ))
    )
    FROM message
    JOIN session ON session.id = message.session_id
    LEFT JOIN part ON part.message_id = message.id
    WHERE json_extract(message.data, '$.role') = 'assistant'
    GROUP BY message.id
    ORDER BY message.time_created, message.id
"""


class _Cache(msgspec.Struct):
    read: TokenCount = 0
    write: TokenCount = 0


class _Tokens(msgspec.Struct):
    input: TokenCount = 0
    output: TokenCount = 0
    reasoning: TokenCount = 0
    cache: _Cache = msgspec.field(default_factory=_Cache)


class _Row(Record):
    session: str
    parent: str | None
    sent_ms: float
    ended_ms: float | None
    tokens: _Tokens
    tools: list[str | None]

    def is_counted(self) -> bool:
        return bool(self.tokens.input or self.tokens.cache.read or self.tokens.cache.write)


def is_database(path: Path) -> bool:
    return path.match("opencode*.db")


def read(path: Path, notes: Notes) -> list[Conversation]:
    sessions = defaultdict(list)
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
            database.text_factory = lambda data: data.decode(errors="replace")
            rows = enumerate((text for (text,) in database.execute(_REPLIES)), start=1)
            for row in records(path, rows, _Row, notes):
                sessions[row.session, row.parent].append(_reply(row))
                counts = msgspec.to_builtins(row.tokens)
                totals[row.session].update(counts.pop("cache") | counts)
                # Other tables have each session's running totals.
                notes.add_read({"tokens": totals[row.session]})
            for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
                _note_unread(path, database, table, notes)
    except sqlite3.Error as error:
        raise TraceError(path, None, f"cannot be read as opencode's database: {error}") from None
    return [Conversation(key, replies, key, parent) for (key, parent), replies in sessions.items()]


def _note_unread(path: Path, database: sqlite3.Connection, table: str, notes: Notes) -> None:
    """Searches a table for token counts, in its columns and in the JSON that its cells hold."""
    kind = f"the table {table!r}"
    try:
        rows = database.execute('SELECT * FROM "{}"'.format(table.replace('"', '""')))
        for row in rows:
            cells = {column: cell for (column, *_), cell in zip(rows.description, row, strict=True)}
            notes.add_unread(cells, kind, str(path))
            for column, cell in cells.items():
                with suppress(TypeError, ValueError, RecursionError):
                    notes.add_unread({column: json.loads(cell)}, kind, str(path))
    except sqlite3.Error as error:
        notes.add("Tables that could not be searched for token counts", str(error), path)


def _reply(row: _Row) -> Reply:
    tokens = row.tokens
    prompt_len = tokens.input + tokens.cache.read + tokens.cache.write
    counts = prompt_len, tokens.cache.read, tokens.output + tokens.reasoning
    times_s = row.sent_ms / 1e3, (row.ended_ms or row.sent_ms) / 1e3
    # A fork gives its copies new ids, but keeps their times.
    return Reply(*times_s, (times_s, counts), *counts, tool_set(*filter(None, row.tools)))
