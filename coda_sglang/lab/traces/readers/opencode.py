"""opencode's database, in ~/.local/share/opencode. No text is read out of it."""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import msgspec

from coda_sglang.lab.traces.readers.agent_logs import Conversation, Reply, entries
from coda_sglang.lab.traces.readers.json_objects import TokenCount
from coda_sglang.lab.traces.readers.notes import Notes
from coda_sglang.lab.traces.trace import TraceError

# A message lasts until its tools have returned, so a reply ends with the last part that the model
# wrote.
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


class _Row(msgspec.Struct):
    session: str
    parent: str | None
    sent_ms: float
    ended_ms: float | None
    tokens: _Tokens
    tools: list[str | None]


def is_database(path: Path) -> bool:
    return path.match("opencode*.db")


def read(path: Path, notes: Notes) -> list[Conversation]:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
            rows = [text for (text,) in database.execute(_REPLIES)]
    except sqlite3.Error as error:
        raise TraceError(path, None, f"cannot be read as opencode's database: {error}") from None
    sessions = defaultdict(list)
    for row in entries(path, rows, _Row, notes):
        sessions[row.session, row.parent].append(_reply(row))
    return [Conversation(key, replies, key, parent) for (key, parent), replies in sessions.items()]


def _reply(row: _Row) -> Reply:
    tokens = row.tokens
    prompt_len = tokens.input + tokens.cache.read + tokens.cache.write
    counts = prompt_len, tokens.cache.read, tokens.output + tokens.reasoning
    times_s = row.sent_ms / 1e3, (row.ended_ms or row.sent_ms) / 1e3
    # A fork gives its copies new ids, and keeps their times.
    return Reply(*times_s, (times_s, counts), *counts, set(filter(None, row.tools)))
