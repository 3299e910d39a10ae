import asyncio
import json
from itertools import groupby

from openai.types.responses import ResponseErrorEvent

from coda_sglang.http.keep_alive import OUTCOME, KeepAlive

SSE = [(b"content-type", b"text/event-stream")]


def exchange(script, request, route="/v1/completions", user_agent=b""):
    """Runs an app that sends each message. None is a long silence, and text is a refusal."""
    sent = []

    async def app(_scope, receive, send):
        await receive()
        for message in script:
            if isinstance(message, str):
                OUTCOME.get().note(503, message)
            else:
                await (asyncio.sleep(0.1) if message is None else send(message))

    async def receive():
        return {"type": "http.request", "body": json.dumps(request).encode()}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "path": route, "headers": [(b"user-agent", user_agent)]}
    asyncio.run(KeepAlive(app, 0.01)(scope, receive, send))
    statuses = [message["status"] for message in sent if "status" in message]
    return statuses, b"".join(message.get("body", b"") for message in sent)


def start(status, headers=()):
    return {"type": "http.response.start", "status": status, "headers": headers}


def body(data, more=False):
    return {"type": "http.response.body", "body": data, "more_body": more}


def test_a_refusal_after_a_keep_alive_becomes_an_error_event():
    script = [None, start(503), body(b'{"message": ', more=True), body(b'"Too long."}')]
    statuses, text = exchange(script, {"stream": True})
    *beats, error, done, _ = text.split(b"\n\n")

    assert (statuses, set(beats), done) == ([200], {b": keep-alive"}, b"data: [DONE]")
    seen = json.loads(error.removeprefix(b"data: "))["error"]
    assert (seen["message"], seen["code"]) == ("Too long.", 503)


def test_a_stream_that_is_refused_before_a_keep_alive_gets_the_real_status():
    script = [
        start(200, SSE),
        body(b"event: created\n\n", True),
        "Full.",
        body(b"event: error\n\n"),
    ]
    statuses, text = exchange(script, {"stream": True}, "/v1/responses")
    assert (statuses, json.loads(text)["error"]["message"]) == ([503], "Full.")


def test_only_claude_code_gets_empty_deltas_and_only_before_its_reply():
    def kinds(user_agent):
        script = [start(200, SSE), None, body(b"event: content_block_start\n\n", True), None]
        lines = exchange(script, {"stream": True}, "/v1/messages", user_agent)[1].splitlines()
        return [
            kind for kind, _ in groupby(line[7:] for line in lines if line.startswith(b"event"))
        ]

    assert kinds(b"claude-cli/2.1.358") == [b"message_delta", b"content_block_start", b"ping"]
    assert kinds(b"Anthropic/Python") == [b"ping", b"content_block_start", b"ping"]


def test_a_refusal_keeps_its_type():
    refusal = b'{"type": "error", "error": {"type": "overloaded_error", "message": "Full."}}'
    _, text = exchange([None, start(503), body(refusal)], {"stream": True})
    assert b'"type":"overloaded_error"' in text


def test_a_responses_refusal_is_that_protocols_error_event():
    script = [None, start(503), body(b'{"message": "Full."}')]
    *_, name, data, _ = exchange(script, {"stream": True}, "/v1/responses")[1].splitlines()
    event = ResponseErrorEvent.model_validate_json(data.removeprefix(b"data: "), strict=True)
    assert (name, event.code, event.message) == (b"event: error", "503", "Full.")


def test_a_reply_that_is_not_streamed_keeps_its_status_and_body():
    assert exchange([None, start(503), None, body(b"{}")], {}) == ([503], b"{}")


def test_nothing_is_sent_inside_an_event_or_after_the_last():
    script = [start(200, SSE), body(b"data: ", more=True), None, body(b"1\n\n"), None]
    assert exchange(script, {"stream": True}) == ([200], b"data: 1\n\n")


def test_a_responses_stream_gets_numbered_events_of_its_own():
    kinds = [
        "response.created",
        "response.in_progress",
        "response.output_text.delta",
        "response.end",
    ]
    created, in_progress, delta, end = (
        body(f'event: {kind}\ndata: {{"type":"{kind}","sequence_number":{n}}}\n\n'.encode(), True)
        for n, kind in enumerate(kinds)
    )
    script = [start(200, SSE), created, in_progress, None, delta, None, end]
    lines = exchange(script, {"stream": True}, "/v1/responses")[1].splitlines()
    events = [json.loads(line[5:]) for line in lines if line.startswith(b"data:")]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    runs = [(kind, len([*run]) > 1) for kind, run in groupby(event["type"] for event in events)]
    assert runs == [
        *zip(kinds[:3], (False, True, False), strict=True),
        ("response.in_progress", True),
        (kinds[3], False),
    ]
