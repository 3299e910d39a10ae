"""SGLang's own routes, as a replay or a comparison calls them."""

import time
from http import HTTPStatus

import msgspec

from coda_sglang.commands.endpoint import Endpoint
from coda_sglang.errors import CommandError
from coda_sglang.lab.load.protocol import ServerInfo

_READY = "an SGLang server that is ready"
_FLUSH_TIMEOUT_S = 60


class _Reply(msgspec.Struct):
    output_ids: list[int]


def fetch_server_info(endpoint: Endpoint) -> ServerInfo:
    return endpoint.ask("/server_info", ServerInfo, expected=_READY)


def is_ready(endpoint: Endpoint) -> bool:
    try:
        return endpoint.send("/ready")[0] == HTTPStatus.OK
    except CommandError:
        return False


def generate(endpoint: Endpoint, prompts: list[list[int]], tokens: int) -> list[list[int]]:
    """Sends the prompts as one batch, and returns greedy replies of exactly `tokens` tokens."""
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": prompts, "sampling_params": sampling}
    replies = endpoint.ask("/generate", list[_Reply], body, _READY, timeout_s=None)
    return [reply.output_ids for reply in replies]


def flush_cache(endpoint: Endpoint) -> None:
    """Empties the KV cache. It retries, since SGLang refuses while any request is unreleased."""
    for _ in range(_FLUSH_TIMEOUT_S):
        if endpoint.send("/flush_cache")[0] == HTTPStatus.OK:
            return
        time.sleep(1)
    raise CommandError(f"{endpoint.url} still has requests, and will not empty its cache")
