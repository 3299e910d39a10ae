import json
from pathlib import Path

import pytest

from coda_sglang.cli import main
from coda_sglang.lab.traces.stats import Distribution, describe_trace
from coda_sglang.lab.traces.trace import Round, Session

REAL_TRACES = Path(__file__).parents[4] / "../shared/traces"
HEADER = "session_id,round_idx,input_len,output_len,prefix_len,tool_wait_after_ms,tool_name\n"
GROWING = (
    Round(0, 100, 10, 1, "Read"),
    Round(110, 90, 10, 9, "Bash"),
    Round(210, 190, 10, 60, "human"),
    Round(50, 50, 10, 500, "Read"),
)
STATS = describe_trace([Session("a", GROWING), Session("b", (Round(0, 200, 5),))])

EXPECTED = {
    "sessions": 2,
    "rounds": 5,
    "input_tokens": 1000,
    "output_tokens": 45,
    "prompt_len": Distribution(5, 200, 200, 400, 400, 400, 400),
    "context_growth": Distribution(1, 4, 4, 4, 4, 4, 4),
    "grew_4x_share": 1,
    "tool_gap_s": Distribution(2, 5, 1, 9, 9, 9, 9),
    "human_gap_s": Distribution(1, 60, 60, 60, 60, 60, 60),
    "tool_time_in_longest": dict.fromkeys(["1%", "5%", "10%", "25%", "50%"], 0.9),
    "prefix_reuse": 0.37,
    "tool_follow_up_share": 0.4,
    "tool_follow_up_reuse": 320 / 600,
}
PUBLISHED = {
    "claude-code/rounds.csv.gz": [471, 31_426, 3_877_121_948, 13_925_856],
    "swe-agent-runs/rounds.csv.gz": [111, 5_631, 252_225_058, 1_453_617],
    "formats/weka": [11, 146, 8_715_335, 76_568],
    "formats/tracelab/round_trace.jsonl": [2, 19, 514_012, 11_335],
    "formats/tracelab/session_rounds_v2_example.csv": [3, 211, 24_011_076, 133_410],
}
MISTAKES = {
    "no file": ("", "Missing argument"),
    "absent file": ("absent.csv", "absent.csv: No such file"),
    "output over the input": ("t.csv --json ./t.csv", "would overwrite"),
    "output over a file of the folder": (". --json t.csv", "would overwrite"),
    "output in no folder": ("t.csv --json absent/out.json", "cannot write"),
}


@pytest.mark.parametrize("key", EXPECTED)
def test_a_figure_of_a_small_trace(key):
    assert getattr(STATS, key) == EXPECTED[key]


def test_a_trace_with_nothing_to_divide_by_gives_nulls(tmp_path):
    (tmp_path / "t.csv").write_text(HEADER + "a,0,0,0,0,0,\na,1,0,0,0,0,\n")
    assert main(["trace", "stats", str(tmp_path / "t.csv"), "--json", str(tmp_path / "o")]) == 0
    written = json.loads((tmp_path / "o").read_text())
    for key in ("context_growth", "prefix_reuse", "tool_gap_s", "tool_follow_up_share"):
        assert written[key] is None


def test_a_tool_name_cannot_drive_the_terminal(tmp_path, capsys):
    rows = "a,0,9,1,0,5,[/b]\x1b[2J\na,1,9,1,9,5,Read\na,2,9,1,9,0,\n"
    (tmp_path / "t.csv").write_text(HEADER + rows)
    assert main(["trace", "stats", str(tmp_path)]) == 0
    assert r"[/b]\x1b[2J" in capsys.readouterr().out


@pytest.mark.parametrize(("arguments", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_gets_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text(HEADER + "a,0,9,1,0,0,\n")
    assert main(["trace", "stats", *arguments.split()]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.skipif(not REAL_TRACES.is_dir(), reason="the real traces are not beside the checkout")
@pytest.mark.parametrize("name", PUBLISHED)
def test_real_traces_give_their_published_totals(name, tmp_path):
    assert main(["trace", "stats", str(REAL_TRACES / name), "--json", str(tmp_path / "o")]) == 0
    written = json.loads((tmp_path / "o").read_text())
    keys = ("sessions", "rounds", "input_tokens", "output_tokens")
    assert [written[key] for key in keys] == PUBLISHED[name]
