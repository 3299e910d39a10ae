"""Asks several servers the same thing, so that one that is down holds up none of the others."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

import typer

from coda_sglang.commands.console import print_error, say
from coda_sglang.commands.endpoint import Endpoint
from coda_sglang.errors import CommandError

T = TypeVar("T")
DEFAULT_URL = "http://127.0.0.1:30000"
_URLS_HELP = "A server or fleet; repeat it, or put commas between."
Url = Annotated[str, typer.Option(help="The server or fleet.")]
Urls = Annotated[list[str] | None, typer.Option("--url", help=_URLS_HELP, show_default=DEFAULT_URL)]
ApiKey = Annotated[str | None, typer.Option(envvar="CODA_API_KEY", help="The server's --api-key.")]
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
    ask: Callable[[Endpoint], T],
    show: Callable[[T], None],
    *,
    needs_all: bool = True,
) -> None:
    named = ",".join(urls or [DEFAULT_URL]).split(",")
    endpoints = list(dict.fromkeys(Endpoint.parse(url, api_key) for url in named))
    threads, failed = ThreadPoolExecutor(len(endpoints)), []
    for endpoint, answer in [(endpoint, threads.submit(ask, endpoint)) for endpoint in endpoints]:
        if len(endpoints) > 1:
            say(f"== {endpoint.url}")
        try:
            show(answer.result())
        except CommandError as error:
            print_error(str(error))
            failed.append(endpoint.url)
    if failed and (needs_all or len(failed) == len(endpoints)):
        if len(endpoints) > 1:
            print_error(f"{len(failed)} of {len(endpoints)} servers failed: {', '.join(failed)}")
        raise typer.Exit(1)


def worker_name(worker: dict[str, Any]) -> str:
    return " ".join(filter(None, (worker.get("side"), f"worker {worker['dp_rank']}")))
