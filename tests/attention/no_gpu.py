"""Lets FlashInfer's real Python wrappers run on the CPU, by replacing only its compiled module."""

import contextlib
import math
from itertools import pairwise
from unittest.mock import patch

import torch
from flashinfer import decode, prefill
from torch.overrides import TorchFunctionMode

from tests.attention.cpu_graph import kernel
from tests.attention.reference import attend

NHD, NON_CAUSAL = 0, 0


class CompiledModule:
    """FA2's paged module. As there, a plan lives in the integer workspace, and the host keeps only
    the description of a launch, which a graph freezes.
    """

    ragged_run = None
    # The context lengths of each launch so far.
    launches = []  # noqa: RUF012

    def __init__(self, backend, query_dtype, kv_dtype, out_dtype, index_dtype, size, *_):
        assert (backend, index_dtype) == ("fa2", torch.int32)
        self.types, self.size = (query_dtype, kv_dtype, out_dtype), size

    def build_and_load(self):
        return self

    def plan(self, _floats, ints, _pinned, qo_indptr, kv_indptr, _lengths, rows, batch, *options):
        heads, kv_heads, page_size, is_graph, _, _, causal, window = options[:8]
        assert (page_size, causal, window) == (1, False, -1)
        assert qo_indptr.dtype == kv_indptr.dtype == torch.int32
        assert len(qo_indptr) == len(kv_indptr) == batch + 1
        # The merge writes from row 0, and the tile size is chosen from `rows - batch`.
        assert qo_indptr[0] == 0 and qo_indptr[-1] <= rows and rows >= batch
        launch = [heads, kv_heads, batch, rows, int(is_graph)]
        schedule = torch.cat([torch.tensor(launch), qo_indptr, kv_indptr])
        ints.view(torch.int32)[: len(schedule)] = schedule
        return launch

    @kernel
    def paged_run(self, _floats, ints, launch, q, keys, values, *arguments):
        qo_indptr, kv_indptr, indices, last_page, out, _lse, mask, layout, window = arguments[:9]
        soft_cap, scale = arguments[-5:-3]
        assert (mask, layout, window, soft_cap) == (NON_CAUSAL, NHD, -1, 0)
        assert (q.dtype, keys.dtype, out.dtype) == self.types
        assert (q.shape[1:], keys.shape[1:]) == ((launch[0], self.size), (1, launch[1], self.size))
        assert indices.dtype == last_page.dtype == torch.int32 and last_page.eq(1).all()
        given = [*launch, *qo_indptr.tolist(), *kv_indptr.tolist()]
        assert ints.view(torch.int32)[: len(given)].tolist() == given, "the plan is not this run's"
        lengths = []
        for rows, span in zip(
            pairwise(qo_indptr.tolist()), pairwise(kv_indptr.tolist()), strict=True
        ):
            for row in range(*rows):
                slots = indices[slice(*span)]
                out[row] = attend(q[row, None], keys[:, 0], values[:, 0], [slots], scale)[0]
                lengths.append(len(slots))
        self.launches.append(lengths)


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        if function is torch.empty_like and result.is_floating_point():
            result.fill_(math.nan)
        return result


@contextlib.contextmanager
def flashinfer_on_cpu():
    with (
        patch.object(prefill, "_gen_batch_prefill_primary_module", CompiledModule),
        patch.object(prefill, "_gen_batch_prefill_independent_paged_module", CompiledModule),
        patch.object(prefill, "device_support_pdl", lambda _: False),
        patch.object(decode, "device_support_pdl", lambda _: False),
        patch("torch.cuda.device", contextlib.nullcontext),
        patch("torch.cuda.Event", lambda **_: torch.cpu.Event()),
        patch("torch.cuda.current_stream", torch.cpu.current_stream),
        patch("torch.cuda.is_current_stream_capturing", lambda: False),
        _OnCpu(),
    ):
        yield
