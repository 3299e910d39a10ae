"""Overload control on a real server that runs two requests at a time."""

from concurrent.futures import wait

import pytest

from tests.support.overload import (
    CONTEXT,
    LONG_TASK,
    QUEUE_LIMIT,
    abort_all,
    engage,
    park,
    take_both_seats,
)
from tests.support.server import tokens, wait_until

pytestmark = pytest.mark.admission


@pytest.fixture
def server(paced):
    paced.slow_steps(0.05)
    return paced


@pytest.fixture
def engaged(server):
    server.seated = engage(server)
    return server


def test_one_shot_requests_are_not_parked_however_long_they_overload_it(paced):
    for _ in range(100):
        paced.generate(tokens(CONTEXT), headers=LONG_TASK)
    paced.slow_steps(0.05)
    take_both_seats(paced)
    paced.submit("front", tokens(CONTEXT))
    park(paced, ("behind", tokens(CONTEXT)))
    assert (paced.worker()["overloaded"], paced.worker()["parked"]) == (False, 0)


@pytest.mark.smoke
def test_a_long_task_is_parked_behind_new_ones_while_the_batch_is_full(engaged):
    (long,) = park(engaged, ("long", tokens(CONTEXT)))
    new = engaged.submit("new", tokens(CONTEXT + 100))
    worker = engaged.worker()
    assert (worker["overloaded"], worker["waiting"], worker["parked"]) == (True, 3, 1)
    assert worker["longest_parked_ms"] >= 10_000

    engaged.abort(engaged.seated[0])
    assert long.result()["output_ids"]
    assert engaged.start_order(long, new) == ["new", "long"]
    assert not engaged.worker()["overloaded"]


def test_small_requests_are_not_parked(engaged):
    parked, small = park(engaged, ("parked", tokens(CONTEXT)), ("small", tokens(8)))

    assert engaged.worker()["parked"] == 1
    engaged.abort(engaged.seated[0])
    wait([parked, small])
    assert engaged.start_order(parked, small) == ["small", "parked"]


def test_a_parked_request_is_not_matched_until_it_is_next(engaged):
    def matches():
        return sum(event.get("matched") == watched.rid for event in engaged.events())

    _, watched = park(engaged, ("next", tokens(CONTEXT)), ("watched", tokens(CONTEXT)))
    # The end of the fetch that began before it was parked calls for a match.
    engaged.wait_for_steps(20)
    before, readmitted = matches(), engaged.worker()["readmitted"]
    # Retraction changes the cache, and so forces a new decision.
    engaged.post("/pause_generation", mode="retract")
    engaged.post("/continue_generation")
    wait_until(lambda: engaged.worker()["readmitted"] == readmitted + 2, "both are back")

    assert engaged.worker()["parked"] == 2
    assert matches() == before > 0


@pytest.mark.smoke
def test_at_the_bound_a_long_reply_gives_way_and_later_goes_on(engaged):
    abort_all(engaged)
    replies = [engaged.start("long", tokens(CONTEXT), 300) for _ in range(2)]
    before, waiting = engaged.worker()["preempted"], engaged.submit("waiting", tokens(CONTEXT))
    wait_until(
        lambda: engaged.skip_time(30) or engaged.worker()["preempted"] > before, "one gives way"
    )

    assert waiting.result()["output_ids"]
    assert not any(reply.done() for reply in replies)
    engaged.slow_steps(None)
    assert [len(reply.result()["output_ids"]) for reply in replies] == [300, 300]
    assert engaged.worker()["preempted"] == before + 1


@pytest.mark.smoke
def test_a_paused_reply_is_not_refused_or_pushed_out_by_a_full_queue(server):
    def retract_all():
        server.post("/pause_generation", mode="retract")
        server.post("/continue_generation")

    replies = [server.start("long", tokens(CONTEXT), 300) for _ in range(2)]
    try:
        server.limit_running(1)
        retract_all()
        wait_until(lambda: server.worker()["running"] == 1, "one goes on, and one is paused")
        for _ in range(QUEUE_LIMIT - 1):
            server.submit("higher", tokens(8), priority=1)
        with pytest.raises(AssertionError, match="queue is full"):
            server.generate(tokens(8), priority=1)
        retract_all()
    finally:
        server.limit_running(2)
    server.slow_steps(None)
    assert [len(reply.result()["output_ids"]) for reply in replies] == [300, 300]


def test_a_retry_keeps_its_age(engaged):
    prompt = tokens(CONTEXT)
    (first_try,) = park(engaged, ("first", prompt))
    engaged.abort(first_try)
    park(engaged, ("retry", prompt))
    assert engaged.worker()["longest_parked_ms"] >= 20_000


def test_parked_requests_do_not_shut_a_known_session_out_of_the_queue(engaged):
    engaged.abort(engaged.seated[0])
    history = tokens(CONTEXT)
    engaged.generate(history)
    engaged.start("seated", tokens(CONTEXT), 1500)
    engaged.submit("front", tokens(CONTEXT))
    park(engaged, *(("parked", tokens(CONTEXT)) for _ in range(QUEUE_LIMIT - 1)))

    with pytest.raises(AssertionError, match="queue is full"):
        engaged.generate(tokens(CONTEXT))
    engaged.submit("known", history + tokens(8))
    assert engaged.worker()["waiting"] == QUEUE_LIMIT + 1


def test_room_is_made_for_a_large_request_once_it_is_overdue(server):
    blocker = server.start("blocker", tokens(1500), 1000)
    large = server.submit("large", tokens(3000))
    server.generate(tokens(1200))
    server.skip_time(20)

    medium = server.submit("medium", tokens(1200))
    server.generate(tokens(8))
    assert not wait([medium], timeout=1).done

    server.abort(blocker)
    wait([large, medium])
    assert server.start_order(large, medium) == ["large", "medium"]


def test_status_says_that_replies_cannot_be_classed_without_a_parser(server):
    assert (
        "--tool-call-parser"
        in server.get("/coda/status").json()["features"]["reclaim"]["limitation"]
    )


def test_a_parked_request_can_be_aborted_hung_up_on_or_timed_out(engaged):
    before = engaged.worker()["parked_aborts"]
    names = "aborted", "stale", "kept"
    aborted, stale, kept = park(engaged, *((name, tokens(CONTEXT)) for name in names))
    engaged.skip_time(20)
    with engaged.stream(tokens(CONTEXT), 1):
        wait_until(lambda: engaged.worker()["parked"] == 4, "all are parked")
    engaged.abort(aborted)
    with engaged.fault("age-requests"), pytest.raises(AssertionError, match="timeout"):
        stale.result()

    wait_until(lambda: engaged.worker()["parked_aborts"] == before + 3, "three have gone")
    for seated in engaged.seated:
        engaged.abort(seated)
    assert kept.result()["output_ids"]
    engaged.wait_until_empty()
