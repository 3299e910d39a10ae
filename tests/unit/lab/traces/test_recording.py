import csv
import subprocess
import sys
from array import array
from itertools import chain

import pytest

from coda_sglang.config import StartupError
from coda_sglang.lab.traces.readers import read_traces, round_csv
from coda_sglang.lab.traces.readers.notes import Notes
from coda_sglang.lab.traces.readers.text import read_pieces
from coda_sglang.recording.rounds import Round, RoundFile, RoundLog


def record(path, *rounds):
    file = RoundFile(str(path))
    log = RoundLog(file)
    for prompt, reply, arrived_ms, tool in rounds:
        log.add(
            Round(array("q", prompt), array("q", reply), None, arrived_ms, arrived_ms + 100, tool)
        )
    file.close()
    return [
        [(r.prefix_len, r.input_len, r.output_len, r.gap_s, r.tool) for r in session.rounds]
        for session in read_traces([path])
    ]


def test_interleaved_sessions_read_back_and_a_restart_appends(tmp_path):
    path, ours, theirs = tmp_path / "rounds.csv", range(100), range(500, 550)
    sessions = record(
        path,
        (ours, [100, 101], 0, 'a "b", c'),
        (theirs, [7], 50, "human"),
        (range(130), [7], 2100, "unknown"),
    )
    assert sorted(sessions) == [
        [(0, 50, 1, 0, "human")],
        [(0, 100, 2, 2.0, 'a "b", c'), (102, 28, 1, 0, None)],
    ]
    assert len(record(path, (ours, [7], 0, "x"))) == 3


def test_a_session_that_returns_during_a_read_does_not_fail_the_read(tmp_path):
    log = RoundLog(file := RoundFile(str(path := tmp_path / "rounds.csv")))
    log.add(Round(array("q", range(100)), array("q", [100]), None, 0, 100, "x"))
    pieces = read_pieces(path)
    already_read = [next(pieces), next(pieces)]
    log.add(Round(array("q", range(130)), array("q", [7]), None, 2100, 2200, "x"))
    file.close()

    (session,) = round_csv.read(path, chain(already_read, pieces), Notes())
    assert [round_.prompt_len for round_ in session.rounds] == [100]
    assert [round_.prompt_len for round_ in read_traces([path])[0].rounds] == [100, 130]


def test_a_retry_that_overlaps_its_first_try_has_no_negative_gap(tmp_path):
    (rounds,) = record(tmp_path / "rounds.csv", (range(9), [1], 0, "x"), (range(9), [1], 10, "x"))
    assert [round_[:4] for round_ in rounds] == [(0, 9, 1, 0), (8, 1, 1, 0)]


def test_another_file_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(StartupError, match="something other than a recording"):
        RoundFile(str(tmp_path / "notes.txt"))
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(StartupError, match="No such file or directory"):
        RoundFile(str(tmp_path / "absent" / "rounds.csv"))


def test_two_servers_cannot_share_a_file(tmp_path):
    path = str(tmp_path / "rounds.csv")
    first = RoundFile(path)
    program = f"from coda_sglang.recording.rounds import RoundFile; RoundFile({path!r})"
    second = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    first.close()
    assert "another server is using it" in second.stderr


@pytest.mark.parametrize("hint", ["=1+1", "@SUM(1;2)", "-2+3", "'=1", " +1", "a;=1", "'quoted"])
def test_no_cell_is_a_formula_and_a_hint_reads_back_as_it_came(tmp_path, hint):
    ((round_,),) = record(path := tmp_path / "rounds.csv", (range(9), [1], 5000, hint))
    assert round_[-1] == hint
    for delimiter in ",;":
        cells = [
            c for row in csv.reader(path.read_text().splitlines(), delimiter=delimiter) for c in row
        ]
        assert not any(cell.strip().startswith(tuple("=+-@")) for cell in cells)
    assert read_traces([path])[0].start_s == 5


def test_a_recording_from_before_arrival_times_reads_the_same_and_is_appended_to(tmp_path):
    header = "session_id,round_idx,input_len,output_len,prefix_len,tool_wait_after_ms,tool_name\n"
    old = f"{header}0-0,0,5,1,0,        7,=1+1\n0-0,1,5,1,6,         ,'=2\n"
    (path := tmp_path / "rounds.csv").write_text(old)
    assert record(path, (range(9), [1], 0, "x")) == [
        [(0, 5, 1, 0.007, "=1+1"), (6, 5, 1, 0, "'=2")],
        [(0, 9, 1, 0, "x")],
    ]
    assert path.read_text().startswith(old)


def test_a_rewritten_history_stays_one_session(tmp_path):
    log, history = RoundLog(RoundFile(tmp_path / "rounds.csv")), list(range(2_000))
    for n in range(3):
        history += range(5_000 + 100 * n, 5_100 + 100 * n)
        prompt = array("q", [*history[:10], 9_000 + n, *history[10:]])
        log.add(Round(prompt, array("q", [1]), None, 10.0 * n, 10.0 * n + 1, "bash"))
    (session,) = read_traces([tmp_path / "rounds.csv"])
    assert [round_.prefix_len for round_ in session.rounds] == [0, 10, 10]
