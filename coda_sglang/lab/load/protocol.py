"""Encodes and decodes the bodies of SGLang's `/generate` and `/server_info`, with no I/O."""

import math
from typing import Any

import msgspec

from coda_sglang.config import WAITS_ON_ACTION
from coda_sglang.http.streams import error_message, one_line
from coda_sglang.lab.load.clients import Send
from coda_sglang.lab.load.records import CachedTokens
from coda_sglang.lab.load.workload import SAFE_TOKEN_IDS

# A CPU server may accept long prompts, but takes minutes over each.
_CPU_REQUEST_TOKENS = 4096
# SGLang keeps back a few tokens and a page, and scaled lengths may round up.
_HEADROOM_TOKENS = 16
# Models keep special and placeholder tokens at the top of the vocabulary too.
_MAX_TOKEN_ID = 30_000


class ServerInfo(msgspec.Struct, frozen=True, kw_only=True):
    """The part of `/server_info` that a replay or a comparison needs."""

    schedule_policy: str
    max_total_num_tokens: int
    max_req_input_len: int | None = None
    context_length: int | None = None
    page_size: int | None = None
    vocab_size: int | None = None
    load_balance_method: str = "round_robin"
    dp_size: int = 1
    attn_dp_size: int | None = None
    tp_size: int = 1
    internal_states: list[dict[str, Any]] = []
    device: str | None = None
    model_path: str | None = None
    version: str | None = None
    kv_cache_dtype: str = "auto"
    chunked_prefill_size: int | None = None
    max_running_requests: int | None = None
    hicache_write_policy: str = "write_through"
    disable_overlap_schedule: bool = False

    @property
    def policy(self) -> str:
        is_paper_rule = self._coda("settings").get("overload") == "off"
        return "coda-paper" if is_paper_rule else self.schedule_policy

    @property
    def routing(self) -> str:
        is_codas = self._coda("features").get("routing", {}).get("enabled")
        return "coda" if is_codas else self.load_balance_method

    @property
    def workers(self) -> int:
        return self.dp_size * (self.attn_dp_size or 1)

    @property
    def kv_bytes(self) -> float:
        """The size of one rank's KV pool on the device."""
        usage = self.internal_states[0].get("memory_usage", {}) if self.internal_states else {}
        return float(usage.get("kvcache", 0)) * 2**30

    def _coda(self, part: str) -> dict[str, Any]:
        coda = self.internal_states[0].get("coda", {}) if self.internal_states else {}
        return dict(coda.get(part, {}))

    @property
    def token_ids(self) -> range:
        if self.vocab_size is None:
            return SAFE_TOKEN_IDS
        return range(SAFE_TOKEN_IDS.start, min(self.vocab_size, _MAX_TOKEN_ID))

    @property
    def max_request_tokens(self) -> int:
        """The longest prompt and reply that fit both the context and one worker's KV pool."""
        pool = self.max_total_num_tokens - 2 * (self.page_size or 1)
        limit = min(pool, self.max_req_input_len or pool, self.context_length or pool)
        return max(1, limit - _HEADROOM_TOKENS)

    @property
    def longest_replayed(self) -> int:
        limit = self.max_request_tokens
        return min(limit, _CPU_REQUEST_TOKENS) if self.device == "cpu" else limit

    def fitting_scale(self, longest_request: int) -> float:
        """Returns the largest length scale 1/n at which this server accepts such a request.

        The sessions together may still exceed the KV pool, since a replay measures that pressure.
        """
        return 1 / max(1, math.ceil(longest_request / self.longest_replayed))


def encode_request(send: Send) -> bytes:
    body: dict[str, Any] = {
        "input_ids": send.prompt_ids.tolist(),
        "sampling_params": {
            "max_new_tokens": send.output_len,
            "ignore_eos": True,
            "temperature": 0,
        },
        "stream": True,
    }
    if hint := tool_hint(send):
        body["kv_hints"] = hint
    return msgspec.json.encode(body)


def tool_hint(send: Send) -> dict[str, Any] | None:
    """Returns a `kv_hints` value that names the reply's tool, which random tokens cannot show."""
    if send.tool is None:
        return None
    action = {
        "action_id": "waits-on",
        "action_type": WAITS_ON_ACTION,
        "action_version": "1",
        "payload": {"tool": send.tool},
    }
    return {"protocol_version": "1", "message_id": f"replay-{send.attempt}", "actions": [action]}


class StreamError(Exception):
    """The server refused or broke off a request."""


class _FinishReason(msgspec.Struct):
    type: str
    message: str | None = None


class _MetaInfo(msgspec.Struct):
    finish_reason: _FinishReason | None = None
    completion_tokens: int = 0
    cached_tokens: int = 0
    cached_tokens_details: CachedTokens | None = None


class _Event(msgspec.Struct):
    output_ids: list[int] | None = None
    meta_info: _MetaInfo | None = None
    error: Any = None


_EVENT_DECODER = msgspec.json.Decoder(_Event)


class ReplyStream:
    """Collects one reply from server-sent events."""

    def __init__(self) -> None:
        self.output_ids: list[int] = []
        self.cached = CachedTokens()
        self.finished = False
        self._partial_line = b""

    def feed(self, data: bytes) -> int:
        """Takes the next bytes, split anywhere, and returns how many new tokens they completed."""
        known = len(self.output_ids)
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            name, _, payload = line.partition(b":")
            if name == b"data" and payload.strip() != b"[DONE]":
                self._read_event(payload)
        return len(self.output_ids) - known

    def _read_event(self, payload: bytes) -> None:
        try:
            event = _EVENT_DECODER.decode(payload)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise StreamError(f"unreadable stream event: {error}") from None
        meta = event.meta_info
        if event.error is not None or meta is None:
            raise StreamError(error_message(payload))
        if meta.finish_reason is not None and meta.finish_reason.type == "abort":
            raise StreamError(one_line(meta.finish_reason.message or "aborted by the server"))
        ids = event.output_ids or []
        # An event holds the reply so far or, with --incremental-streaming-output, only what is new.
        if ids and len(ids) >= meta.completion_tokens:
            self.output_ids = ids
        else:
            self.output_ids += ids
        self.cached = meta.cached_tokens_details or CachedTokens(device=meta.cached_tokens)
        self.finished = meta.finish_reason is not None
