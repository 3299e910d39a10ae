"""Paged GQA decode in which every program reads an equal share of the batch's KV.

The requests' contexts are laid end to end and cut into as many slices as there are programs.
A program attends over each piece of a request in its slice, and a second kernel merges a
request's pieces by log-sum-exp. Both find their work from `indptr` on the device, so there is no
host plan and the grids depend only on the batch size.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

HEAD_SIZES = (64, 128)
DTYPES = (torch.float16, torch.bfloat16)
# A KV head's query heads are the rows of one tile, which must fit in registers.
MAX_GROUP = 32


class Tuning(NamedTuple):
    # All programs must fit on the GPU at once, or the last would run as a second wave.
    programs_per_sm: int = 2
    tile_tokens: int = 64
    num_warps: int = 4
    num_stages: int = 5


# Starting a request costs a program about as much as reading this many tokens. Counting that
# keeps many short requests from queueing in one slice.
_REQUEST_COST = tl.constexpr(128)
_SEARCH_BLOCK = tl.constexpr(256)
_MERGE_BLOCK = tl.constexpr(16)


@triton.jit
def _slice_size(
    indptr: tl.tensor, requests: tl.tensor, slices: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    total = tl.load(indptr + requests) + requests * _REQUEST_COST
    return tl.cdiv(total, slices * TILE) * TILE


@triton.jit(do_not_specialize=["requests", "slices"])
def attend_slices(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    piece_outputs: tl.tensor,
    piece_lses: tl.tensor,
    requests: tl.tensor,
    slices: tl.tensor,
    scale_log2: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # Heads vary fastest, so that programs launched together read neighbouring memory.
    kv_head, part = tl.program_id(0), tl.program_id(1)
    query_heads = tl.num_programs(0) * GROUP
    size = _slice_size(indptr, requests, slices, TILE)
    low = part * size
    high = low + size

    first, stop = 0, 0
    for base in range(0, requests, _SEARCH_BLOCK):
        ids = base + tl.arange(0, _SEARCH_BLOCK)
        real = ids < requests
        starts = tl.load(indptr + ids, real, 0) + ids * _REQUEST_COST
        ends = tl.load(indptr + ids + 1, real, 0) + ids * _REQUEST_COST
        first += tl.sum((real & (ends <= low)).to(tl.int32))
        stop += tl.sum((real & (starts < high)).to(tl.int32))

    heads = kv_head * GROUP + tl.arange(0, ROWS)
    is_head = tl.arange(0, ROWS) < GROUP
    dims = tl.arange(0, HEAD_SIZE)
    keys += kv_head.to(tl.int64) * key_head_stride
    values += kv_head.to(tl.int64) * value_head_stride

    for request in range(first, stop):
        begin = tl.maximum(tl.load(indptr + request), low - request * _REQUEST_COST)
        end = tl.minimum(tl.load(indptr + request + 1), high - request * _REQUEST_COST)
        rows = query + request * query_stride + heads[:, None] * HEAD_SIZE
        q = tl.load(rows + dims[None, :], is_head[:, None], 0.0)
        peak = tl.full([ROWS], float("-inf"), tl.float32)
        mass = tl.zeros([ROWS], tl.float32)
        output = tl.zeros([ROWS, HEAD_SIZE], tl.float32)
        for tile in range(begin, end, TILE):
            tokens = tile + tl.arange(0, TILE)
            live = tokens < end
            slots = tl.load(indices + tokens, live, 0).to(tl.int64)
            k = tl.load(keys + slots[:, None] * key_stride + dims[None, :], live[:, None], 0.0)
            v = tl.load(values + slots[:, None] * value_stride + dims[None, :], live[:, None], 0.0)
            scores = tl.where(live[None, :], tl.dot(q, tl.trans(k)) * scale_log2, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            decay = tl.exp2(peak - new_peak)
            weights = tl.exp2(scores - new_peak[:, None])
            mass = mass * decay + tl.sum(weights, 1)
            output = tl.dot(weights.to(v.dtype), v, output * decay[:, None])
            peak = new_peak
        # Only an empty request has a mass below 1, and nothing reads its piece.
        mass = tl.maximum(mass, 1.0)
        # Each next piece has a later slice or a later request, so `part + request` is unique.
        piece = (part + request) * query_heads + heads
        tl.store(piece_lses + piece, peak + tl.log2(mass), is_head)
        cells = piece_outputs + piece[:, None] * HEAD_SIZE + dims[None, :]
        tl.store(cells, output / mass[:, None], is_head[:, None])


@triton.jit(do_not_specialize=["slices"])
def merge_pieces(
    piece_outputs: tl.tensor,
    piece_lses: tl.tensor,
    indptr: tl.tensor,
    out: tl.tensor,
    slices: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request, head = tl.program_id(0), tl.program_id(1)
    query_heads = tl.num_programs(1)
    size = _slice_size(indptr, tl.num_programs(0), slices, TILE)
    begin = tl.load(indptr + request) + request * _REQUEST_COST
    end = tl.load(indptr + request + 1) + request * _REQUEST_COST
    first = begin // size
    stop = tl.where(end > begin, tl.cdiv(end, size), first)

    dims = tl.arange(0, HEAD_SIZE)
    peak = tl.full([], float("-inf"), tl.float32)
    mass = tl.zeros([], tl.float32)
    output = tl.zeros([HEAD_SIZE], tl.float32)
    for base in range(first, stop, _MERGE_BLOCK):
        parts = base + tl.arange(0, _MERGE_BLOCK)
        live = parts < stop
        pieces = (parts + request) * query_heads + head
        lses = tl.load(piece_lses + pieces, live, float("-inf"))
        cells = piece_outputs + pieces[:, None] * HEAD_SIZE + dims[None, :]
        new_peak = tl.maximum(peak, tl.max(lses))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(lses - new_peak)
        mass = mass * decay + tl.sum(weights)
        output = output * decay + tl.sum(weights[:, None] * tl.load(cells, live[:, None], 0.0), 0)
        peak = new_peak
    output /= tl.maximum(mass, 1.0)
    cells = out + (request * query_heads + head) * HEAD_SIZE + dims
    tl.store(cells, output.to(out.dtype.element_ty))


def limitation(query_heads: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> str | None:
    """Returns why the kernel does not support these heads, or None if it does."""
    if head_size not in HEAD_SIZES:
        return f"the balanced kernel takes head sizes 64 and 128, not {head_size}"
    if dtype not in DTYPES:
        return f"the balanced kernel takes float16 and bfloat16, not {dtype}"
    if query_heads % kv_heads or query_heads > MAX_GROUP * kv_heads:
        return (
            f"the balanced kernel takes 1 to {MAX_GROUP} query heads for each KV head, "
            f"not {query_heads} for {kv_heads}"
        )
    return None


def slice_count(device: torch.device, kv_heads: int, programs_per_sm: int) -> int:
    # Triton's interpreter runs programs serially, and a few are enough to split requests.
    is_gpu = device.type == "cuda"
    sms = torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 4
    return max(1, sms * programs_per_sm // kv_heads)


def balanced_decode(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    indptr: torch.Tensor,
    indices: torch.Tensor,
    scale: float,
    *,
    out: torch.Tensor | None = None,
    tuning: Tuning = Tuning(),  # noqa: B008
) -> torch.Tensor:
    """Attention for one new token of each request. A request with no context gets zeros.

    `query` is [requests, query heads, head size], and `keys` and `values` are [slots, KV heads,
    head size]. Request i reads the slots `indices[indptr[i]:indptr[i + 1]]`; `indptr[0]` is 0.
    """
    if out is None:
        out = query.new_empty(query.shape)
    _check(query, keys, values, indptr, indices, out)
    requests, query_heads, head_size = query.shape
    if not requests:
        return out
    if query.stride()[1:] != (head_size, 1):
        query = query.contiguous()
    kv_heads = keys.shape[1]
    group = query_heads // kv_heads
    slices = slice_count(query.device, kv_heads, tuning.programs_per_sm)
    piece_lses = query.new_empty((slices + requests, query_heads), dtype=torch.float32)
    piece_outputs = piece_lses.new_empty((*piece_lses.shape, head_size))
    attend_slices[kv_heads, slices](
        *(query, keys, values, indptr, indices, piece_outputs, piece_lses),
        *(requests, slices, scale * math.log2(math.e)),
        *(query.stride(0), *keys.stride()[:2], *values.stride()[:2]),
        GROUP=group,
        # Tensor cores multiply at least 16 rows.
        ROWS=max(16, triton.next_power_of_2(group)),
        HEAD_SIZE=head_size,
        TILE=tuning.tile_tokens,
        num_warps=tuning.num_warps,
        num_stages=tuning.num_stages,
    )
    merge_pieces[requests, query_heads](
        piece_outputs, piece_lses, indptr, out, slices, HEAD_SIZE=head_size, TILE=tuning.tile_tokens
    )
    return out


def _check(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    indptr: torch.Tensor,
    indices: torch.Tensor,
    out: torch.Tensor,
) -> None:
    if not (query.dim() == keys.dim() == 3 and keys.shape == values.shape):
        raise ValueError(
            "query, keys and values must have three dimensions, and the last two agree"
        )
    if reason := limitation(query.shape[1], keys.shape[1], query.shape[2], query.dtype):
        raise ValueError(reason)
    if keys.shape[2] != query.shape[2] or not query.dtype == keys.dtype == values.dtype:
        raise ValueError("keys and values must have the query's head size and dtype")
    if keys.stride(2) != 1 or values.stride(2) != 1:
        raise ValueError("each head of keys and values must be contiguous")
    if indptr.shape != (len(query) + 1,) or indptr.dtype != torch.int32:
        raise ValueError(f"indptr must hold {len(query) + 1} int32 offsets")
    if indices.dim() != 1 or indices.dtype not in (torch.int32, torch.int64):
        raise ValueError("indices must be a vector of int32 or int64")
    if out.shape != query.shape or out.dtype != query.dtype:
        raise ValueError("out must have the query's shape and dtype")
    if not (indptr.is_contiguous() and indices.is_contiguous() and out.is_contiguous()):
        raise ValueError("indptr, indices and out must be contiguous")
    if any(tensor.device != query.device for tensor in (keys, values, indptr, indices, out)):
        raise ValueError("all tensors must be on one device")
