import json

import pytest

from coda_sglang.http.client_ids import Sender, header_priority, sender_of


def sender(headers=None, **body):
    return sender_of(headers or {}, json.dumps(body).encode(), "x-user")


def hashed(text):
    return text and sender(user=text).ids.user


def claude(**ids):
    return {"metadata": {"user_id": json.dumps(ids)}}


CLIENTS = {
    "Claude Code": ({}, claude(device_id="d", account_uuid="a", session_id="s"), "s", "a"),
    "with no account": ({}, claude(device_id="d", account_uuid="", session_id="s"), "s", "d"),
    "an older one": ({}, {"metadata": {"user_id": "user_d_account__session_s"}}, "s", "d"),
    "Anthropic's SDK": ({}, {"metadata": {"user_id": "u"}}, None, "u"),
    "Codex": ({"thread-id": "t", "session-id": "s"}, {"prompt_cache_key": "k"}, "t", "t"),
    "OpenAI's SDK": ({}, {"prompt_cache_key": "k", "user": "u"}, None, "u"),
    "a cache key alone": ({}, {"prompt_cache_key": "k"}, None, "k"),
    "a gateway": ({"x-user": "g", "x-session-id": "s"}, {"user": "u"}, "s", "g"),
    "Qwen Code": ({}, {}, None, None),
}


@pytest.mark.parametrize(("headers", "body", "session", "user"), CLIENTS.values(), ids=CLIENTS)
def test_the_ids_of_each_client(headers, body, session, user):
    assert sender(headers, **body).ids[:2] == (hashed(session), hashed(user))


@pytest.mark.parametrize("bad", ["", " ", "x" * 2000, 2**70, [1], {"user_id": 1.5}, True, None])
def test_a_bad_id_or_priority_is_ignored(bad):
    assert sender(user=bad, prompt_cache_key=bad, metadata=bad, priority=bad) == Sender()


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"\xff", b'{"user": "\xff"}', b'{"user":' + b"[" * 10**5]
)
def test_a_body_that_cannot_be_read_has_no_ids(body):
    assert sender_of({}, body, None) == Sender()


def test_the_header_overrules_the_bodys_priority():
    assert sender({"x-coda-priority": "0"}, priority=9).priority == 0


@pytest.mark.parametrize("text", ["high", "1.5", "9" * 19, "1_0", "9" * 5000])
def test_a_bad_priority_header_is_named(text):
    with pytest.raises(ValueError, match="x-coda-priority"):
        header_priority({"x-coda-priority": text})
