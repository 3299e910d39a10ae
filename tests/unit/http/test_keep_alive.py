import asyncio
import json

from coda_sglang.http.keep_alive import KeepAlive

SSE = [(b"content-type", b"text/event-stream")]


def exchange(script, request):
    """Runs an app that sends each message of `script`. None there is a long silence."""
    sent = []

    async def app(_scope, receive, send):
        await receive()
        for message in script:
            await (asyncio.sleep(0.1) if message is None else send(message))

    async def receive():
        return {"type": "http.request", "body": json.dumps(request).encode()}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "path": "/v1/chat/completions"}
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


def test_a_refusal_keeps_its_type():
    refusal = b'{"type": "error", "error": {"type": "overloaded_error", "message": "Full."}}'
    _, text = exchange([None, start(503), body(refusal)], {"stream": True})
    assert b'"type":"overloaded_error"' in text


def test_a_reply_that_is_not_streamed_keeps_its_status_and_body():
    assert exchange([None, start(503), None, body(b"{}")], {}) == ([503], b"{}")


def test_nothing_is_sent_inside_an_event_or_after_the_last():
    script = [start(200, SSE), body(b"data: ", more=True), None, body(b"1\n\n"), None]
    assert exchange(script, {"stream": True}) == ([200], b"data: 1\n\n")
