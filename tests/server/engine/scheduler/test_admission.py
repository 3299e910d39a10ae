"""What a real scheduler admits, and in which order."""

import threading
import time
from concurrent.futures import wait

import pytest

from tests.support.server import MAX_RUNNING, MAX_WAIT_S, cached_by_tier, tokens, wait_until

pytestmark = pytest.mark.admission


def block_the_only_slot(server):
    server.limit_running(1)
    server.slow_steps(0.03)
    return server.start("blocker", tokens(16), 1000)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("coda", ["device", "host", "cold"]), ("fcfs", ["cold", "host", "device"])],
)
@pytest.mark.smoke
def test_requests_ready_together_start_in_the_policys_order(request, policy, expected):
    server = request.getfixturevalue(policy)
    on_host, on_device = tokens(800), tokens(800)
    server.generate(on_host)
    server.push_off_device()
    server.generate(on_device)

    blocker = block_the_only_slot(server)
    cold = server.submit("cold", tokens(816))
    host = server.submit("host", on_host + tokens(16))
    device = server.submit("device", on_device + tokens(16))
    server.abort(blocker)

    tiers = [cached_by_tier(future.result()) for future in (cold, host, device)]
    assert tiers == [{}, {"host": 800}, {"device": 800}]
    assert server.start_order(cold, host, device) == expected


def test_scoring_starts_no_transfer(coda):
    on_host = tokens(1600)
    coda.generate(on_host)
    coda.push_off_device()
    coda.slow_steps(0.03)
    blocker = coda.start("blocker", tokens(2800), 1000)

    decisions = coda.worker()["decisions"]
    scored = coda.submit("scored", on_host + tokens(16))
    wait_until(lambda: coda.worker()["decisions"] > decisions + 2, "it has been scored")
    coda.abort(scored)
    coda.abort(blocker)

    assert cached_by_tier(coda.generate(on_host + tokens(16))) == {"host": 1600}


def test_a_request_loading_from_a_slow_store_holds_nobody_up(coda):
    stored = tokens(800)
    coda.generate(stored)
    coda.flush()

    (coda.directory / "hold-store").touch()
    loading = coda.submit("loading", stored + tokens(16))
    wait_until((coda.directory / "store-is-held").exists, "the load has begun")
    # Dearer than the load, so it ranks behind it.
    coda.generate(tokens(2000))
    assert loading.rid not in coda.start_times()

    (coda.directory / "hold-store").unlink()
    assert cached_by_tier(loading.result()) == {"storage": 800}


def test_a_request_that_does_not_fit_blocks_others_under_fcfs(fcfs):
    fcfs.slow_steps(0.03)
    blocker = fcfs.start("blocker", tokens(2000), 1000)
    large = fcfs.submit("large", tokens(2500))
    small = fcfs.submit("small", tokens(100))

    assert not wait([small], timeout=1.5).done
    fcfs.abort(blocker)
    wait([large, small])
    assert fcfs.start_order(large, small) == ["large", "small"]


def test_an_overdue_request_that_does_not_fit_blocks_nobody(coda):
    coda.slow_steps(0.03)
    blocker = coda.start("blocker", tokens(2000), 1000)
    large = coda.submit("large", tokens(2500))
    time.sleep(MAX_WAIT_S + 0.2)

    coda.generate(tokens(100))

    assert not blocker.done()
    assert large.rid not in coda.start_times()
    coda.abort(blocker)
    assert len(large.result()["output_ids"]) == 1


def test_a_first_choice_that_sglang_refuses_blocks_nobody(coda):
    """It looks as if it fits, but most of the evictable memory is its own prefix."""
    prefix = tokens(1500)
    coda.generate(prefix)
    coda.slow_steps(0.03)
    blocker = coda.start("blocker", tokens(1500), 600)
    refused = coda.submit("refused", prefix + tokens(16), 900, ignore_eos=False)

    coda.generate(tokens(300))

    assert not blocker.done()
    assert refused.rid not in coda.start_times()


def test_a_frontier_full_of_requests_that_do_not_fit_blocks_nobody(coda):
    coda.slow_steps(0.03)
    blocker = coda.start("blocker", tokens(2000), 1500)
    for _ in range(100):
        coda.in_background(coda.generate, tokens(2500))
    wait_until(lambda: coda.worker()["waiting"] == 100, "all are queued")

    coda.generate(tokens(100))

    assert not blocker.done()
    assert coda.worker()["waiting"] == 100


def test_nothing_is_ranked_again_while_nothing_changes(coda):
    blocker = coda.start("blocker", tokens(2000), 1900)
    wait_until(lambda: sum(b.get(blocker.rid, 0) for b in coda.prefills()) == 2000, "it decodes")
    coda.submit("large", tokens(2500))
    began, before = time.monotonic(), coda.worker()["decisions"]
    time.sleep(1)
    after = coda.worker()

    assert after["waiting"] == 1
    # Only the periodic recheck, where a decode step takes a few milliseconds.
    assert after["decisions"] - before <= 2 + (time.monotonic() - began) / 0.25


def test_sglang_is_not_asked_about_requests_as_large_as_one_that_it_has_refused(coda):
    coda.slow_steps(0.03)
    blocker = coda.start("blocker", tokens(1500), 2000)
    # Their prompts fit, and their replies do not.
    for _ in range(6):
        coda.submit("watched", tokens(1600), 2000)
    decisions, asked = coda.worker()["decisions"], sum("asked" in e for e in coda.events())
    wait_until(lambda: coda.worker()["decisions"] > decisions + 3, "it has decided again")
    asked = sum("asked" in event for event in coda.events()) - asked
    assert 0 < asked <= coda.worker()["decisions"] - decisions + 1
    assert not blocker.done()


def test_a_prompt_that_matched_nothing_turns_cheap_once_another_has_computed_its_start(coda):
    prefix = tokens(1600)
    blocker = block_the_only_slot(coda)
    # One of the waiting is matched afresh at each decision anyway, so there are many.
    colds = [coda.submit("cold", tokens(1650)) for _ in range(8)]
    forks = [coda.submit("fork", prefix + tokens(length)) for length in (16, 400)]
    coda.abort(blocker)
    wait([*colds, *forks])
    assert coda.start_order(*colds, *forks)[:2] == ["fork", "fork"]


@pytest.mark.smoke
@pytest.mark.parametrize("shared", [0, 160])
def test_a_waiting_prompt_is_read_again_only_if_its_part_of_the_cache_has_changed(coda, shared):
    preamble = tokens(shared)
    coda.generate(preamble + tokens(1))
    coda.slow_steps(0.02)
    blocker = coda.start("blocker", tokens(2000), 1500)
    for _ in range(12):
        coda.submit("watched", preamble + tokens(2500))
    # SGLang asks the store again and again for a while, and each answer calls for a match.
    coda.wait_for_steps(150)
    decisions, matches = coda.worker()["decisions"], sum("matched" in e for e in coda.events())
    for _ in range(5):
        coda.generate(tokens(50))
    matched = sum("matched" in event for event in coda.events()) - matches
    # Each decision checks one of them in full.
    assert 0 < matched <= coda.worker()["decisions"] - decisions + 1
    assert not blocker.done()


@pytest.mark.smoke
def test_a_cheap_continuation_gets_in_beside_a_chunked_prefill(coda):
    history = tokens(320)
    coda.generate(history)
    coda.slow_steps(0.4)
    long = coda.start("long", tokens(3500))
    cheap = coda.submit("cheap", history + tokens(32))
    wait([long, cheap])

    chunks = [batch for batch in coda.prefills() if long.rid in batch]
    shared = [batch for batch in chunks[:-1] if cheap.rid in batch]
    assert shared == [{long.rid: 512 - 32, cheap.rid: 32}]
    assert sum(batch[long.rid] for batch in chunks) == 3500


def test_a_second_long_prefill_waits_for_the_first_without_blocking_a_cheap_one(coda):
    coda.slow_steps(0.4)
    first = coda.start("first", tokens(2800))
    second = coda.submit("second", tokens(600))
    cheap = coda.submit("cheap", tokens(32))

    assert all(len(f.result()["output_ids"]) == 1 for f in (first, second, cheap))
    assert coda.start_order(first, second, cheap) == ["first", "cheap", "second"]


@pytest.mark.parametrize("cached", [0, 320])
@pytest.mark.parametrize("shared", [96, 1200])
def test_an_uncached_prefix_that_requests_share_is_computed_once(coda, cached, shared):
    prefix = tokens(cached + shared)
    if cached:
        coda.generate(prefix[:cached])
    block_the_only_slot(coda)
    sharers = [coda.submit("sharer", prefix + tokens(16)) for _ in range(4)]
    coda.limit_running(MAX_RUNNING)
    wait(sharers)

    computed = sum(batch.get(f.rid, 0) for batch in coda.prefills() for f in sharers)
    assert computed == shared + 4 * 16


@pytest.mark.parametrize("warm_clients", [8, 200])
def test_a_cold_request_starts_once_max_wait_has_passed(coda, warm_clients):
    history = tokens(160)
    coda.generate(history)
    blocker = block_the_only_slot(coda)
    stop = threading.Event()

    def warm_client():
        while not stop.is_set():
            coda.generate(history + tokens(4))

    overdue_before = coda.worker()["admitted_overdue"]
    clients = [coda.in_background(warm_client) for _ in range(warm_clients)]
    try:
        wait_until(lambda: coda.worker()["waiting"] == warm_clients, "the warm ones are queued")
        cold = coda.submit("cold", tokens(2000))
        coda.slow_steps(0.005)
        coda.abort(blocker)
        cold.result()
    finally:
        stop.set()
    for client in clients:
        client.result()

    queued, started = coda.queue_times(), coda.start_times()
    deadline = queued[cold.rid] + MAX_WAIT_S
    passed_it = [
        start
        for rid, start in started.items()
        if queued[rid] > queued[cold.rid] and start < started[cold.rid]
    ]
    # The clock is read when a step begins, and moves in ticks of 50 ms.
    assert sum(start > deadline + 0.1 for start in passed_it) <= 1
    assert started[cold.rid] > deadline - 1
    assert coda.worker()["admitted_overdue"] > overdue_before


def test_a_cheap_newcomer_is_seen_behind_more_than_a_frontier_of_cold_requests(coda):
    history = tokens(160)
    coda.generate(history)
    blocker = block_the_only_slot(coda)
    # One batched call, so that all are queued well within W_max.
    colds = coda.in_background(coda.generate, [tokens(200) for _ in range(100)])
    wait_until(lambda: coda.worker()["waiting"] == 100, "all are queued")
    cheap = coda.submit("cheap", history + tokens(4))
    coda.slow_steps(None)
    coda.abort(blocker)
    colds.result()

    started = list(coda.start_times())
    assert started[started.index(blocker.rid) + 1] == cheap.rid


def test_ready_time_survives_retraction(coda):
    history = tokens(160)
    coda.generate(history)
    old = block_the_only_slot(coda)
    time.sleep(MAX_WAIT_S)
    cheap = coda.submit("cheap", history + tokens(4))
    readmitted = coda.worker()["readmitted"]

    coda.post("/pause_generation", mode="retract")
    coda.post("/continue_generation")
    wait_until(lambda: coda.worker()["readmitted"] > readmitted, "the old one is back")

    # With a new ready time it would be both the younger and the dearer of the two.
    assert cheap.rid not in coda.start_times()
    coda.abort(old)
    cheap.result()
