"""Overload control on a real server that runs two requests at a time."""

from concurrent.futures import wait

import pytest

from tests.support.overload import CONTEXT, GENEROUS_TARGET, QUEUE_LIMIT, abort_all, burst, engage
from tests.support.server import Server, tokens, wait_until

pytestmark = pytest.mark.admission


@pytest.fixture
def server(_paced):
    """Idle for long enough to have let go."""
    abort_all(_paced)
    _paced.flush()
    wait_until(lambda: _paced.skip_time(900) or _paced.worker()["load"] < 0.1, "it lets go")
    _paced.slow_steps(0.05)
    return _paced


@pytest.fixture
def engaged(server):
    server.seated = engage(server)
    return server


def test_a_burst_parks_nobody(server):
    burst(server)
    assert (server.worker()["overloaded"], server.worker()["parked"]) == (False, 0)


def test_it_parks_under_sustained_overload_and_lets_go_after(engaged):
    # Nothing about them is known, as with a one-shot request or a prefix that breaks each turn.
    strangers = [engaged.submit("stranger", tokens(CONTEXT)) for _ in range(3)]
    engaged.skip_time(5)
    worker = engaged.worker()
    assert (worker["overloaded"], worker["parked"]) == (True, 3)
    assert worker["longest_parked_ms"] >= 5_000

    for seated in engaged.seated:
        engaged.abort(seated)
    assert all(stranger.result()["output_ids"] for stranger in strangers)
    assert list(engaged.start_times())[-3:] == [stranger.rid for stranger in strangers]
    engaged.skip_time(300)
    assert not engaged.worker()["overloaded"]


def test_health_checks_and_small_requests_are_not_parked(engaged):
    parked = engaged.submit("parked", tokens(CONTEXT))
    small = engaged.submit("small", tokens(8))

    assert engaged.get("/health_generate").ok
    assert engaged.worker()["parked"] == 1
    engaged.abort(engaged.seated[0])
    small.result()
    abort_all(engaged)
    assert engaged.start_order(parked, small) == ["small"]


def test_a_parked_request_is_matched_once(engaged):
    watched = engaged.submit("watched", tokens(CONTEXT))
    engaged.submit("small", tokens(8))
    # Retraction changes the cache, and so forces a new decision.
    readmitted = engaged.worker()["readmitted"]
    engaged.post("/pause_generation", mode="retract")
    engaged.post("/continue_generation")
    wait_until(lambda: engaged.worker()["readmitted"] == readmitted + 2, "both are back")

    assert engaged.worker()["parked"] == 1
    assert sum(event.get("matched") == watched.rid for event in engaged.events()) == 1


def test_everyone_near_the_bound_is_seated_although_no_seat_is_free(engaged):
    for _ in range(4):
        engaged.submit("parked", tokens(CONTEXT))
    engaged.skip_time(470)
    # Rotation alone would take 80 s for each.
    wait_until(lambda: engaged.worker()["parked"] == 0, "all are seated", timeout_s=30)
    assert engaged.worker()["overloaded"]


def test_a_retry_keeps_its_age(engaged):
    prompt = tokens(CONTEXT)
    first_try = engaged.submit("first", prompt)
    engaged.skip_time(20)
    engaged.abort(first_try)
    engaged.submit("retry", prompt)
    assert engaged.worker()["longest_parked_ms"] >= 20_000


def test_parked_requests_do_not_shut_a_known_session_out_of_the_queue(engaged):
    engaged.abort(engaged.seated[0])
    history = tokens(CONTEXT)
    engaged.generate(history)
    engaged.start("seated", tokens(CONTEXT), 1500)
    for _ in range(QUEUE_LIMIT):
        engaged.submit("parked", tokens(CONTEXT))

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
    aborted, stale, kept = (
        engaged.submit(n, tokens(CONTEXT)) for n in ("aborted", "stale", "kept")
    )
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


@pytest.mark.slow
def test_a_graceful_shutdown_serves_the_parked(tmp_path, tiny_model):
    flags = "--schedule-policy", "coda", "--max-running-requests", 2, *GENEROUS_TARGET
    with Server(tmp_path, tiny_model, *flags) as server:
        engage(server.ready())
        parked = [server.submit("parked", tokens(CONTEXT), 3) for _ in range(3)]
        server.skip_time(10)
        assert (server.worker()["parked"], server.worker()["faults"]) == (3, {})
        server.slow_steps(0.003)
        server.terminate()

        assert [len(request.result()["output_ids"]) for request in parked] == [3] * 3
        server.exit_code()
        assert "Gracefully exiting" in server.log
