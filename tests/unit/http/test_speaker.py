import json

import pytest

from coda_sglang.http.speaker import task_of
from coda_sglang.policy.sessions.ids import Speaker

PERSON, AGENT = Speaker.PERSON, Speaker.AGENT
ASKS, ANSWERS = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}
RESULT = {"role": "user", "content": [{"type": "tool_result"}, {"type": "text"}]}


def chat(*messages, key="messages"):
    return {key: messages, "tools": [{}]}


def read(body, headers=None, has_session_id=False):
    return task_of(headers or {}, json.dumps(body).encode(), has_session_id=has_session_id)


LAST_MESSAGES = {
    "a first prompt": (chat(ASKS), PERSON),
    "a later prompt": (chat(ASKS, ANSWERS, ASKS), PERSON),
    "a tool's message": (chat(ASKS, ANSWERS, {"role": "tool", "content": "ok"}), AGENT),
    "a result in a user's message": (chat(ASKS, ANSWERS, RESULT), AGENT),
    "an instruction after it": (chat(ASKS, ANSWERS, RESULT, {"role": "system"}), AGENT),
    "a call's output": (chat(ASKS, {"type": "function_call_output"}, key="input"), AGENT),
    "text as the input": ({"input": "hi", "tools": [{}]}, PERSON),
    "an agent that declares no tools": ({"messages": [ASKS, ANSWERS, ASKS]}, None),
    "no conversation": ({"input_ids": [1]}, None),
    "a malformed one": ({"messages": 5}, None),
}


@pytest.mark.parametrize(("body", "speaker"), LAST_MESSAGES.values(), ids=LAST_MESSAGES)
def test_who_spoke_last(body, speaker):
    assert read(body) == (None, speaker)


def test_a_new_conversation_under_a_sessions_id_may_be_a_sub_agents():
    assert read(chat(ASKS), has_session_id=True) == (None, Speaker.OPENING)


def claude(kind):
    return {"x-claude-code-prompt-id": "p", "x-claude-code-request-class": kind}


def codex(**metadata):
    return {"x-codex-turn-metadata": json.dumps(metadata)}


HINTS = {
    "Claude Code": (claude("main"), ("p", PERSON)),
    "its sub-agent": (claude("subagent"), ("p", AGENT)),
    "its compaction": (claude("compaction"), ("p", AGENT)),
    "its title request": (claude("auxiliary"), (None, PERSON)),
    "Codex": (codex(turn_id="t"), ("t", PERSON)),
    "Codex's sub-agent": (codex(turn_id="t", root_turn_id="r", subagent_kind="x"), ("r", AGENT)),
    "a hint that is not JSON": ({"x-codex-turn-metadata": "{"}, (None, PERSON)),
}


@pytest.mark.parametrize(("headers", "expected"), HINTS.values(), ids=HINTS)
def test_an_agents_hints(headers, expected):
    assert read(chat(ASKS), headers) == expected
