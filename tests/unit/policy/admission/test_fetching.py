"""A prefill of the usual request, of 20,000 tokens, takes 2 s."""

import pytest

from coda_sglang.policy.admission.fetch import Fetch, Stage
from coda_sglang.policy.admission.fetching import Store, may_cut_short, plan_fetches
from coda_sglang.policy.admission.order import TieredAging
from coda_sglang.policy.admission.plan import Room, Situation
from coda_sglang.policy.admission.waits import why_waiting
from coda_sglang.policy.cost import CostModel, Curve, Residency
from tests.support.candidates import candidate

FREE = Curve.linear(0, 0)
STORE = Store(CostModel(FREE, FREE, Curve.linear(0, 0.1), 0), 30_000, 256, False, 0.0)
BUSY = STORE._replace(is_busy=True)


def request(tokens=20_000, stored=True, **fields):
    fields = {"fetch": Fetch(expected_tokens=tokens * stored)} | fields
    return candidate(0, 0, matched=Residency(uncached=tokens), kv_tokens=tokens, **fields)


def given_up_after_s(waiting, store_at):
    for second in range(100):
        waiting.fetch = plan_fetches([waiting], store_at(second), second * 1e3)[waiting]
        if waiting.fetch.stage is Stage.GIVEN_UP:
            return second
    return None


def test_the_first_are_fetched_while_the_host_tier_has_room_and_the_rest_wait_for_memory():
    in_turn = [request(), request(100), request(), request()]
    situation = Situation(0, TieredAging(5_000, 20_000), Room(10**6, 10**6), 1, 10**6)
    for waiting, fetch in plan_fetches(in_turn, STORE, 0).items():
        waiting.fetch = fetch
    reasons = [why_waiting(situation, waiting) for waiting in in_turn]
    assert reasons == ["fetch", "prefill", "fetch", "memory"]


PATIENCE = {
    "a fetch that hangs": (request(), lambda _: STORE, 11),
    "or as long as its prefill": (request(300_000), lambda _: STORE, 31),
    "a store that stays busy": (request(), lambda _: BUSY, 11),
    "busy, and then hung": (request(), lambda second: BUSY if second < 8 else STORE, 11),
    "busy, for a prompt not known to be stored": (request(stored=False), lambda _: BUSY, 3),
    "busy, but delivering": (request(), lambda s: BUSY._replace(delivered_ms=s * 1e3), None),
    "behind others for 30 s": (
        request(),
        lambda second: STORE._replace(delivered_ms=min(second, 30) * 1e3),
        41,
    ),
    "a wait for room is not the store's": (
        request(),
        lambda second: STORE._replace(room_tokens=second - 50),
        61,
    ),
}


@pytest.mark.parametrize(("waiting", "store_at", "seconds"), PATIENCE.values(), ids=PATIENCE)
def test_how_long_the_store_is_waited_for(waiting, store_at, seconds):
    assert given_up_after_s(waiting, store_at) == seconds


@pytest.mark.parametrize(
    ("cached_after", "attempts", "stage"),
    [(0, 1, Stage.NONE), (19_000, 1, Stage.LOADING), (19_000, 4, Stage.NONE)],
    ids=["the store had nothing", "it has been evicted since", "again and again"],
)
def test_when_kv_is_fetched_again(cached_after, attempts, stage):
    waiting = request(fetch=Fetch(attempts=attempts).ended(cached_after))
    assert plan_fetches([waiting], STORE, 0)[waiting].stage is stage


def test_a_retry_by_sglang_is_followed_and_not_begun_twice():
    waiting = request(fetch=Fetch(attempts=1).ended(0), is_loading=True)
    fetch = plan_fetches([waiting], STORE, 0)[waiting]
    assert (fetch.stage, fetch.attempts) == (Stage.LOADING, 1)


def test_sglangs_policy_applies_once_a_fetch_has_had_the_time_that_coda_put_it_off():
    deferred = request(fetch=Fetch(began_ms=3_000))
    assert [may_cut_short(deferred, now_ms) for now_ms in (5_999, 6_000)] == [False, True]
    assert may_cut_short(request(fetch=Fetch(began_ms=0)), 0)
