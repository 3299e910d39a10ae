"""The cohorts' wrappers on FlashInfer's compiled planner, at the sizes of real batches."""

import ctypes
import random
import subprocess
from collections import Counter, namedtuple
from pathlib import Path
from unittest.mock import patch

import flashinfer
import pytest
import torch

from coda_sglang.attention.cohorts import Planner
from coda_sglang.attention.common import Heads
from coda_sglang.attention.flashinfer_cohorts import CohortWrappers
from tests.attention.no_gpu import CompiledModule, flashinfer_on_cpu

# FlashInfer's PrefillPlanInfo. Most of these are offsets into its workspaces.
Launch = namedtuple(
    "Launch",
    "blocks rows rows_at tile requests_at query_tiles_at kv_tiles_at merge_at out_at chunk_at "
    "v_at s_at valid_at is_graph is_split",
)
# SGLang's default.
WORKSPACE_BYTES = 384 << 20


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    data, built = Path(flashinfer.__file__).with_name("data"), tmp_path_factory.mktemp("planner")
    folders = "include", "cccl/cub", "cccl/thrust", "cccl/libcudacxx/include"
    flags = ["-std=c++17", "-w", "-shared", "-Xcompiler", "-fPIC"]
    flags += [f"-I{data / folder}" for folder in folders]
    for call in ("cudaDeviceGetAttribute", "cudaGetDevice", "cudaMemcpyAsync"):
        flags += ["-Xlinker", f"--wrap={call}"]
    source = Path(__file__).with_name("planner.cu")
    subprocess.run(["nvcc", *flags, "-o", built / "planner.so", source], check=True)
    library = ctypes.CDLL(str(built / "planner.so"))
    library.plan.restype = ctypes.c_bool
    return library


@pytest.fixture(scope="module")
def plans(library):
    """For each plan so far, its launch and the tokens that it reads of each row."""
    made = []

    def plan(_module, floats, ints, pinned, query_offsets, kv_offsets, _lengths, *numbers):
        launch, given = torch.zeros(len(Launch._fields), dtype=torch.int64), torch.zeros(15).long()
        given[: len(numbers)] = torch.tensor(numbers)
        arguments = floats, len(floats), ints, pinned, len(ints), query_offsets, kv_offsets, given
        raw = [a.data_ptr() if torch.is_tensor(a) else a for a in (*arguments, launch)]
        assert library.plan(*map(ctypes.c_size_t, raw))
        launch = Launch(*launch.tolist())
        made.append((launch, tokens_read(launch, ints, kv_offsets.diff().tolist())))
        return list(launch)

    with flashinfer_on_cpu(), patch.object(CompiledModule, "plan", plan):
        yield made


def tokens_read(launch, ints, lengths):
    def array(at, count=launch.blocks):
        return ints[at : at + 4 * count].view(torch.int32).tolist()

    blocks = launch.blocks
    valid = ints[launch.valid_at :][:blocks].tolist() if launch.is_graph else [True] * blocks
    chunk = array(launch.chunk_at, 1)[0] if launch.is_split else max(lengths)
    read = Counter()
    for row, tile, is_valid in zip(
        array(launch.requests_at), array(launch.kv_tiles_at), valid, strict=True
    ):
        if is_valid:
            read[row] += min(chunk, lengths[row] - tile * chunk)
    return [read[row] for row in sorted(read)]


@pytest.mark.parametrize("is_graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize(("kv_heads", "rows"), [(1, 8), (4, 32), (8, 256)])
def test_each_token_is_read_once_and_a_graphs_launch_never_changes(plans, kv_heads, rows, is_graph):
    plans.clear()
    draw, indices = random.Random(0), torch.zeros(rows * 130_000, dtype=torch.int32)
    heads = Heads(8 * kv_heads, kv_heads, 128, torch.bfloat16, 0.1)
    graph = {"rows": rows, "indices": indices} if is_graph else {}
    wrappers = CohortWrappers(torch.empty(WORKSPACE_BYTES, dtype=torch.uint8), heads, **graph)
    for _ in range(10):
        lengths = [
            1,
            129_999,
            *(draw.randint(1, 129_999) for _ in range(draw.randint(2, rows - 2))),
        ]
        plan = Planner("cohort").plan(lengths)
        wrappers.plan(plan.short, plan.long, lengths, indices)
        assert [read for _, read in plans[-2:]] == [
            [lengths[row] for row in cohort] for cohort in (plan.short, plan.long)
        ]
    # A replay runs the launch that was captured, whatever a later plan says.
    assert (len({launch for launch, _ in plans}) == 1) == is_graph
