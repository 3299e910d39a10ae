import pytest
import torch

from coda_sglang.attention.cpu import CohortDecode, prefill
from tests.attention.reference import Paged, assert_close, attend

LENGTHS = [700, 1, 40, 2500, 40, 3, 900, 700]


def slot_table(paged):
    """Requests in reverse order, and past each one's end a slot that holds NaN."""
    table = torch.zeros(len(paged.slots), max(paged.lengths), dtype=torch.int32)
    requests = torch.arange(len(table)).flip(0)
    for request, own in zip(requests, paged.slots, strict=True):
        table[request, : len(own)] = own
    return table, requests


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "cohorts", [(), ([1, 5, 2, 4], [0, 7, 6, 3]), ([3], [7, 6, 5, 4, 2, 1, 0])]
)
def test_decode_equals_the_reference(cohorts, dtype):
    paged = Paged(LENGTHS, heads=6, dtype=dtype)
    out = torch.full_like(paged.query, torch.nan)
    step = CohortDecode(*slot_table(paged), LENGTHS, cohorts)
    step.run(paged.query, paged.keys, paged.values, paged.scale, out)
    assert_close(out, paged.expected())


def test_cohorts_that_lose_a_request_are_refused():
    with pytest.raises(ValueError, match="each row of the batch once"):
        CohortDecode(*slot_table(Paged([3, 4, 5])), [3, 4, 5], ([0], [2, 2]))


@pytest.mark.parametrize(("prefix", "new"), [(0, 1), (0, 300), (70, 1), (70, 9), (33, 530)])
def test_each_new_token_of_a_prefill_sees_what_precedes_it(prefix, new):
    paged = Paged([prefix + new], size=16, dtype=torch.float32)
    query = torch.randn(new, 4, 16)
    out = torch.full_like(query, torch.nan)
    prefill(query, paged.keys, paged.values, paged.indices, paged.scale, out)
    seen = [paged.indices[: prefix + token + 1] for token in range(new)]
    assert_close(out, attend(query, paged.keys, paged.values, seen, paged.scale))
