from array import array
from dataclasses import dataclass

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coda_sglang.policy.routing.prefixes import (
    BLOCK_TOKENS,
    marks_of,
    prefix_hashes,
)
from coda_sglang.policy.routing.router import SILENCE_MS, Router, request_key
from coda_sglang.policy.routing.rule import CodaRouting, Hit, ReuseAndLoad, context_distance
from coda_sglang.policy.routing.telemetry import HeldSession, Snapshot

K = 1_000


@dataclass
class Worker:
    load: int
    decode_lengths: tuple = ()
    held_tokens: int = 0
    is_overloaded: bool = False


def route(workers, hits=None, length=48 * K, rule=CodaRouting()):  # noqa: B008
    return rule.route(length, hits or {}, dict(enumerate(workers)))[:2]


def test_figure_9():
    workers = [Worker(3, (10 * K, 12 * K, 8 * K)), Worker(4, (40 * K, 50 * K, 45 * K, 48 * K))]
    assert route(workers, rule=ReuseAndLoad()) == (0, "load")
    assert route(workers) == (1, "compatibility")


def test_equation_8_takes_absolute_values():
    assert context_distance([12 * K, 96 * K], 48 * K) == pytest.approx(1.5)


def test_compatibility_looks_only_one_above_the_least_load():
    assert route([Worker(1, (K,)), Worker(3, (48 * K,))])[0] == 0


def test_with_no_decoders_the_load_decides():
    assert route([Worker(1), Worker(0), Worker(3, (48 * K,))]) == (1, "load")


@pytest.mark.parametrize(
    ("loads", "cached", "expected"),
    [
        pytest.param([4, 2, 0], 40 * K, (0, "affinity"), id="twice the mean load"),
        pytest.param([5, 2, 0], 40 * K, (2, "load"), id="over twice the mean"),
        pytest.param([2, 2, 0], 20 * K + 1, (0, "affinity"), id="over half of the history"),
        pytest.param([2, 2, 0], 20 * K, (2, "load"), id="half of it"),
    ],
)
def test_the_bounds_on_affinity(loads, cached, expected):
    assert route(map(Worker, loads), {0: Hit(cached, 40 * K)}, rule=ReuseAndLoad()) == expected


def test_the_largest_hit_wins():
    hits = {0: Hit(30 * K, 30 * K), 1: Hit(40 * K, 40 * K)}
    assert route([Worker(1), Worker(1)], hits) == (1, "affinity")


HELD = {0: Hit(48 * K, 48 * K - 1)}
PLACES = {
    "a resident beside an idle worker": ([30, 0], HELD, (0, "affinity")),
    "a resident at over twice the mean load": ([9, 0, 0], HELD, (0, "cost")),
    "a second sample": ([1, 0], {0: Hit(48 * K, 48 * K)}, (0, "affinity")),
    "a third sample": ([2, 0], {0: Hit(48 * K, 48 * K)}, (1, "load")),
    "a retry between busy workers": ([30, 20], {0: Hit(48 * K, 48 * K)}, (0, "affinity")),
}


@pytest.mark.parametrize(("loads", "hits", "expected"), PLACES.values(), ids=PLACES)
def test_a_resident_stays_with_its_kv_and_samples_spread(loads, hits, expected):
    assert route(map(Worker, loads), hits) == expected


def test_a_bound_on_load_that_the_operator_set_moves_a_resident():
    assert route(map(Worker, [9, 0, 0]), HELD, rule=CodaRouting.of(2.0, 0.5)) == (1, "load")


@pytest.mark.parametrize(
    ("is_overloaded", "expected"), [(False, (1, "compatibility")), (True, (0, "pressure"))]
)
def test_under_overload_a_cold_request_goes_to_the_shortest_queue(is_overloaded, expected):
    assert route([Worker(14, (K,)), Worker(15, (48 * K,), 0, is_overloaded)]) == expected


def run(start, count):
    return array("q", range(start, start + count))


PREAMBLE = run(0, 12 * K)


def session(number, own=3 * K):
    return PREAMBLE + run(number * 1_000_000, own)


def held(prompt, cached=None, first=None, branch=0):
    hashes = prefix_hashes(prompt, None)
    marks = marks_of(hashes, (first or len(prompt)) // BLOCK_TOKENS, branch // BLOCK_TOKENS)
    return HeldSession(marks, len(prompt), len(prompt) if cached is None else cached)


class Fleet:
    def __init__(self, workers=2):
        self.router, self.workers, self.now_ms, self.count = Router(CodaRouting()), workers, 0, 0
        for worker in range(workers):
            self.report(worker)

    def report(self, worker, *sessions, **facts):
        self.count += 1
        snapshot = Snapshot(worker=worker, version=self.count, sessions=sessions, **facts)
        wire = msgspec.msgpack.encode(snapshot)
        self.router.update(msgspec.msgpack.decode(wire, type=Snapshot), self.now_ms)

    def route(self, prompt, namespace=None, **options):
        self.count += 1
        self.rid = f"request-{self.count}"
        everyone = range(self.workers)
        return self.router.route(self.rid, prompt, namespace, everyone, self.now_ms, **options)

    @property
    def loads(self):
        return [worker.load for worker in self.router.workers.values()]


@pytest.mark.parametrize(
    ("prompt", "stays"),
    [
        pytest.param(session(1, 61 * K), True, id="the next request"),
        pytest.param(session(1, 60 * K - 512) + run(9, 600), True, id="a fork near the end"),
        pytest.param(session(1, 40 * K) + run(9, 30 * K), True, id="a fork past half way"),
        pytest.param(session(1, 10 * K) + run(9, 60 * K), True, id="an early fork"),
        pytest.param(session(2), False, id="only the preamble"),
    ],
)
def test_what_counts_as_affinity(prompt, stays):
    fleet = Fleet()
    fleet.report(1, held(session(1, 60 * K), first=15 * K), load=1)
    assert fleet.route(prompt).worker == stays


def test_a_preamble_is_no_affinity_even_where_it_is_most_of_each_prompt():
    fleet = Fleet()
    fleet.report(1, held(session(1, 200)), held(session(2, 200)), load=1)
    assert fleet.route(session(3, 200)).worker == 0
    assert fleet.route(session(2, 300)).worker == 1


def test_a_session_that_began_with_little_but_the_preamble_draws_one_newcomer_at_most():
    fleet = Fleet()
    grown = held(session(1, 60 * K), first=12 * K + 100)
    fleet.report(1, grown, load=1)
    assert [fleet.route(session(number)).reason for number in (2, 3)] == ["affinity", "load"]

    fleet.now_ms = 3_000
    fleet.report(1, grown, held(session(2), branch=12 * K + 100 - 512), load=2)
    assert fleet.route(session(4)).reason == "load"
    assert fleet.route(session(2, 4 * K))[:2] == (1, "affinity")


@pytest.mark.parametrize("own", [[5] * 8, range(1, 9), range(8, 0, -1), range(100, 180, 10)])
def test_a_burst_spreads_though_its_prompts_differ_only_at_the_very_end(own):
    fleet = Fleet()
    for number, tokens in enumerate(own, 1):
        fleet.route(session(number, tokens))
    assert fleet.loads == [4, 4]


def test_the_same_prompt_again_stays_with_its_first_try():
    fleet = Fleet()
    assert len({fleet.route(session(1, 5)).worker for _ in range(2)}) == 1


def test_another_namespace_has_no_hit():
    fleet = Fleet()
    fleet.report(1, held(session(1)), load=1)
    assert fleet.route(session(1, 4 * K), "salt").worker == 0


def test_an_eviction_ends_affinity_and_frees_the_index():
    fleet = Fleet()
    fleet.report(1, held(session(1), cached=7 * K), load=1)
    assert fleet.route(session(1, 4 * K)).worker == 0
    fleet.report(0, seen_requests=frozenset([request_key(fleet.rid)]))
    fleet.report(1)
    assert len(fleet.router.index) == 0


def test_a_burst_spreads_and_a_quick_next_request_follows_it():
    fleet = Fleet(4)
    homes = [fleet.route(session(number)).worker for number in range(1, 13)]
    assert fleet.loads == [3] * 4
    assert [fleet.route(session(number, 4 * K)).worker for number in range(1, 13)] == homes


def test_a_sent_request_counts_once_and_not_for_ever():
    fleet = Fleet()
    fleet.route(session(1), pinned=1)
    fleet.report(1)
    assert fleet.loads == [0, 1]
    fleet.report(1, load=1, seen_requests=frozenset([request_key(fleet.rid)]))
    assert fleet.loads == [0, 1]

    fleet.route(session(2), pinned=0)
    fleet.now_ms = 3_000
    fleet.report(0)
    assert fleet.loads == [0, 1]


def test_an_older_snapshot_is_ignored():
    fleet = Fleet()
    fleet.router.update(Snapshot(worker=1, version=1, load=9), 0)
    assert fleet.loads == [0, 0]


def test_a_silent_worker_keeps_its_sessions_and_gets_no_new_ones_until_it_reports():
    fleet = Fleet()
    fleet.report(0, held(session(1)))
    fleet.now_ms = SILENCE_MS + 1
    fleet.report(1, load=5)
    assert [fleet.route(session(n, 4 * K)).worker for n in (1, 2)] == [0, 1]

    fleet.router.update(Snapshot(worker=0, version=1), fleet.now_ms)
    assert fleet.route(session(3)).worker == 0


@pytest.mark.parametrize("workers", [2, 4])
def test_samples_of_one_prompt_spread(workers):
    fleet = Fleet(workers)
    for _ in range(16):
        fleet.route(run(0, 600))
    assert max(fleet.loads) - min(fleet.loads) <= 2


@pytest.mark.parametrize(("is_open", "expected"), [(False, 1), (True, 0)])
def test_an_id_keeps_a_compacted_history_on_its_worker_but_not_a_sub_agent(is_open, expected):
    fleet = Fleet()
    fleet.route(session(1), pinned=1, client_id=7)
    seen, clients = frozenset([request_key(fleet.rid)]), frozenset([7] * is_open)
    fleet.report(1, load=2, seen_requests=seen, open_clients=clients)
    assert fleet.route(session(2), client_id=7).worker == expected


def test_with_no_telemetry_it_goes_by_what_it_has_sent():
    router = Router(CodaRouting())
    prompts = [session(1), session(2), session(2, 4 * K), array("q")]
    workers = [router.route(str(n), p, None, [0, 1], 0).worker for n, p in enumerate(prompts)]
    assert workers == [0, 1, 1, 0]


@given(st.integers(0, 699), st.integers(1, 2**31))
def test_hashes_agree_exactly_as_far_as_the_prompts_do(place, change):
    ours, theirs = run(0, 700), run(0, 700)
    theirs[place] += change
    pairs = zip(prefix_hashes(ours, None), prefix_hashes(theirs, None), strict=True)
    assert [a == b for a, b in pairs] == [block < place // BLOCK_TOKENS for block in range(11)]


@pytest.mark.parametrize(
    ("state_blocks", "reason"),
    [(None, "affinity"), ((12, 16), "affinity"), ((16,), "load"), ((), "load")],
)
def test_a_hybrids_hit_ends_at_a_saved_state(state_blocks, reason):
    prompt = array("q", range(16 * BLOCK_TOKENS))
    marks = marks_of(prefix_hashes(prompt, None), 16)
    held = HeldSession(marks, *[len(prompt)] * 2, state_blocks)
    router = Router(CodaRouting())
    router.update(Snapshot(worker=0, version=1, sessions=(held,)), 0)
    forked = prompt[: 15 * BLOCK_TOKENS] + array("q", [7] * 200)
    assert router.route("fork", forked, None, [0, 1], 0).reason == reason


def test_a_worker_whose_states_are_taken_counts_as_full():
    router = Router(CodaRouting())
    short = tuple(HeldSession((n,), 100, 100) for n in range(10))
    for worker, sessions in enumerate([short, (HeldSession((99,), 5000, 5000),)]):
        router.update(Snapshot(worker=worker, version=1, sessions=sessions, tokens_per_state=K), 0)
    assert router.route("new", array("q", range(500)), None, [0, 1], 0).worker == 1


def test_a_hit_is_counted_in_the_routers_own_blocks():
    prompt, router = array("q", range(40)), Router(CodaRouting(), block_tokens=8)
    home = router.route("first", prompt, None, [0, 1], 0).worker
    assert router.route("next", prompt + prompt, None, [0, 1], 0)[:2] == (home, "affinity")
