import gzip
import io
from pathlib import Path

import pytest
from xopen import xopen

from coda_sglang.lab.load.scenario import WorkloadOptions
from coda_sglang.lab.load.workload import select_sessions
from coda_sglang.lab.traces.readers import read_traces, text
from coda_sglang.lab.traces.trace import MAX_LINE_CHARS, Round, Session, TraceError

HEADER = "session_id,round_idx,input_len,output_len,prefix_len,tool_wait_after_ms,tool_name\n"
ROWS = ["a,0,1500,20,0,12.5,Read\n", "a,1,30,5,1520,2000,human\n", "é,0,7,1,0,0,\n"]
CLEAN = HEADER + "".join(ROWS)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SESSIONS = [
    Session("a", (Round(0, 1500, 20, 0.0125, "Read"), Round(1520, 30, 5, 2.0, "human"))),
    Session("é", (Round(0, 7, 1, 0.0, None),)),
]
REAL_TRACES = Path(__file__).parents[4] / "../shared/traces"


def packed(compression, content):
    with xopen(data := io.BytesIO(), "wb", format=compression, threads=0) as file:
        file.write(content.encode())
    return data.getvalue()


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "gzip under any name": gzip.compress(CLEAN.encode()),
    "gzip files joined": b"".join(gzip.compress(s.encode()) + b"\0" for s in (HEADER, *ROWS)),
    "zstd files joined": b"".join(packed("zst", part) for part in (HEADER, *ROWS)),
    "xz": packed("xz", CLEAN),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without BOM": CLEAN.encode("utf-16-be"),
    "Windows code page": CLEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": SEMICOLONS,
    "thousands with points": SEMICOLONS.replace("1500", "1.500").replace("2000", "2.000"),
    "thousands with commas": CLEAN.replace("1500", '"1,500"').replace("2000", '"2,000"'),
    "a count shows the mark": SEMICOLONS.replace("12,5", "12,500").replace("1520", "1.520"),
    "three decimals": CLEAN.replace("2000", "2000.000"),
    "counts as floats": CLEAN.replace("1500", "1.5e3").replace(",20,", ",20.0,"),
    "header in words": HEADER.replace("_", " ").title() + "".join(ROWS),
    "columns reversed": "\n".join(",".join(row.split(",")[::-1]) for row in CLEAN.splitlines()),
    "extra column": "".join(f'"a\nnote",{row}' for row in ROWS).join(("note," + HEADER, "")),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,,\n"),
    "title": "sep=,\nRounds, March\n\n" + CLEAN,
    "rows out of order": HEADER + "".join(reversed(ROWS)),
    "files joined": HEADER + ROWS[0] + "\ufeff" + HEADER + ROWS[1] + ROWS[2],
    "no wait after the last round": CLEAN.replace(",0,0,\n", ",0,,\n"),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "title in brackets": "[draft]\n" + CLEAN,
    "capitalised keyword": CLEAN.replace("human", "Human"),
}

REFUSED = {
    "empty": ("", None, "empty"),
    "another format": ('{"id": 1}\n', 1, "not a known trace format"),
    "header only": (HEADER, 1, "no rounds"),
    "missing column": (CLEAN.replace("prefix_len", "x"), 1, "lacks prefix_len"),
    "repeated column": (CLEAN.replace("tool_name", "input_len"), 1, "input_len twice"),
    "round above the header": (ROWS[1] + HEADER + ROWS[0], 1, "above the header"),
    "word": (CLEAN.replace(",30,", ",n/a,"), 3, "input_len 'n/a' is not a number"),
    "NaN": (CLEAN.replace("12.5", "nan"), 2, "not a number"),
    "negative": (CLEAN.replace("12.5", "-1"), 2, "outside the limits"),
    "fraction": (CLEAN.replace("1500", "1.500"), 2, "not a whole number"),
    "huge count": (CLEAN.replace("1500", "9" * 5000), 2, "outside the limits"),
    "huge prompt": (HEADER + "a,0,9000000,1,9000000,0,\n", 2, "over the limit"),
    "ambiguous": (SEMICOLONS.replace("12,5", "12,500"), 2, "could be 12.5 or 12500"),
    "both decimal marks": (CLEAN + 'b,0,1,1,0,1.500,\nb,1,1,1,0,"1,5",\n', 6, "decimal comma"),
    "empty count": (CLEAN.replace(",30,", ",,"), 3, "input_len is empty"),
    "empty wait": (CLEAN.replace("12.5", ""), 2, "only a session's last round"),
    "short row": (CLEAN + "b,0,5\n", 5, "3 cells"),
    "unquoted decimal comma": (CLEAN.replace("12.5", "12,5"), 2, "8 cells"),
    "repeated round": (CLEAN + ROWS[0], 5, "also on line 2"),
    "open quote": (CLEAN.replace("Read", '"Read'), 2, "quote"),
    "total row": (CLEAN + "Total,1,1537,26,1520,2012.5,\n", 5, "summary row"),
    "long line": (CLEAN + "x" * (MAX_LINE_CHARS + 1), 5, "longer than the limit"),
    "long line after a BOM": ("\ufeff" + "x" * 2 * MAX_LINE_CHARS, 1, "longer than the limit"),
    "workbook": (b"PK\x03\x04rest", None, "save it as CSV"),
    "binary": (b"\x7fELF\0\0", 1, "binary"),
    "text after gzip": (
        gzip.compress(CLEAN.encode()) + b"more",
        None,
        "compressed data is damaged",
    ),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-8], None, "compressed data is damaged"),
    "cut zstd": (packed("zst", CLEAN)[:-8], None, "compressed data is damaged"),
}


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("content", SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert read_traces([write(tmp_path / "trace", content)]) == SESSIONS


@pytest.mark.parametrize(("content", "line", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_bad_file_is_refused_with_line_and_cause(tmp_path, content, line, cause):
    path = write(tmp_path / "trace.csv", content)
    with pytest.raises(TraceError) as refusal:
        read_traces([path])
    assert (refusal.value.path, refusal.value.line) == (path, line)
    assert cause in refusal.value.cause


def test_a_plain_file_that_is_named_like_a_compressed_one_is_read(tmp_path):
    assert read_traces([write(tmp_path / "trace.csv.gz", CLEAN)]) == SESSIONS


def test_accents_after_the_sample_are_utf_8_or_are_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(text, "_SAMPLE_BYTES", len(HEADER))
    assert read_traces([write(tmp_path / "trace", CLEAN)]) == SESSIONS
    assert not caplog.text
    assert len(read_traces([write(tmp_path / "trace", CLEAN.encode("cp1252"))])) == 2
    assert "save it as UTF-8. The first is" in caplog.text


def test_a_folder_gives_each_trace_once_and_skips_other_files(tmp_path, caplog):
    first = write(tmp_path / "1.csv", CLEAN)
    write(tmp_path / "2.CSV.gz", gzip.compress(CLEAN.encode()))
    write(tmp_path / "LICENSE", "text")
    write(tmp_path / "._1.csv", b"\0\5\26\7")
    assert read_traces([tmp_path, first]) == SESSIONS * 2
    assert not caplog.text


@pytest.mark.parametrize(("name", "cause"), [("absent.csv", "No such file"), (".", "has no .csv")])
def test_a_path_with_no_trace_is_refused(tmp_path, name, cause):
    with pytest.raises(TraceError, match=cause):
        read_traces([tmp_path / name])


@pytest.mark.skipif(not REAL_TRACES.is_dir(), reason="the real traces are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "totals", "kept"),
    [
        ("claude-code", (471, 31_426, 3_877_121_948, 13_925_856), 356),
        ("swe-agent-runs", (111, 5_631, 252_225_058, 1_453_617), 111),
        ("formats/tracelab/session_rounds_v2_example.csv", (3, 211, 24_011_076, 133_410), 3),
    ],
)
def test_real_traces_give_their_published_totals(name, totals, kept):
    sessions = read_traces([REAL_TRACES / name])
    rounds = [round_ for session in sessions for round_ in session.rounds]
    prompts, outputs = sum(r.prompt_len for r in rounds), sum(r.output_len for r in rounds)
    assert (len(sessions), len(rounds), prompts, outputs) == totals
    assert select_sessions(sessions, WorkloadOptions())[1].kept_sessions == kept
