"""Overload control on a real server with no storage, whose cache holds four sessions."""

from concurrent.futures import wait

import pytest

from tests.support.overload import GENEROUS_TARGET, abort_all
from tests.support.server import Server, tokens, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.admission]

CONTEXT = 850
# A budget of 1 lets no newcomer in before the bound.
FIRM = {"max_park_s": 60, "park_budget": 1, "target_token_ms": GENEROUS_TARGET[1]}


@pytest.fixture(scope="module")
def _server(tmp_path_factory, tiny_model):
    flags = "--schedule-policy", "coda", "--enable-metrics", *GENEROUS_TARGET
    with Server(tmp_path_factory.mktemp("door"), tiny_model, *flags) as server:
        assert server.ready().status()["settings"]["park_budget"] == 0.1
        assert server.post("/coda/settings", max_park_s=60).ok
        assert server.status()["settings"]["park_budget"] == 0.1
        yield server
        assert server.worker()["faults"] == {}


@pytest.fixture
def server(_server):
    abort_all(_server)
    _server.reset()
    _server.post("/coda/settings", **FIRM)
    return _server


def fill_cache(server):
    """Returns the histories of four sessions that have taken turns, and their running replies."""
    histories = [tokens(CONTEXT) for _ in range(4)]
    for _ in range(6):
        for history in histories:
            history += tokens(1)
            server.generate(history)
    server.slow_steps(0.05)
    replies = [server.start("resident", history + tokens(1), 150) for history in histories]
    return histories, replies


def test_a_new_session_waits_at_the_door_and_a_resident_passes_it(server):
    histories, replies = fill_cache(server)
    newcomer = server.submit("newcomer", tokens(CONTEXT))
    server.skip_time(10)
    assert server.generate(histories[0] + tokens(8))["meta_info"]["cached_tokens"] >= CONTEXT
    worker = server.worker()
    assert (worker["parked"], worker["overloaded"]) == (1, True)
    assert 10_000 <= worker["expected_wait_ms"] <= 60_000
    (entry,) = server.get("/coda/queue").json()["waiting"]
    assert entry["expected_wait_ms"] < worker["expected_wait_ms"]
    wait_until(lambda: server.metric("coda_expected_wait_seconds") >= 10, "it is exported")

    server.slow_steps(None)
    wait(replies)
    assert newcomer.result()["meta_info"]["coda"]["waited_for_ms"]["parked"] >= 10_000
    wait_until(lambda: server.worker()["expected_wait_ms"] == 0, "nobody is parked")


def test_the_budget_decides_whether_the_bound_holds_and_can_change_live(server):
    _, replies = fill_cache(server)
    # The budget starts with the time to compute the cache, which pays for about five of these.
    newcomers = [server.submit("newcomer", tokens(CONTEXT)) for _ in range(12)]
    server.skip_time(30)
    server.post("/coda/settings", park_budget=1e-9)
    server.skip_time(70)
    assert newcomers[0].result()["output_ids"]
    assert not wait(newcomers[-1:], timeout=0.5).done
    assert server.worker()["parked"]

    server.post("/coda/settings", park_budget=1)
    wait_until(lambda: not server.worker()["parked"], "all are let in")
    assert not all(reply.done() for reply in replies)


def test_one_shots_that_do_not_all_fit_are_not_preempted_under_a_short_bound(server):
    for _ in range(160):
        server.generate(tokens(CONTEXT // 2))
    server.post("/coda/settings", max_park_s=1)
    before = server.worker()["preempted"]
    server.slow_steps(0.02)
    wait([server.submit("one-shot", tokens(CONTEXT), 150) for _ in range(8)])
    assert server.worker()["preempted"] == before


def test_a_cached_turn_of_several_chunks_does_not_wait_out_a_cold_prefill(server):
    history, added, prompt = tokens(100), tokens(600), tokens(3_000)
    expected = [server.generate(p, 8)["output_ids"] for p in (prompt, history + added)]
    server.flush()
    server.generate(history)
    before = server.worker()["set_aside"]
    server.slow_steps(0.3)
    cold = server.start("cold", prompt, 8)
    turn = server.submit("turn", history + added, 8)
    assert [request.result()["output_ids"] for request in (cold, turn)] == expected

    prefills = server.prefills()
    last_chunk = {rid: number for number, batch in enumerate(prefills) for rid in batch}
    assert last_chunk[turn.rid] < last_chunk[cold.rid]
    assert sum(batch.get(cold.rid, 0) for batch in prefills) == len(prompt)
    assert server.worker()["set_aside"] == before + 1
    server.wait_until_empty()


def test_a_users_cached_request_takes_its_first_turn_before_its_cold_one(server):
    history, one = tokens(200), {"x-session-id": "one"}
    # Or the cold one would go first, as the shorter task.
    server.post("/coda/settings", target_token_ms=0)
    server.generate(history, headers=one)
    server.limit_running(2)
    # All three come during one step, and so meet their first decision together.
    server.slow_steps(2)
    server.start("seated", tokens(8), 100)
    prompts, rids = [tokens(200), history + tokens(8)], ["cold", "cached"]
    both = server.in_background(server.generate, prompts, rid=rids, headers=one)
    other = server.submit("other", tokens(100), headers={"x-session-id": "other"})
    server.slow_steps(None)
    wait([both, other])
    started = [rid for rid in server.start_times() if rid in (*rids, other.rid)]
    assert started == ["cached", other.rid, "cold"]
