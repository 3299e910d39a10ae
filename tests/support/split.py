"""A prefill server and a decode server, behind SGLang's router. It needs `peers.environment`."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import requests

from coda_sglang.http.ports import free_port
from tests.support import peers
from tests.support.server import API_KEY, Client, Server, wait_until


class Pair(Client):
    """As a client, it talks to the router."""

    def __init__(self, directory, model, prefill_flags, decode_flags, **options):
        self.directory, self._port, self.bootstrap_port = directory, free_port(), free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._threads, self._stack = ThreadPoolExecutor(64), contextlib.ExitStack()
        self.prefill = self._serve("prefill", model, prefill_flags, options, self.bootstrap_port)
        self.decode = self._serve("decode", model, decode_flags, options, self.bootstrap_port)
        self.sides = self.prefill, self.decode

    def __exit__(self, *_):
        self._stack.close()
        self._threads.shutdown(cancel_futures=True)

    def add_prefill(self, model, flags):
        """Returns one more prefill server, and the router's flags for it."""
        port = free_port()
        server = self._serve("prefill", model, flags, {}, port)
        return server, ("--prefill", server.url, port)

    def _serve(self, side, model, flags, options, bootstrap_port):
        (directory := self.directory / f"{side}-{bootstrap_port}").mkdir()
        split = "--disaggregation-mode", side, "--disaggregation-transfer-backend", "mooncake_tcp"
        split += "--disaggregation-bootstrap-port", bootstrap_port, "--page-size", 16
        server = Server(directory, model, *split, *flags, **options)
        return self._stack.enter_context(server)

    def ready(self, *router_flags):
        router = peers.running(
            self.directory / "server.log",
            *("sglang_router.launch_router", "--pd-disaggregation", "--api-key", API_KEY),
            *("--prefill", self.prefill.ready().url, self.bootstrap_port),
            *("--decode", self.decode.ready().url, "--disable-retries"),
            *("--host", "127.0.0.1", "--port", self._port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
            *router_flags,
        )
        self._stack.enter_context(router)
        wait_until(self._is_routing, "the router serves")
        return self

    def _is_routing(self):
        with contextlib.suppress(requests.ConnectionError):
            return self.ask("/generate", input_ids=[20], sampling_params={"max_new_tokens": 1}).ok

    def halves(self, prompt, new_tokens=1, sides=None):
        """What a router does: one body to each side. Returns the futures of their responses."""
        room = time.time_ns()
        body = {
            "input_ids": prompt,
            "sampling_params": {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True},
            "rid": f"room-{room}",
            "bootstrap_host": "127.0.0.1",
            "bootstrap_port": self.bootstrap_port,
            "bootstrap_room": room,
        }
        futures = [self.in_background(s.ask, "/generate", **body) for s in sides or self.sides]
        for future in futures:
            future.rid = body["rid"]
        return futures

    def decode_tokens_in_use(self):
        (load,) = self.decode.get("/v1/loads").json()["loads"]
        return load["num_used_tokens"]
