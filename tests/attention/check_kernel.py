"""The balanced kernel in Triton's interpreter, which cannot do bfloat16 arithmetic."""

from collections import Counter

import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from coda_kernels.balanced import Tuning, balanced_decode
from tests.attention.cpu_graph import CpuGraph
from tests.attention.reference import Paged, assert_close


@pytest.fixture(autouse=True)
def poisoned_scratch(monkeypatch):
    real = torch.Tensor.new_empty

    def new_empty(tensor, shape, **options):
        return (
            tensor.new_full(shape, torch.nan, **options)
            if shape
            else real(tensor, shape, **options)
        )

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


def decode(paged, **options):
    arguments = paged.query, paged.keys, paged.values, paged.indptr, paged.indices, paged.scale
    return balanced_decode(*arguments, **options)


@pytest.mark.parametrize(
    "lengths",
    [
        pytest.param([1], id="one token"),
        pytest.param([0, 0], id="nothing"),
        pytest.param([0, 1, 700, 0, 0, 65, 1, 0], id="empty rows anywhere"),
        pytest.param([64, 64, 128, 192], id="ends on tile edges"),
        pytest.param([300, 37, 1, 1, 1, 1], id="padding rows"),
    ],
)
def test_it_equals_the_reference(lengths):
    paged = Paged(lengths)
    out = torch.full_like(paged.query, torch.nan)
    decode(paged, out=out)
    assert_close(out, paged.expected())


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(32, 4, 128), (9, 3, 64), (2, 2, 128), (20, 1, 64)]
)
def test_head_shapes(heads, kv_heads, size):
    paged = Paged([190, 3, 70], heads, kv_heads, size)
    assert_close(decode(paged), paged.expected())


def test_an_empty_batch():
    paged = Paged([1])
    paged.query, paged.indptr = paged.query[:0], paged.indptr[:1]
    assert decode(paged).shape == (0, 4, 64)


def test_a_request_in_more_pieces_than_one_merge_block():
    paged = Paged([5, 1500], heads=2, kv_heads=1)
    # The highest score comes last, so the first block must be scaled down.
    paged.keys[paged.indices[-1]] = paged.query[1, 0]
    assert_close(decode(paged, tuning=Tuning(programs_per_sm=10)), paged.expected())


def test_more_requests_than_one_search_block():
    paged = Paged([3, 1, 0] * 100, heads=1, kv_heads=1)
    assert_close(decode(paged), paged.expected())


def test_scores_too_large_to_exponentiate():
    paged = Paged([400, 90])
    paged.scale = 30.0
    assert_close(decode(paged), paged.expected())


def test_strided_tensors_and_64_bit_indices():
    paged = Paged([130, 20])
    paged.query = torch.cat([paged.query] * 3, 1)[:, 4:8]
    paged.values = torch.cat([paged.values] * 2, 2)[:, :, 64:]
    paged.indices = paged.indices.long()
    assert_close(decode(paged), paged.expected())


def test_a_query_with_gaps_between_its_heads():
    paged = Paged([9, 20])
    paged.query = torch.cat([paged.query] * 2, 2)[:, :, :64]
    assert_close(decode(paged), paged.expected())


def test_an_output_of_another_shape_is_refused():
    paged = Paged([3, 4])
    with pytest.raises(ValueError, match="out must have the query's shape"):
        decode(paged, out=paged.query[:1])


def test_offsets_past_32_bits(tmp_path):
    paged = Paged([40, 9], capacity=64)
    expected, slot_stride = paged.expected(), 1 << 26
    # A sparse file, so that only the rows in use take memory.
    huge = torch.from_file(str(tmp_path / "kv"), True, 64 * slot_stride, dtype=torch.float16)
    rows = huge.as_strided((2, 64, 2, 64), (128, slot_stride, 64, 1))
    paged.keys, paged.values = rows.copy_(torch.stack([paged.keys, paged.values]))
    assert_close(decode(paged), expected)


def test_a_mixed_batch_is_shared_evenly(monkeypatch):
    """Counts the KV tiles that each program reads."""
    tiles, load = Counter(), interpreter_builder.create_masked_load

    def counting_load(pointers, *args):
        # Nothing but a tile's slots is int64.
        tiles[interpreter_builder.grid_idx[1]] += pointers.get_element_ty().is_int64()
        return load(pointers, *args)

    monkeypatch.setattr(interpreter_builder, "create_masked_load", counting_load)
    paged = Paged([400] * 3 + [6000], heads=1, kv_heads=1)
    paged.indices = paged.indices.long()
    decode(paged)
    assert len(tiles) == 8
    assert sum(tiles.values()) >= 7200 / 64
    assert max(tiles.values()) <= 16


def test_a_captured_launch_follows_changing_lengths():
    static = Paged([1, 1, 1], capacity=1000)
    static.indices = torch.cat([static.indices, torch.zeros(900, dtype=torch.int32)])
    with CpuGraph() as graph:
        out = decode(static)
    for lengths in ([500, 2, 130], [0, 77, 1]):
        paged = Paged(lengths, capacity=1000)
        for name in ("query", "keys", "values", "indptr", "indices"):
            getattr(static, name)[: len(getattr(paged, name))] = getattr(paged, name)
        graph.replay()
        assert_close(out, paged.expected())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("query", lambda t: t[:, :, :32], "head sizes 64 and 128"),
        ("query", lambda t: t.float(), "float16 and bfloat16"),
        ("query", lambda t: t[:, :3], "query heads for each KV head"),
        ("query", lambda t: t.flatten(1), "three dimensions"),
        ("keys", lambda t: t.bfloat16(), "head size and dtype"),
        ("keys", lambda t: t.mT.contiguous().mT, "must be contiguous"),
        ("indptr", lambda t: t[1:], "3 int32 offsets"),
        ("indices", lambda t: t.float(), "int32 or int64"),
        ("indices", lambda t: t[::2], "must be contiguous"),
        ("indices", lambda t: t.to("meta"), "one device"),
    ],
)
def test_bad_input_is_refused(name, change, message):
    paged = Paged([3, 4])
    setattr(paged, name, change(getattr(paged, name)))
    with pytest.raises(ValueError, match=message):
        decode(paged)
