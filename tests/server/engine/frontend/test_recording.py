"""`--coda-record`, on the server that runs SGLang's default policy."""

import csv
import re
import time

import pytest

from coda_sglang.lab.traces.readers import read_traces
from tests.support.server import tokens, wait_until, words

pytestmark = pytest.mark.admission


def rows(server):
    with open(server.directory / "rounds.csv") as file:
        return list(csv.DictReader(file))


def test_a_session_is_recorded_with_its_lengths_gaps_and_tools_and_no_text(fcfs):
    known, history = len(rows(fcfs)), f"{words(99)} call-fast"
    sampling = {"max_new_tokens": 8, "temperature": 0}
    fcfs.post("/generate", text=history, sampling_params=sampling)
    began = time.monotonic()
    assert fcfs.get("/health_generate").ok
    time.sleep(0.5)
    fcfs.post("/generate", text=f"{history} {words(19)} answer", sampling_params=sampling)
    most_ms = 1e3 * (time.monotonic() - began)

    first, second = wait_until(
        lambda: rows(fcfs)[known + 1 :] and rows(fcfs)[known:], "it is saved"
    )
    columns = "round_idx", "prefix_len", "input_len", "output_len", "tool_name"
    assert [first[column] for column in columns] == ["0", "0", "100", "2", "fast"]
    assert [second[column] for column in columns] == ["1", "100", "20", "2", ""]
    assert first["session_id"] == second["session_id"]
    assert 500 <= int(first["tool_wait_after_ms"]) <= most_ms + 500
    assert not re.search(r"\bt\d+\b", (fcfs.directory / "rounds.csv").read_text())


def test_two_ids_are_two_sessions(fcfs):
    def lengths():
        sessions = read_traces([fcfs.directory / "rounds.csv"])
        return [[round_.prompt_len for round_ in s.rounds] for s in sessions]

    prompt = tokens(333)
    for extra, name in enumerate("aba"):
        fcfs.generate(prompt + [20] * extra, headers={"x-session-id": name})
    wait_until(lambda: [333, 335] in lengths() and [334] in lengths(), "both are recorded")


def test_a_full_disk_stops_the_recording_and_not_the_server(fcfs):
    """It comes last, since a recording does not start again."""
    known = len(rows(fcfs))
    fcfs.generate(tokens(50))
    wait_until(lambda: len(rows(fcfs)) > known, "it is saved")
    with fcfs.fault("disk-is-full"):
        fcfs.generate(tokens(50))
        wait_until(lambda: "No space left on device. Serving goes on" in fcfs.log, "it stops")
        assert len(fcfs.generate(tokens(50), 3)["output_ids"]) == 3

    sessions = read_traces([fcfs.directory / "rounds.csv"])
    assert sum(len(session.rounds) for session in sessions) == known + 1
