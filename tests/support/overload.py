"""Brings a worker that runs two requests at a time into overload."""

from tests.support.server import tokens, wait_until

CONTEXT, QUEUE_LIMIT = 400, 12
# So that the two slots are the limit, however slow the machine is.
GENEROUS_TARGET = "--coda-target-token-ms", 1e9


def abort_all(server):
    server.post("/abort_request", abort_all=True)
    wait_until(lambda: not server.worker()["tracked_requests"], "all have ended")


def take_both_seats(server, **options):
    return [server.start("seated", tokens(CONTEXT), 1500, **options) for _ in range(2)]


def burst(server, **options):
    take_both_seats(server, **options)
    for _ in range(10):
        server.submit("burst", tokens(CONTEXT), **options)


def overload(server, **options):
    server.slow_steps(0.05)
    burst(server, **options)
    wait_until(lambda: server.skip_time(30) or server.worker()["load"] > 2.9, "it is overloaded")


def engage(server, **options):
    """Returns the two requests that then run."""
    history = tokens(CONTEXT)

    def raise_the_load():
        overload(server, **options)
        server.slow_steps(None)
        abort_all(server)

    def take_a_turn():
        history.extend(tokens(1))
        server.generate(history, **options)
        return server.worker()["overloaded"]

    raise_the_load()
    wait_until(take_a_turn, "enough of the traffic is a session's")
    # So that the new sessions of a test do not tip it back. The load falls meanwhile.
    for _ in range(20):
        take_a_turn()
    raise_the_load()
    server.slow_steps(0.05)
    return take_both_seats(server, **options)


def park(server, *requests, **options):
    """Each is a name and a prompt. They wait until they cannot be on time."""
    parked = [server.submit(*request, **options) for request in requests]
    server.skip_time(10)
    return parked


def park_and_release(server, context=850):
    """On a server with no storage, whose cache holds fewer than eight such sessions."""
    history = tokens(200)
    for _ in range(60):
        history += tokens(1)
        server.generate(history)
    server.post("/coda/settings", max_park_s=600)
    server.slow_steps(0.05)
    replies = [server.submit("session", tokens(context), 100) for _ in range(8)]
    wait_until(lambda: server.worker()["parked"], "some are parked")
    server.slow_steps(None)
    assert all(len(reply.result()["output_ids"]) == 100 for reply in replies)
    server.wait_until_empty()
