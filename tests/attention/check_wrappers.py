"""Cohorts through FlashInfer's real Python wrappers."""

import sys

import pytest
import torch

from coda_sglang.attention.common import Heads
from coda_sglang.attention.flashinfer_cohorts import CohortWrappers
from tests.attention.cpu_graph import CpuGraph
from tests.attention.no_gpu import CompiledModule, flashinfer_on_cpu
from tests.attention.reference import Paged, assert_close

HEADS = Heads(8, 2, 64, torch.bfloat16, Paged.scale)
CAPACITY = 600
STEPS = [
    ([30, 5, 200, 1, 70, 9], [3, 1, 5], [0, 4, 2]),
    ([90, 80, 2, 3], [2, 3], [1, 0]),
    ([7, 8, 9, 10, 11, 12], [0], [1, 2, 3, 4, 5]),
    ([12, 11, 10, 9, 8, 70], [4, 3, 2, 1, 0], [5]),
]


@pytest.fixture
def workspace():
    with flashinfer_on_cpu():
        yield torch.empty(1024, dtype=torch.uint8)


def step(lengths, short, long):
    paged = Paged(lengths, HEADS.query, dtype=HEADS.dtype, capacity=CAPACITY)
    CompiledModule.launches.clear()
    return paged, torch.cat([paged.slots[row] for row in short + long])


def assert_one_launch_each(lengths, *cohorts):
    assert CompiledModule.launches == [[lengths[row] for row in cohort] for cohort in cohorts]


def test_eagerly(workspace):
    wrappers = CohortWrappers(workspace, HEADS)
    for lengths, short, long in STEPS:
        paged, indices = step(lengths, short, long)
        wrappers.plan(short, long, lengths, indices)
        assert_close(wrappers.run(paged.query, paged.keys, paged.values), paged.expected())
        assert_one_launch_each(lengths, short, long)


def test_one_graph_serves_every_cut_and_padding(workspace):
    static = Paged([1] * 6, HEADS.query, dtype=HEADS.dtype, capacity=CAPACITY)
    buffer = torch.zeros(CAPACITY, dtype=torch.int32)
    wrappers = CohortWrappers(workspace, HEADS, rows=6, indices=buffer)
    with CpuGraph() as graph:
        out = wrappers.run(static.query, static.keys, static.values)
    for lengths, short, long in STEPS:
        paged, indices = step(lengths, short, long)
        buffer[: len(indices)] = indices
        for name in ("query", "keys", "values"):
            getattr(static, name)[: len(getattr(paged, name))] = getattr(paged, name)
        wrappers.plan(short, long, lengths, buffer)
        graph.replay()
        assert_close(out[: len(lengths)], paged.expected())
        assert out.isfinite().all()
        assert_one_launch_each(lengths, short, long)


@pytest.mark.parametrize(
    ("short", "long", "lengths", "message"),
    [
        ([0, 1], [], [1, 1], "neither empty"),
        ([0], [0], [1, 1], "each row of the batch once"),
        ([0], [1, 2], [1, 1, 1], "2 rows cannot run 3"),
        ([0], [1], [5, 4], "9 tokens and only 8 indices"),
    ],
)
def test_a_bad_plan_is_refused(workspace, short, long, lengths, message):
    buffer = torch.zeros(8, dtype=torch.int32)
    with pytest.raises(ValueError, match=message):
        CohortWrappers(workspace, HEADS, rows=2, indices=buffer).plan(short, long, lengths, buffer)


def test_misuse_is_named(workspace):
    with pytest.raises(ValueError, match="both rows and indices"):
        CohortWrappers(workspace, HEADS, rows=2)
    with pytest.raises(RuntimeError, match="plan must come before run"):
        CohortWrappers(workspace, HEADS).run(*[torch.empty(1)] * 3)


def test_sglang_was_never_imported():
    assert "sglang" not in sys.modules
