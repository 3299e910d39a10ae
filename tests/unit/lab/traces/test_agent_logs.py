import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from coda_sglang.cli import main
from coda_sglang.lab.traces.readers import read_traces
from coda_sglang.lab.traces.trace import TraceError

FORMATS = Path(__file__).parents[5] / "shared/traces/formats"


def at(second):
    return f"2026-01-01T00:{second // 60:02}:{second % 60:02}Z"


def save(path, *lines, tail=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines) + tail)


def rounds(*paths):
    return {
        s.id: [(r.prefix_len, r.input_len, r.output_len, r.gap_s, r.tool) for r in s.rounds]
        for s in read_traces(paths)
    }


def user(second, **more):
    message = {"content": "SECRET \ud83d"}
    return {"type": "user", "sessionId": "s", "timestamp": at(second), "message": message, **more}


def reply(second, name, cached, new, out, tool=None, **more):
    usage = {"input_tokens": 1, "cache_creation_input_tokens": new - 1, "output_tokens": out}
    block = {"type": "tool_use", "name": tool} if tool else {"type": "text", "text": "SECRET"}
    message = {"id": name, "usage": usage | {"cache_read_input_tokens": cached}, "content": [block]}
    return {"type": "assistant", "timestamp": at(second), "message": message, **more}


PARENT = [
    *(user(0), reply(1, "a", 0, 1000, 1), reply(2, "a", 0, 1000, 1, "Read")),
    *(user(3), reply(4, "a", 0, 1000, 50, "Task")),
    *(
        user(5, isSidechain=True, uuid="u"),
        reply(6, "x", 0, 300, 7, isSidechain=True, parentUuid="u"),
    ),
    # The provider's cache has expired, and then the history is compacted.
    *(user(14), reply(15, "b", 0, 1200, 20), user(75), reply(76, "c", 400, 100, 5)),
]


@pytest.fixture
def projects(tmp_path):
    folder = tmp_path / "projects/SECRET"
    notice = reply(92, "notice", 0, 1, 0)
    notice["message"]["usage"]["input_tokens"] = 0
    notice["message"]["stop_reason"] = "stop_sequence"
    save(folder / "z-parent.jsonl", *PARENT)
    resumed = *PARENT, user(90), reply(91, "d", 505, 95, 9), notice
    save(folder / "resumed.jsonl", *resumed, tail='{"type": "assistant", "mess')
    save(folder / "resumed/subagents/agent-1.jsonl", user(0, isSidechain=True, agentId="1"))
    save(folder / "sessions-index.json", {"version": 1})
    (folder / "empty.jsonl").touch()
    (folder / "result.json").write_text("[1, 2")
    return tmp_path / "projects"


def test_claude_codes_transcripts(projects):
    found = rounds(projects)
    assert found.pop("z-parent") == [
        (0, 1000, 50, 10, "Read+Task"),
        (1050, 150, 20, 60, "human"),
        (400, 100, 5, 0, "human"),
    ]
    assert sorted(found.values()) == [[(0, 300, 7, 0, "human")], [(505, 95, 9, 0, "human")]]


def test_a_converted_trace_holds_no_names_or_dates_and_reads_the_same(projects, tmp_path):
    out = tmp_path / "rounds.csv"
    out.write_text("mine")
    assert main(["trace", "convert", str(projects), "--out", str(out)]) == 0
    assert list(rounds(out).values()) == list(rounds(projects).values())
    assert sorted(session.start_s for session in read_traces([out])) == [0, 5, 90]
    assert not any(word in out.read_text() for word in ("SECRET", "z-parent"))
    assert (tmp_path / "rounds.1.csv").read_text() == "mine"


def test_without_a_log_beside_it_a_strange_file_is_still_an_error(tmp_path):
    save(tmp_path / "index.json", {"version": 1})
    with pytest.raises(TraceError, match="not a known trace format"):
        read_traces([tmp_path])


def codex(second, kind, **payload):
    return {"timestamp": at(second), "type": kind, "payload": payload}


def count(second, total, prompt, out):
    last = {"input_tokens": prompt, "output_tokens": out}
    info = {"total_token_usage": {"input_tokens": total}, "last_token_usage": last}
    return codex(second, "event_msg", type="token_count", info=info)


def test_codex_counts_that_are_logged_twice_or_repeated_by_a_fork_count_once(tmp_path):
    lines = [
        codex(0, "response_item", type="message", role="user"),
        codex(0, "event_msg", type="token_count", info=None),
        codex(2, "response_item", type="function_call", name="shell"),
        count(2, 100, 100, 10),
        codex(5, "response_item", type="function_call_output"),
        count(5, 100, 100, 10),
        codex(6, "response_item", type="message", role="assistant"),
        count(6, 250, 150, 20),
    ]
    save(tmp_path / "one.jsonl", codex(0, "session_meta", id="1"), *lines)
    fork = codex(0, "session_meta", id="2", forked_from_id="1"), *lines, count(9, 450, 200, 5)
    save(tmp_path / "two.jsonl", *fork)
    assert rounds(tmp_path) == {
        "one": [(0, 100, 10, 3, "shell"), (110, 40, 20, 0, "human")],
        "two": [(0, 200, 5, 0, "human")],
    }


def test_mooncakes_sessions_are_chained_by_their_blocks_and_not_by_a_preamble(tmp_path):
    rows = [(0, [0, 1, 2, 3]), (1, [0, 1, 4]), (2, [0, 1, 5, 6]), (9, [0, 1, 2, 7, 8])]
    save(
        tmp_path / "trace.jsonl",
        *(
            {"timestamp": 1000 * t, "input_length": 512 * len(ids) - 9, "output_length": 1}
            | {"hash_ids": ids}
            for t, ids in reversed(rows)
        ),
    )
    chained, *alone = rounds(tmp_path).values()
    assert chained == [(0, 2039, 1, 9, None), (1536, 1015, 1, 0, None)]
    assert [len(session) for session in alone] == [1, 1]


@pytest.mark.skipif(not FORMATS.is_dir(), reason="the public samples are not here")
@pytest.mark.parametrize(
    ("folder", "totals"), [("codex", (9, 95_819)), ("mooncake", (300, 4_269_971))]
)
def test_the_public_samples(folder, totals):
    prompts = [r.prompt_len for s in read_traces([FORMATS / folder]) for r in s.rounds]
    assert (len(prompts), sum(prompts)) == totals


DAMAGE = {
    "a half-written first line": (b'{"type": "user", "sessi\n', "Lines left out: 1, half written"),
    "a first line of a new type": (b'{"type": "novelty"}\n', None),
    "7 MB of images first": (
        json.dumps(user(0, image="QUJD" * 2_000_000)).encode() + b"\n",
        None,
    ),
    "zeros first": (bytes(4_096), "Gaps in a log: 1"),
    "a few zeros first": (bytes(3), "Gaps in a log: 1"),
    "a cut line and zeros": (b'{"type": "us\xc3' + bytes(70_000), "Lines left out: 1, half"),
}


@pytest.mark.parametrize("is_late", [False, True], ids=["early", "late"])
@pytest.mark.parametrize(("damage", "told"), DAMAGE.values(), ids=DAMAGE)
def test_damage_costs_a_transcript_only_its_line(tmp_path, caplog, damage, told, is_late):
    log = tmp_path / "log.jsonl"
    save(log, *[user(0)] * 200 * is_late, *PARENT)
    whole, lines = rounds(tmp_path), log.read_bytes().splitlines(keepends=True)
    lines.insert(150 * is_late, damage)
    log.write_bytes(b"".join(lines))
    assert rounds(tmp_path) == whole
    assert told in caplog.text if told else not caplog.text


def test_a_transcript_that_another_program_saved_with_floats_reads_the_same(tmp_path):
    save(log := tmp_path / "log.jsonl", *PARENT)
    whole = rounds(tmp_path)
    log.write_text(
        json.dumps(user(0)) + "\n" + log.read_text().replace(": 50,", ": 50.0,"), "utf-16"
    )
    assert rounds(tmp_path) == whole


@pytest.mark.parametrize("is_array", [False, True])
def test_a_pretty_printed_transcript_reads_the_same(tmp_path, is_array):
    save(log := tmp_path / "log.jsonl", *PARENT)
    whole = rounds(tmp_path)
    log.write_text("".join(json.dumps(o, indent=2) for o in ([PARENT] if is_array else PARENT)))
    assert rounds(tmp_path) == whole


def test_all_that_is_left_out_is_counted_with_its_cause(projects, caplog):
    save(projects / "stray.json", {"requests": 3})
    assert len(rounds(projects)) == 3
    assert [re.split(r"\. The first|;", message)[0] for message in caplog.messages] == [
        "coda: Files left out: 1, Expected `array`, got `int` - at `$.requests`",
        "coda: Files left out: 1, not a known trace format",
        "coda: Files left out: 1, not a known trace format",
        "coda: Files left out: 1, the file is empty, or holds no rounds",
        "coda: Files left out: 1, with no reply",
        "coda: Lines left out: 1, half written or damaged",
        "coda: Replies left out: 4, repeated by a resumed or forked session",
        "coda: Replies left out: 1, with no token counts",
    ]


@pytest.mark.parametrize(
    ("logged", "stop_reason", "expected"), [(1, None, 625), (1, "end_turn", 1), (540, None, 540)]
)
def test_a_reply_logged_with_its_streams_first_usage_is_estimated(
    tmp_path, caplog, logged, stop_reason, expected
):
    lines = [reply(n, str(n), 0, 1000 * (n + 1), logged) for n in range(20)]
    for line in lines:
        blocks = [{"type": "text", "text": "word " * 500}]
        line["message"] |= {"content": blocks, "stop_reason": stop_reason}
    save(tmp_path / "log.jsonl", user(0), *lines)
    assert [round_[2] for round_ in rounds(tmp_path)["log"]] == [expected] * 20
    assert ("not logged: 20, estimated" in caplog.text) == (expected != logged)


def codex_rounds(began_s, first, rounds_count):
    lines = []
    for number in range(first, first + rounds_count):
        at_s = began_s + 10 * (number - first)
        lines += [codex(at_s, "response_item", type="message", role="user")]
        lines += [count(at_s + 2, 1000 * number + began_s, 100 * number, 10)]
    return lines


def replayed(at_s, lines):
    return [line | {"timestamp": at(at_s)} for line in lines]


SPAWNED = {"source": {"subagent": {"thread_spawn": {"parent_thread_id": "root"}}}}


@pytest.mark.parametrize("replays_head", [True, False])
@pytest.mark.parametrize("second", [SPAWNED, {"forked_from_id": "a"}], ids=["spawn", "fork's fork"])
@pytest.mark.parametrize("first", [SPAWNED, {"forked_from_id": "root"}], ids=["spawn", "fork"])
def test_what_older_codex_versions_replay_counts_once_with_its_true_gaps(
    tmp_path, first, second, replays_head
):
    root = [codex(0, "session_meta", id="root"), *codex_rounds(0, 1, 5)]
    a = [codex(100, "session_meta", id="a", **first), *replayed(100, root[not replays_head :])]
    a += codex_rounds(101, 6, 3)
    copied = (root if second is SPAWNED else a)[not replays_head :]
    b = [codex(200, "session_meta", id="b", **second), *replayed(200, copied)]
    # The root ends last.
    for name, lines in {
        "root": root + codex_rounds(900, 6, 1),
        "a": a,
        "b": b + codex_rounds(201, 9, 3),
    }.items():
        save(tmp_path / f"{name}.jsonl", *lines)

    gaps = {name: [round_[3] for round_ in own] for name, own in rounds(tmp_path).items()}
    assert gaps == {"root": [8, 8, 8, 8, 858, 0], "a": [8, 8, 0], "b": [8, 8, 0]}
    (tmp_path / "root.jsonl").unlink()
    assert sum(map(len, rounds(tmp_path).values())) == 11


def test_sub_agents_with_the_same_counts_are_not_taken_for_copies(tmp_path):
    save(tmp_path / "root.jsonl", codex(0, "session_meta", id="root"), *codex_rounds(0, 1, 2))
    for name in "ab":
        head = codex(50, "session_meta", id=name, **SPAWNED)
        save(tmp_path / f"{name}.jsonl", head, *codex_rounds(50, 1, 2))
    assert [len(own) for own in rounds(tmp_path).values()] == [2, 2, 2]


SAMPLES = Path(__file__).with_name("samples")


def test_qwen_codes_chat_and_a_fork_of_it(tmp_path, caplog):
    for name in ("chat", "fork"):
        (tmp_path / f"{name}.jsonl").write_bytes((SAMPLES / "qwen-code.jsonl").read_bytes())
    assert rounds(tmp_path) == {
        "chat": [
            (0, 3718, 2, 0.275, "read_file"),
            (3720, 1, 2, 4.453, "human"),
            (3723, 8, 2, 0, "human"),
        ]
    }
    assert "not read" not in caplog.text


def test_opencodes_database_among_its_other_files(tmp_path):
    with closing(sqlite3.connect(tmp_path / "opencode.db")) as database:
        database.executescript((SAMPLES / "opencode.sql").read_text())
    (tmp_path / "auth.json").write_text("{}")
    (found,) = rounds(tmp_path).values()
    assert found == [
        (0, 1542, 2, 0.413, "read"),
        (1544, 13, 2, 5.653, "human"),
        (1559, 8, 2, 0, "human"),
    ]

    (tmp_path / "opencode.db").write_text("no database")
    with pytest.raises(TraceError, match="cannot be read as opencode's database"):
        read_traces([tmp_path / "opencode.db"])
