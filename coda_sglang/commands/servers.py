"""Asks several servers the same thing, so that one that is down holds up none of the others."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from coda_sglang.commands.console import print_error, say
from coda_sglang.commands.options import DEFAULT_URL
from coda_sglang.errors import BenchError

if TYPE_CHECKING:
    from coda_sglang.bench.endpoint import Endpoint

T = TypeVar("T")
Urls = Annotated[
    list[str] | None,
    typer.Option(
        "--url",
        help="A server or fleet; repeat it, or put commas between.",
        show_default=DEFAULT_URL,
    ),
]
AdminKey = Annotated[
    str | None,
    typer.Option(
        "--api-key",
        envvar=["SGLANG_ADMIN_API_KEY", "CODA_API_KEY"],
        help="The server's --admin-api-key or, if it has none, its --api-key.",
    ),
]


def ask_each(
    urls: list[str] | None,
    api_key: str | None,
    ask: Callable[["Endpoint"], Awaitable[T]],
    show: Callable[[T], None],
    *,
    needs_all: bool = True,
) -> None:
    import asyncio

    from coda_sglang.bench.endpoint import Endpoint

    named = ",".join(urls or [DEFAULT_URL]).split(",")
    endpoints = list(dict.fromkeys(Endpoint.parse(url, api_key) for url in named))

    async def answer_of(endpoint: Endpoint) -> T | BenchError:
        try:
            return await ask(endpoint)
        except BenchError as error:
            return error

    async def ask_all() -> list[T | BenchError]:
        return await asyncio.gather(*map(answer_of, endpoints))

    failed = []
    for endpoint, answer in zip(endpoints, asyncio.run(ask_all()), strict=True):
        if len(endpoints) > 1:
            say(f"== {endpoint.url}")
        if isinstance(answer, BenchError):
            print_error(str(answer))
            failed.append(endpoint.url)
        else:
            show(answer)
    if not needs_all and len(failed) < len(endpoints):
        return
    if failed and len(endpoints) > 1:
        print_error(f"{len(failed)} of {len(endpoints)} servers failed: {', '.join(failed)}")
    if failed:
        raise typer.Exit(1)


def worker_name(worker: dict[str, Any]) -> str:
    return " ".join(filter(None, (worker.get("side"), f"worker {worker['dp_rank']}")))
