"""Token counts that no reader takes are reported, and copies of counts that are read are not."""

import gzip
import json
import os
import sqlite3
from contextlib import closing

import pytest

from coda_sglang.lab.traces.readers import notes
from tests.unit.lab.traces.test_agent_logs import PARENT, SAMPLES, codex, count, rounds, save

USAGE = {"input_tokens": 777, "output_tokens": 8}
ROLLOUT = [codex(0, "session_meta", id="1"), count(2, 100, 100, 10)]
FILES = {
    "rollout.jsonl.lz4": (b'\x04"M\x18\x64\x40\xa7', True),
    "state.sqlite": (b"SQLite format 3\0", True),
    "rollout.log": (json.dumps({"usage": USAGE}).encode(), True),
    "rollout.old": (gzip.compress(b"\n" * 999 + json.dumps(USAGE).encode()), True),
    "rollout.cut": (gzip.compress(b"text")[:-4], True),
    "rounds.txt": (b"session_id;input_len;output_len\n", True),
    "MEMORY.md": (b"Tokens, and their usage: 5 a day.\n", False),
    "opencode.db-wal": (b"\0", False),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_another_type(tmp_path, caplog, name):
    content, is_reported = FILES[name]
    save(tmp_path / "log.jsonl", *PARENT)
    (tmp_path / name).write_bytes(content)
    assert len(rounds(tmp_path)) == 2
    assert (f"may hold token counts. The first is {tmp_path / name}" in caplog.text) == is_reported


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to(path.parent)])
def test_a_pipe_or_a_linked_folder_is_reported_and_not_opened(tmp_path, caplog, make):
    save(tmp_path / "log.jsonl", *PARENT)
    make(tmp_path / "other")
    assert len(rounds(tmp_path)) == 2
    assert f"may hold token counts. The first is {tmp_path / 'other'}" in caplog.text


RECORDS = {
    "a new type": (PARENT, {"type": "turn", "usage": USAGE}, "'usage' of records of type 'turn'"),
    "a moved field": (PARENT, {"type": "assistant", "steps": [USAGE]}, "'input_tokens'"),
    "a single count": (ROLLOUT, codex(3, "spent", totalTokens=100), "'totalTokens'"),
    "renamed counts": (
        ROLLOUT,
        codex(
            3,
            "event_msg",
            type="token_count",
            info={"total_token_usage": {}, "last_token_usage": {"in": 777}},
        ),
        "'last_token_usage'",
    ),
    "a copy": (ROLLOUT, codex(1, "usage", usage={"in": 100, "out": 10}, all_tokens=9), None),
    "a setting": (ROLLOUT, codex(1, "turn_context", max_output_tokens=9, token_expiry=9), None),
    "quoted text": (ROLLOUT, codex(1, "compacted", text=json.dumps(USAGE)), None),
    "Claude Code's totals": (PARENT, {"type": "cost-state", "modelUsage": {"m": USAGE}}, None),
}


@pytest.mark.parametrize(("log", "record", "reported"), RECORDS.values(), ids=RECORDS)
def test_a_record_of_a_log(tmp_path, caplog, log, record, reported):
    save(tmp_path / "log.jsonl", log[0], record, *log[1:])
    assert rounds(tmp_path)
    assert f"not read: 1, in {reported}" in caplog.text if reported else not caplog.text


def test_records_past_the_limit_on_waiting_are_all_counted(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(notes, "_MAX_UNREAD", 2)
    save(tmp_path / "log.jsonl", *ROLLOUT, *[codex(3, "turn", usage=USAGE)] * 5)
    assert rounds(tmp_path)
    assert "not read: 5, " in caplog.text


CHANGES = {
    "none": ("", None),
    "a new table": (
        """CREATE TABLE "new""one" AS SELECT '{"tokens": {"input": 7, "output": 8}}' AS data""",
        """1, in 'tokens' of the table 'new"one'""",
    ),
    "a new column": (
        "ALTER TABLE message ADD side_tokens DEFAULT 7",
        "5, in 'side_tokens' of the table 'message'",
    ),
    "a message with no session": (
        "UPDATE message SET session_id = '' WHERE time_created = 1798573977907",
        "1, in 'tokens' of the table 'message'",
    ),
    "running totals": (
        "CREATE TABLE sums AS SELECT 3099 AS tokens_input, 4 AS tokens_output, x'ff' AS icon",
        None,
    ),
}


@pytest.mark.parametrize(("change", "reported"), CHANGES.values(), ids=CHANGES)
def test_a_change_to_opencodes_database(tmp_path, caplog, change, reported):
    with closing(sqlite3.connect(tmp_path / "opencode.db")) as database:
        database.executescript((SAMPLES / "opencode.sql").read_text() + change)
    assert rounds(tmp_path)
    assert f"not read: {reported}" in caplog.text if reported else not caplog.text
