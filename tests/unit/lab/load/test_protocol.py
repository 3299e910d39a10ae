import json
from array import array

import pytest

from coda_sglang.lab.load.clients import Send
from coda_sglang.lab.load.protocol import ReplyStream, ServerInfo, StreamError, encode_request
from coda_sglang.lab.load.records import CachedTokens

LENGTH = {"type": "length", "length": 4}
DONE = b"data: [DONE]\n\n"


def event(ids, total, finish=None, **meta):
    meta |= {"completion_tokens": total, "finish_reason": finish}
    return b"data: %s\n\n" % json.dumps({"output_ids": ids, "meta_info": meta}).encode()


STREAMS = {
    "cumulative": [event([7], 1), event([7, 7, 8], 3), event([7, 7, 8, 9], 4, LENGTH)],
    "incremental": [event([7], 1), event([7, 8], 3), event([9], 4, LENGTH)],
    "empty last event": [b": ping\n\n", event([7, 7, 8, 9], 4), event([], 4, LENGTH)],
}
REFUSALS = {
    "error event": (b'data: {"error": {"message": "too\\nlong", "code": 400}}\n\n', "^too long$"),
    "abort": (event([], 0, {"type": "abort", "message": "queue is full"}), "queue is full"),
    "bare abort": (event([7], 1, {"type": "abort", "message": None}), "aborted"),
    "not JSON": (b"data: <html>\n\n", "unreadable"),
}


@pytest.mark.parametrize("piece", [1, 50, 10_000])
@pytest.mark.parametrize("events", STREAMS.values(), ids=STREAMS)
def test_a_reply_is_collected_however_it_is_split(events, piece):
    data, reply = b"".join(events) + DONE, ReplyStream()
    tokens = sum(reply.feed(data[at : at + piece]) for at in range(0, len(data), piece))
    assert (tokens, reply.output_ids, reply.finished) == (4, [7, 7, 8, 9], True)


def test_cumulative_ids_may_run_ahead_of_the_count():
    reply = ReplyStream()
    assert [reply.feed(event([7], 1)), reply.feed(event([7, 7, 8], 2))] == [1, 2]


def test_a_stream_without_a_finish_reason_is_not_finished():
    reply = ReplyStream()
    reply.feed(event([7], 1) + DONE)
    assert not reply.finished


@pytest.mark.parametrize(("data", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_inside_the_stream_is_an_error(data, message):
    with pytest.raises(StreamError, match=message):
        ReplyStream().feed(data)


@pytest.mark.parametrize(
    ("details", "cached"),
    [
        (None, CachedTokens(device=9)),
        ({"device": 4, "host": 5}, CachedTokens(4, 5)),
        ({"device": 2, "host": 3, "storage": 4, "storage_backend": "file"}, CachedTokens(2, 3, 4)),
    ],
)
def test_reuse_is_read_by_tier(details, cached):
    reply = ReplyStream()
    reply.feed(event([7], 1, LENGTH, cached_tokens=9, cached_tokens_details=details))
    assert reply.cached == cached


@pytest.mark.parametrize("tool", ["Bash", None])
def test_a_request_fixes_its_length_and_names_a_known_tool(tool):
    body = json.loads(encode_request(Send(0, 0.0, array("q", [40, 41]), 5, tool, None, 0)))
    assert body["input_ids"] == [40, 41]
    assert body["sampling_params"] == {"max_new_tokens": 5, "ignore_eos": True, "temperature": 0}
    actions = body.get("kv_hints", {"actions": []})["actions"]
    hints = [(action["action_type"], action["payload"]) for action in actions]
    assert hints == ([("coda.waits_on", {"tool": tool})] if tool else [])


@pytest.mark.parametrize(
    ("facts", "scale"),
    [
        ({}, 1),
        ({"max_req_input_len": 60_000}, 1 / 2),
        ({"max_total_num_tokens": 25_000}, 1 / 5),
        ({"device": "cpu"}, 1 / 25),
    ],
    ids=["fits", "short context", "small pool", "CPU"],
)
def test_lengths_are_scaled_to_what_the_server_takes(facts, scale):
    server = ServerInfo(**{"schedule_policy": "fcfs", "max_total_num_tokens": 370_000} | facts)
    assert server.fitting_scale(100_000) == scale
