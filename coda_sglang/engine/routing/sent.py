"""A request as the tokenizer sends it, which is all that a router or a recorder sees."""

from __future__ import annotations

from array import array

from sglang.srt.managers.io_struct import TokenizedGenerateReqInput


def namespace_as_sent(request: TokenizedGenerateReqInput) -> tuple[str | None, ...]:
    """An embedding request has no key and no salt."""
    namespace = getattr(request, "extra_key", None), getattr(request, "cache_salt", None)
    return (*namespace, request.lora_id) if request.lora_id else namespace


def as_sent(request: TokenizedGenerateReqInput) -> tuple[array[int], tuple[str | None, ...]]:
    """An image is still a placeholder here, and a prompt of embeddings has no tokens."""
    return array("q", request.input_ids or ()), namespace_as_sent(request)
