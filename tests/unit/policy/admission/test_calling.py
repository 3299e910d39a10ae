import pytest

from coda_sglang.policy.admission.calling import to_call
from coda_sglang.policy.admission.fetch import Fetch, Stage
from tests.support.candidates import candidate

NOW_MS, CHUNK, LONG = 10_000, 512, 9_000
UNCALLED, RESERVED = Fetch(stage=Stage.UNCALLED), Fetch(stage=Stage.RESERVED)
JUST_CALLED, UNANSWERED = (Fetch(stage=Stage.CALLED, began_ms=NOW_MS - ms) for ms in (50, 5_000))
CASES = {
    # What is left of a half-done prefill; each request's cost, tokens and stage; who is called.
    "about a second of work": (0, [(600, LONG, UNCALLED)] * 3, [0, 1]),
    "nobody behind enough work": (0, [(2_000, LONG, RESERVED), (10, LONG, UNCALLED)], []),
    "nor behind a call on its way": (0, [(2_000, LONG, JUST_CALLED), (10, LONG, UNCALLED)], []),
    "past a full decode server": (0, [(2_000, LONG, UNANSWERED), (10, LONG, UNCALLED)], [1]),
    "a rider beside a long prefill": (9_000, [(900, LONG, UNCALLED), (10, 99, UNCALLED)], [1]),
    "only so many riders": (9_000, [(600, 99, UNCALLED)] * 3, [0, 1]),
}


@pytest.mark.parametrize(("chunked_ms", "rows", "expected"), CASES.values(), ids=CASES)
def test_who_is_called(chunked_ms, rows, expected):
    queue = [
        candidate(0, number, cost_ms, prefill_tokens=tokens, fetch=fetch)
        for number, (cost_ms, tokens, fetch) in enumerate(rows)
    ]
    assert [c.facts.arrival for c in to_call(queue, chunked_ms, CHUNK, NOW_MS)] == expected
