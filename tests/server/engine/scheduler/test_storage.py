"""Fetching from a real `file` storage tier, just before admission."""

import shutil

import pytest
import requests

from tests.support.overload import abort_all, engage, park, take_both_seats
from tests.support.server import IS_OLD, cached_by_tier, tokens, wait_until

pytestmark = pytest.mark.admission


def stored(server, count):
    """A prompt of which only the store holds this many tokens."""
    history = tokens(count)
    server.generate(history)
    server.flush()
    return history + tokens(16)


def hold_store(server, send):
    """Returns what `send` returned, once the store hangs in a fetch."""
    is_held = server.directory / "store-is-held"
    is_held.unlink(missing_ok=True)
    (server.directory / "hold-store").touch()
    sent = send()
    wait_until(is_held.exists, "the fetch has begun")
    return sent


def fetching(server, prompt):
    return hold_store(server, lambda: server.submit("fetching", prompt))


def waited_ms(server, request):
    return server.get(f"/coda/requests/{request.rid}").json()["waited_for_ms"]


def release_store(server):
    (server.directory / "hold-store").unlink()


def set_prefetch_policy(server, policy):
    body = {"hicache_storage_backend": "file", "hicache_storage_prefetch_policy": policy}
    url = server.url + "/hicache/storage-backend"
    wait_until(lambda: requests.put(url, json=body, headers=server.headers).ok, "it is set")


@pytest.mark.parametrize(
    "policy", [pytest.param("timeout", marks=pytest.mark.thorough), "best_effort"]
)
def test_kv_that_left_the_host_tier_during_a_wait_is_not_computed_again(request, paced, policy):
    request.addfinalizer(lambda: abort_all(paced) or set_prefetch_policy(paced, "wait_complete"))
    set_prefetch_policy(paced, policy)
    prompts = [("parked", stored(paced, 1920)) for _ in range(2)]
    engage(paced)
    abort_all(paced)
    blocker = paced.start("blocker", tokens(2200), 800)
    paced.submit("front", tokens(2000))
    parked = park(paced, *prompts)
    paced.slow_steps(0.02)
    # More than the host tier holds, in sessions that pass them.
    for _ in range(16):
        history = tokens(1000)
        paced.generate(history, priority=1)
        paced.generate(history + tokens(8), priority=1)
    assert paced.worker()["parked"] == 2

    paced.abort(blocker)
    assert [each.result()["meta_info"]["cached_tokens"] for each in parked] == [1920, 1920]


def test_a_fetch_that_sglang_has_no_room_for_is_put_off_and_not_taken_for_a_miss(paced):
    # SGLang counts a fetch's whole prompt, so these pass its limit within one of Coda's passes.
    prompts = [stored(paced, 800) + tokens(2400) for _ in range(5)]
    # A new session waits for a busy store only for its prefill time. These requests begin the
    # sessions, and are too short to cache a page.
    paced.generate([prompt[:8] for prompt in prompts])
    replies = hold_store(paced, lambda: paced.in_background(paced.generate, prompts))
    paced.skip_time(1)
    release_store(paced)
    assert [cached_by_tier(reply) for reply in replies.result()] == [{"storage": 800}] * 5


@pytest.mark.smoke
def test_a_store_that_hangs_costs_a_prefill(paced):
    request = fetching(paced, stored(paced, 800))
    wait_until(lambda: paced.skip_time(10) or request.done(), "the fetch is given up")
    assert cached_by_tier(request.result()) == {}


@pytest.mark.parametrize("policy", ["best_effort", "timeout"])
def test_sglangs_prefetch_policy_ends_a_wait_for_the_store(paced, policy):
    prompt = stored(paced, 800)
    set_prefetch_policy(paced, policy)
    try:
        with paced.fault("hold-store"):
            told = paced.generate(prompt)["meta_info"]["coda"]
    finally:
        set_prefetch_policy(paced, "wait_complete")
    # Coda's own patience is 10 s.
    assert told["kv_tokens"]["storage"] == 0 and told["waited_for_ms"]["fetch"] < 9_000


@pytest.mark.skipif(IS_OLD, reason="SGLang 0.5 tries no fetch again")
def test_kv_that_reaches_the_store_just_after_a_miss_is_fetched_by_sglangs_retry(paced):
    store, hidden = paced.directory / "store", paced.directory / "hidden-store"
    prompt = stored(paced, 800)
    (paced.directory / "skip-retries").unlink()
    paced.slow_steps(0.1)
    seated = take_both_seats(paced)
    store.rename(hidden)
    try:
        # SGLang does not try again for the head of its queue.
        paced.submit("head", tokens(8))
        late = paced.submit("late", prompt)
        wait_until(lambda: waited_ms(paced, late)["batch"], "the store has had nothing for it")
    finally:
        shutil.rmtree(store, ignore_errors=True)
        hidden.rename(store)
    fetched_ms = waited_ms(paced, late)["fetch"]
    wait_until(lambda: waited_ms(paced, late)["fetch"] > fetched_ms, "it is fetched again")
    paced.abort(seated[0])
    assert cached_by_tier(late.result()) == {"storage": 800}


def test_a_store_that_has_lost_its_files_costs_a_prefill(paced):
    request = fetching(paced, stored(paced, 800))
    for file in (paced.directory / "store").rglob("*.bin"):
        file.unlink()
    release_store(paced)
    assert cached_by_tier(request.result()) == {}


@pytest.mark.smoke
def test_a_fetching_request_can_be_aborted(paced):
    prompt = stored(paced, 800)
    paced.abort(fetching(paced, prompt))
    release_store(paced)
    paced.wait_until_empty()
    assert cached_by_tier(paced.generate(prompt)) == {"storage": 800}


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_fetch_outlasts_a_pause_and_a_flush(paced, mode):
    request = fetching(paced, stored(paced, 800))
    paced.post("/pause_generation", mode=mode)
    requests.post(paced.url + "/flush_cache", headers=paced.headers, timeout=60)
    release_store(paced)
    paced.post("/continue_generation")
    assert request.result()["meta_info"]["cached_tokens"] == 800


def test_the_bound_is_shorter_with_a_store(paced):
    assert paced.status()["settings"]["max_park_s"] == 240
