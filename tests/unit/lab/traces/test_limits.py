"""Reading takes bounded memory, and input past a limit is refused or left out with the cause."""

import gzip
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from xopen import xopen

from coda_sglang.lab.traces.readers import agent_logs, json_objects, read_traces, text
from coda_sglang.lab.traces.trace import MAX_LOG_LINE_CHARS, TraceError
from tests.unit.lab.traces.test_agent_logs import PARENT, codex, count, reply, rounds, save, user
from tests.unit.lab.traces.test_json_readers import row

SESSION = '{"id": "a", "block_size": 1, "requests": [%s]}'
REQUEST = '{"t": 0, "in": 1, "out": 1, "hash_ids": [%s1]}'
HEADER = "session_id,round_idx,input_len,output_len,prefix_len,tool_wait_after_ms\n"
FILES = {
    "30 million ids": (lambda: SESSION % (REQUEST % ("123," * 30_000_000)), "20,000,000 values"),
    "10 million ids": (lambda: SESSION % (REQUEST % ("999," * 10_000_000)), "hash_ids is over"),
    "empty requests": (lambda: SESSION % ("{}," * 15_000_000 + "{}"), "1,000,000 objects"),
    "empty sessions": (lambda: f"{SESSION % ''}\n" * 2_000_000, "sessions have no request"),
}
UNDER_A_CAP = (
    "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9));"
    "from coda_sglang.cli import main; sys.exit(main())"
)


@pytest.mark.parametrize(("make", "cause"), FILES.values(), ids=FILES)
def test_it_is_refused_with_the_cause_in_a_gigabyte(tmp_path, monkeypatch, make, cause):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    content, path = make(), tmp_path / "trace"
    path.write_bytes(content.encode())
    command = [sys.executable, "-c", UNDER_A_CAP, "trace", "stats", path]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    path.unlink()
    assert cause in line


FILLER = "x" * 4_000
ROUND_OF = {
    "Claude Code": lambda n: [user(0, text=FILLER)] * 20 + [reply(1, str(n), 0, 100, 5)],
    "Codex": lambda n: [codex(0, "compacted", text=FILLER)] * 20 + [count(1, n + 1, 100, 5)],
}


@pytest.fixture
def peak_bytes(monkeypatch):
    """Gives a function that returns the peak memory since its last call."""
    monkeypatch.setattr(text, "_SAMPLE_BYTES", 2**16)

    def peak():
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        tracemalloc.start()
        return size

    yield peak
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("kind", "suffix"), [("Claude Code", ""), ("Claude Code", ".gz"), ("Codex", ".zst")]
)
def test_memory_does_not_grow_with_a_log(tmp_path, monkeypatch, peak_bytes, kind, suffix):
    monkeypatch.setattr(text, "MAX_EXPANSION", 10**6)
    with xopen(tmp_path / f"log.jsonl{suffix}", "w", threads=0) as log:
        log.writelines(json.dumps(line) + "\n" for n in range(400) for line in ROUND_OF[kind](n))
    read_traces([tmp_path])  # The first call loads chardet's models.
    peak_bytes()
    (session,) = read_traces([tmp_path])
    assert len(session.rounds) == 400
    assert peak_bytes() < 8e6


def test_a_json_array_on_one_line_is_streamed(peak_bytes):
    pieces = iter(["[", *[json.dumps(row(0, note=FILLER)) + ","] * 8_000, "]"])
    peak_bytes()
    assert sum(1 for _ in json_objects.split_objects(Path("trace"), pieces)) == 8_000
    assert peak_bytes() < 1e6


def test_files_that_are_left_out_are_not_kept_in_memory(tmp_path, peak_bytes):
    save(tmp_path / "log.jsonl", *PARENT)
    for number in range(30):
        save(tmp_path / f"{number}.json", {"text": FILLER * 100})
    rounds(tmp_path)  # The first call loads chardet's models.
    peak_bytes()
    assert rounds(tmp_path)
    assert peak_bytes() < 8e6


def test_a_long_line_is_not_held_whole(peak_bytes):
    pieces = [*[FILLER] * 10_000, "\n", "next\n"]
    peak_bytes()
    (_, cut), after = text.numbered_lines(pieces, 10_000)
    assert (len(cut), after) == (12_000, (2, "next\n"))
    assert peak_bytes() < 1e6


@pytest.mark.parametrize("place", [0, 3])
@pytest.mark.parametrize("filler", ["x" * MAX_LOG_LINE_CHARS, [0] * 2_000], ids=["text", "values"])
def test_a_log_loses_only_a_line_over_the_limit(tmp_path, monkeypatch, caplog, filler, place):
    monkeypatch.setattr(agent_logs, "MAX_OBJECT_PARTS", 1_000)
    save(log := tmp_path / "log.jsonl", *PARENT)
    whole = rounds(log)
    save(log, *PARENT[:place], user(0, filler=filler), *PARENT[place:])
    assert rounds(log) == whole
    (message,) = caplog.messages
    assert "Lines left out: 1, over the limit of 12,000,000 characters" in message
    assert message.endswith(f"line {place + 1}")


LOG_LINE = json.dumps(user(0)) + "\n"
PAST_A_LIMIT = {
    "a bomb in a log": (LOG_LINE + "x" * 2**22, "expands past the limit of 300 times"),
    "blank lines in a log": (LOG_LINE + "\n" * 2**22, "blank lines"),
    "blank lines in a CSV": (HEADER + "\n" * 2**22, "blank lines"),
    "only blank lines": ("\n" * 2**22, "blank lines"),
    "a long line in a CSV": (HEADER + "x" * 70_000, "longer than the limit"),
    "an endless object": ('{"a": "' + "x" * 70_000, "over the limit"),
}


@pytest.fixture(params=PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def bad_file(request, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_SAMPLE_BYTES", 2**17)
    monkeypatch.setattr(text, "MAX_BLANK_LINES", 1_000)
    monkeypatch.setattr(json_objects, "MAX_OBJECT_BYTES", 1_000)
    content, cause = request.param
    (path := tmp_path / "bad.jsonl.gz").write_bytes(gzip.compress(content.encode()))
    return path, cause


def test_a_pipe_has_the_same_limits(bad_file):
    path, cause = bad_file
    with (
        subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat,
        pytest.raises(TraceError, match=cause),
    ):
        read_traces([Path(f"/dev/fd/{cat.stdout.fileno()}")])


def test_a_folder_loses_only_the_file_past_a_limit(bad_file, caplog):
    path, cause = bad_file
    save(path.with_name("good.jsonl"), *PARENT)
    assert "good" in rounds(path.parent)
    (message,) = caplog.messages
    assert cause in message
    assert str(path) in message
