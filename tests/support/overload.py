"""Brings a worker that runs two requests at a time into overload."""

from tests.support.server import tokens, wait_until

CONTEXT, QUEUE_LIMIT = 400, 12
# So that the two slots are the limit, however slow the machine is.
GENEROUS_TARGET = "--coda-target-token-ms", 1e9
LONG_TASK = {"x-claude-code-prompt-id": "long"}


def abort_all(server):
    server.post("/abort_request", abort_all=True)
    wait_until(lambda: not server.worker()["tracked_requests"], "all have ended")


def take_both_seats(server, **options):
    return [server.start("seated", tokens(CONTEXT), 1500, **options) for _ in range(2)]


def begin_long_task(server, length=CONTEXT, **options):
    """Its turns also make most of the traffic a session's."""
    history = tokens(length)
    for _ in range(60):
        history += tokens(1)
        server.generate(history, headers=LONG_TASK, **options)


def engage(server, **options):
    """Returns the two requests that then run. A new task waits for a seat, ahead of long ones."""
    server.slow_steps(None)
    begin_long_task(server, **options)
    server.slow_steps(0.05)
    seated = take_both_seats(server, **options)
    server.submit("front", tokens(CONTEXT), **options)
    return seated


def park(server, *requests, **options):
    """Each is a name and a prompt. They are of the long task, and have waited for 10 s."""
    parked = [server.submit(*request, headers=LONG_TASK, **options) for request in requests]
    server.skip_time(10)
    return parked


def park_and_release(server, context=850):
    """On a server with no storage, whose cache holds fewer than eight such sessions."""
    history = tokens(200)
    for _ in range(60):
        history += tokens(1)
        server.generate(history)
    server.post("/coda/settings", max_park_s=600, park_budget=1)
    server.slow_steps(0.05)
    replies = [server.submit("session", tokens(context), 100) for _ in range(8)]
    wait_until(lambda: server.worker()["parked"], "some are parked")
    server.slow_steps(None)
    assert all(len(reply.result()["output_ids"]) == 100 for reply in replies)
    server.wait_until_empty()
