import pytest

from coda_sglang.policy.admission.order import TieredAging
from coda_sglang.policy.admission.plan import Room, Situation, beside_chunk, choose, fits
from tests.support.candidates import LOADING, candidate

NOW, OVERDUE = 30_000.0, 25_000
DUE = {"was_parked": True, "is_due": True}
PAPER = TieredAging(tau_ms=5_000, max_wait_ms=20_000)
HERE = Situation(NOW, PAPER, Room(total=1000, now=1500), page_tokens=1, pool_tokens=4000)


def request(tokens, waited=0, **fields):
    """Uncached, and as costly as it is long."""
    return candidate(
        NOW - waited,
        0,
        tokens,
        kv_tokens=tokens,
        prefill_tokens=tokens,
        context_tokens=tokens,
        **fields,
    )


def picked(situation, *waiting, running=()):
    return [c.facts.context_tokens for c in choose(situation, waiting, waiting, running).picks]


FITS = {
    "under the room": (request(999), {}, True),
    "with its reply": (request(900, decode_tokens=100), {}, False),
    "an exact length needs no reserve": (request(1400, has_exact_length=True), {}, True),
    "anything, on an idle server": (request(9000), {"is_idle": True}, True),
    "an adapter that cannot be loaded": (small := request(10), {"without_adapter": [small]}, False),
    "a rider, whole": (request(100), {"spare_tokens": 100}, True),
    "too long to ride": (request(101), {"spare_tokens": 100}, False),
    "too long, but overdue": (request(101, OVERDUE), {"spare_tokens": 100}, True),
    "just refused": (request(10, refused_ms=NOW), {}, True),
    "just refused as a rider": (request(10, refused_ms=NOW), {"spare_tokens": 100}, False),
    "just refused, and owed room": (
        request(10, OVERDUE, refused_ms=NOW),
        {"reserves_for_overdue": True},
        False,
    ),
}


@pytest.mark.parametrize(("waiting", "changes", "expected"), FITS.values(), ids=FITS)
def test_who_fits(waiting, changes, expected):
    assert fits(HERE._replace(**changes), waiting) == expected


@pytest.mark.parametrize(
    ("waited", "budget", "page", "spare"),
    [
        (0, 8192, 1, 7168),
        (20_000, 8192, 1, 4096),
        (0, 130, 64, 64),
        (0, 64, 64, 0),
        (0, 0, 1, 0),
        (0, 9000, 1, None),
        (0, None, 1, None),
    ],
)
def test_a_chunked_prefill_always_keeps_part_of_the_batch(waited, budget, page, spare):
    beside = beside_chunk(
        HERE._replace(chunk_tokens=budget, page_tokens=page), request(9000, waited)
    )
    assert (beside.spare_tokens, beside.room) == (spare, (-8000, -7500))


def test_a_chunk_is_cut_by_what_its_riders_take():
    situation = beside_chunk(HERE._replace(chunk_tokens=400), request(500))
    riders = [request(100), request(200), request(150)]
    plan = choose(situation, riders, riders, ())
    assert ([c.facts.context_tokens for c in plan.picks], plan.chunk_limit) == ([100, 150], 150)


ROOM = {
    "the paper's rule lets all pass": (False, (), [50, 60, 500]),
    "only the light pass": (True, (), [50, 60]),
    "while they fit beside it": (True, [request(100)] * 9, [50]),
    "however many large ones run": (True, [request(900)] * 3, [50, 60]),
}


@pytest.mark.parametrize("fields", [{}, DUE])
@pytest.mark.parametrize(("reserves_for_overdue", "running", "expected"), ROOM.values(), ids=ROOM)
def test_who_passes_an_overdue_request_that_does_not_fit(
    reserves_for_overdue, running, expected, fields
):
    situation = HERE._replace(reserves_for_overdue=reserves_for_overdue, light_tokens=100)
    waiting = request(3000, OVERDUE, **fields), request(500), request(60), request(50)
    assert picked(situation, *waiting, running=running) == expected


@pytest.mark.parametrize("is_idle", [True, False])
def test_an_overdue_request_that_waits_for_a_fetch_holds_up_nobody(is_idle):
    situation = HERE._replace(reserves_for_overdue=True, is_idle=is_idle)
    assert picked(situation, request(900, OVERDUE, fetch=LOADING), request(500)) == [500]


@pytest.mark.parametrize(("fields", "expected"), [({}, []), (DUE, [50])])
def test_riders_pass_a_long_request_that_is_due_but_not_one_that_is_overdue(fields, expected):
    situation = HERE._replace(chunk_tokens=200, spare_tokens=100, chunked=request(900))
    assert picked(situation, request(500, OVERDUE, **fields), request(50)) == expected


SET_ASIDE = {
    "a shorter prefill": (request(900), request(300), True, True),
    "a higher priority": (request(300), request(900, priority=1), True, True),
    "a longer prefill": (request(300), request(900), True, False),
    "an overdue longer one": (request(300), request(900, OVERDUE), True, False),
    "one that has no memory": (request(5000), request(1000), True, False),
    "a prefill that would be lost": (request(900), request(300), False, False),
}


@pytest.mark.parametrize(("chunked", "waiting", "may", "does"), SET_ASIDE.values(), ids=SET_ASIDE)
def test_when_a_half_done_prefill_is_set_aside(chunked, waiting, may, does):
    situation = HERE._replace(chunk_tokens=200, spare_tokens=100, chunked=chunked)
    plan = choose(situation._replace(may_set_aside=may), [waiting], [waiting], ())
    assert (plan.sets_chunk_aside, [*plan.picks]) == (does, [waiting] * does)


def test_a_higher_priority_goes_first_and_is_not_passed_even_if_it_does_not_fit():
    assert picked(HERE, request(10, OVERDUE), request(900, priority=1)) == [900, 10]
    assert picked(HERE, request(10, OVERDUE), request(1100, priority=1)) == []


@pytest.mark.parametrize(("priority", "expected"), [(1, [90]), (0, []), (-1, [])])
def test_a_costlier_request_rides_with_a_chunk_only_by_priority(priority, expected):
    situation = HERE._replace(chunk_tokens=200, spare_tokens=100, chunked=request(50))
    assert picked(situation, request(90, priority=priority)) == expected


@pytest.mark.parametrize(
    ("users", "expected"),
    [("aaab", [1, 4, 2, 3]), ("aaaa", [1, 2, 3, 4]), ([None] * 4, [1, 2, 3, 4])],
)
def test_users_alternate_even_when_one_has_many_overdue_requests(users, expected):
    waiting = [request(n, OVERDUE * (n < 4), user=user) for n, user in enumerate(users, 1)]
    user_ranks = PAPER.user_ranks([], waiting, NOW)
    assert picked(HERE._replace(user_ranks=user_ranks), *waiting) == expected
