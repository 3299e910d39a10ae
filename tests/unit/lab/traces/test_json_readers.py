import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coda_sglang.lab.traces.readers import json_objects, read_traces
from coda_sglang.lab.traces.trace import MAX_LINE_CHARS, Round, Session, SubAgent, TraceError

REAL_TRACES = Path(__file__).parents[4] / "../shared/traces"


def at(seconds):
    return f"2026-01-01T00:00:{seconds:06.3f}Z"


def call(name, emitted_s, result_s):
    return {"tool_name": name, "emitted_at": at(emitted_s), "result_at": at(result_s)}


def row(index, total=100, prefix=0, events=(), tools=(), **more):
    return {
        "session_id": "é",
        "round_index": index,
        "input_tokens_total": total,
        "prefix_tokens": prefix,
        "output_tokens": 7,
        "timing_events": [{"event_type": kind, "timestamp": at(s)} for kind, s in events],
        "tools": list(tools),
    } | more


def request(t, prompt, blocks, **more):
    return {"t": t, "in": prompt, "out": 7, "hash_ids": blocks} | more


def weka(*requests):
    return {"id": "w", "block_size": 10, "requests": list(requests)}


def jsonl(objects, **options):
    return "".join(json.dumps(each, ensure_ascii=False, **options) + "\n" for each in objects)


def read(tmp_path, content):
    path = tmp_path / "trace"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_traces([path])


ROWS = [
    row(0, 100, 0, [("user_message", 0), ("text", 1)], [call("Read", 1, 4), call("Bash", 2, 7)]),
    row(1, 150, 107, [("tool_result", 4), ("tool_result", 7), ("text", 9), ("usage_report", 11)]),
    row(2, 170, 150, [("user_message", 30), ("text", 31), ("user_message", 32)]),
]
ROUNDS = (Round(0, 100, 7, 5, "Bash+Read"), Round(107, 43, 7, 21, "human"))
TRACELAB = [Session("é", (*ROUNDS, Round(150, 20, 7, 0, "human")), 1767225600)]
PARENT = weka(
    request(0, 25, [1, 2], stop="tool_use", api_time=1),
    {"type": "subagent", "requests": [request(0, 12, [1]), request(3, 22, [1, 9])]},
    request(9, 45, [1, 2, 3, 4], stop="end_turn", think_time=6, api_time=2),
    request(20, 41, [1, 5, 3, 4], stop=""),
)
CHILD = Session("w/subagent-1", (Round(0, 12, 7, 3), Round(10, 12, 7)), is_sub_agent=True)
PARENTS_ROUNDS = Round(0, 25, 7, 6, "tool"), Round(20, 25, 7, 9, "human"), Round(10, 31, 7)
WEKA = [Session("w", PARENTS_ROUNDS, sub_agents=(SubAgent(CHILD, 0, 0, 6),)), CHILD]
LONG_NOTE = {"note": '"}\\' * MAX_LINE_CHARS}

SAVED_AS = {
    "one a line": jsonl,
    "no last line end": lambda objects: jsonl(objects).rstrip(),
    "gzip": lambda objects: gzip.compress(jsonl(objects).encode()),
    "BOM": lambda objects: jsonl(objects).encode("utf-8-sig"),
    "UTF-16": lambda objects: jsonl(objects).encode("utf-16"),
    "Windows code page": lambda objects: jsonl(objects).encode("cp1252"),
    "CRLF and blank lines": lambda objects: "\r\n" + jsonl(objects).replace("\n", "\r\n \r\n"),
    "reversed": lambda objects: jsonl(objects[::-1], sort_keys=True),
    "pretty-printed": lambda objects: jsonl(objects, indent=2),
    "minified array": lambda objects: json.dumps(objects, separators=(",", ":")),
    "pretty-printed array": lambda objects: json.dumps(objects, indent="\t"),
    "one a line, with commas": lambda objects: jsonl(objects).replace("\n", ",\n"),
    "files joined, each with a BOM": lambda objects: "".join(
        "\ufeff" + jsonl([o]) for o in objects
    ),
    "no line ends": lambda objects: jsonl(objects).replace("\n", ""),
    "very long lines": lambda objects: jsonl([LONG_NOTE | each for each in objects]),
    "counts as floats": lambda objects: jsonl(objects).replace(": 7,", ": 7.0,"),
    "block ids as floats": lambda objects: jsonl(objects).replace("[1, 2]", "[1.0, 2.0]"),
    "counts as text": lambda objects: jsonl(objects).replace(": 7,", ': "7",'),
}

GAPS = {
    "overlapping tools, no next event": ([call("a", 1, 9), call("b", 2, 5)], [], 7),
    "the next request's time wins": ([call("a", 1, 2)], [("user_message", 8)], 7),
    "latency alone": ([{"tool_wall_latency_ms": 1500}, {"tool_wall_latency_ms": 900}], [], 1.5),
    "no result": ([{"emitted_at": at(1), "result_at": None}], [], 0),
    "clock went back": ([call("a", 5, 6)], [("tool_result", 3)], 0),
    "time with no zone": ([{"emitted_at": at(1)[:-1], "result_at": at(3)}], [], 2),
}

CLEAN = jsonl(ROWS)
REFUSED = {
    "missing key": (jsonl([ROWS[0], {"session_id": "a"}]), 2, "round_index"),
    "null count": (jsonl([ROWS[0], row(1, None)]), 2, "input_tokens_total"),
    "negative count": (jsonl([row(0, prefix=-1)]), 1, "prefix_tokens"),
    "fraction": (jsonl([row(0, 1.5)]), 1, "input_tokens_total"),
    "huge count": (jsonl([row(0, 10**9)]), 1, "<= 10000000"),
    "prefix over prompt": (jsonl([row(0, 5, 6)]), 1, "more than input_tokens_total"),
    "bad time": (CLEAN.replace(at(9), "noon"), 2, "timestamp"),
    "NaN as text": (jsonl([row(0, tools=[{"tool_wall_latency_ms": "nan"}])]), 1, "latency"),
    "NaN": (jsonl([ROWS[0], row(1, float("nan"))]), 2, "malformed"),
    "NaN first": (jsonl([row(0, float("nan"))]), 1, "malformed"),
    "syntax, pretty-printed": (jsonl(ROWS, indent=1).replace("100,", "100,,"), 4, "malformed"),
    "row cut short": (CLEAN.replace("[]}\n", "[]\n", 1), 3, "object from line 2"),
    "row cut in a string": (CLEAN[:30] + "\n" + CLEAN, 1, "cut short"),
    "file cut short": (CLEAN[:-9], 3, "cut short"),
    "array cut short": (json.dumps(ROWS)[:-1], 1, "array"),
    "stray text": (CLEAN + "null\n", 4, "expected a JSON object, not 'null'"),
    "empty array": ("[]", None, "no rounds"),
    "two formats": (CLEAN + jsonl([PARENT]), 4, "session_id"),
    "very deep": ('{"a":' * 100_000, None, "nested too deep"),
    "gzip bomb": (gzip.compress(b"{" + b" " * 2**25), None, "expands past the limit"),
    "no requests": (jsonl([weka()]), None, "no rounds"),
    "no block size": ('{"id": "w", "requests": []}', 1, "block_size"),
    "request lacks a count": (jsonl([weka({"t": 0})], indent=1), 5, "requests[0]: Object missing"),
    "bad blocks": (jsonl([weka(request(0, 1, [[1]]))]), 1, "requests[0].hash_ids"),
    "negative gap": (jsonl([weka(request(0, 1, [], think_time=-1))]), 1, "think_time"),
    "empty sub-agent": (jsonl([weka({"type": "subagent"})]), 1, "no list of requests"),
    "fault in a sub-agent": (jsonl([weka({"requests": [3]})]), 1, "requests[0].requests[0]"),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize(
    ("objects", "sessions"), [(ROWS, TRACELAB), ([PARENT], WEKA)], ids=["TraceLab", "weka"]
)
def test_json_as_people_save_it_gives_the_same_sessions(tmp_path, save, objects, sessions):
    assert read(tmp_path, save(objects)) == sessions


@pytest.mark.parametrize(("content", "line", "cause"), REFUSED.values(), ids=REFUSED)
def test_bad_json_is_refused_with_line_and_cause(tmp_path, content, line, cause):
    with pytest.raises(TraceError) as refusal:
        read(tmp_path, content)
    assert refusal.value.line == line
    assert cause in refusal.value.cause


@pytest.mark.parametrize(("tools", "next_events", "gap_s"), GAPS.values(), ids=GAPS)
def test_a_tracelab_gap(tmp_path, tools, next_events, gap_s):
    (session,) = read(tmp_path, jsonl([row(0, tools=tools), row(1, events=next_events)]))
    assert session.rounds[0].gap_s == gap_s


def test_rows_that_repeat_an_index_are_all_kept_in_time_order(tmp_path):
    rows = [row(1, 3), row(0, 1, events=[("text", 9)]), row(0, 2, events=[("text", 5)]), row(1, 3)]
    (session,) = read(tmp_path, jsonl(rows))
    assert [round_.prompt_len for round_ in session.rounds] == [2, 1, 3, 3]


def test_an_inline_sub_agent_is_a_session_of_its_own(tmp_path):
    sessions = read(tmp_path, jsonl([row(0), row(1, parent_session_id="é"), row(2)]))
    assert [(each.id, len(each.rounds)) for each in sessions] == [("é", 2), ("é/subagent", 1)]


def test_weka_requests_are_put_in_time_order(tmp_path):
    assert read(tmp_path, jsonl([weka(*PARENT["requests"][::-1])])) == WEKA


def test_malformed_json_is_refused_without_reading_on():
    pieces = iter(['{"a": 1,,\n', "{}\n"])
    with pytest.raises(TraceError, match="line 1: malformed"):
        list(json_objects.split_objects(Path("trace"), pieces))
    assert list(pieces) == ["{}\n"]


def test_an_object_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_objects, "MAX_OBJECT_BYTES", 1000)
    with pytest.raises(TraceError, match=r"line 4: .* over the limit"):
        read(tmp_path, CLEAN + jsonl([LONG_NOTE]))


TRICKY_TEXT = st.text('"\\{}[],\né', max_size=6)
VALUES = st.recursive(TRICKY_TEXT, lambda v: st.lists(v) | st.dictionaries(TRICKY_TEXT, v))


@given(st.lists(st.dictionaries(TRICKY_TEXT, VALUES, max_size=3), max_size=3), st.booleans())
def test_objects_are_found_whatever_their_text_and_wherever_it_is_cut(objects, is_array):
    text = json.dumps(objects) if is_array else "".join(map(json.dumps, objects))
    found = json_objects.split_objects(Path("trace"), iter(text))
    assert [json.loads(each.text) for each in found] == objects


@pytest.mark.skipif(not REAL_TRACES.is_dir(), reason="the real traces are not beside the checkout")
def test_real_weka_files_match_their_separate_conversion_to_csv():
    converted = {session.id: session for session in read_traces([REAL_TRACES / "claude-code"])}
    both = [each for each in read_traces([REAL_TRACES / "formats/weka"]) if each.id in converted]
    assert both
    assert both == [converted[session.id] for session in both]
