"""The router's flags in docs/split.md, with two prefill servers."""

import re
from pathlib import Path

from tests.support.server import wait_until, words
from tests.support.split import Pair

# Between idle servers the router chooses at random, so it takes many sessions to be sure of both.
SESSIONS, TURNS = 20, 3
PAGE = (Path(__file__).parents[3] / "docs/split.md").read_text()


def test_sessions_of_one_agent_are_spread_and_each_returns_to_its_kv(tmp_path, tiny_model):
    flags, system = ("--schedule-policy", "coda"), {"role": "system", "content": words(200)}
    with Pair(tmp_path, tiny_model, flags, flags) as pair:
        second, router_flags = pair.add_prefill(tiny_model, flags)
        second.ready()
        pair.ready(*router_flags, *re.search("`(--prefill-policy .*?)`", PAGE)[1].split())
        wait_until(lambda: len(pair.get("/workers").json()["workers"]) == 3, "all have joined")
        histories = [[system] for _ in range(SESSIONS)]
        for _ in range(TURNS):
            for number, messages in enumerate(histories):
                messages.append({"role": "user", "content": words(100)})
                key = {"x-smg-routing-key": f"session-{number}"}
                pair.post("/v1/chat/completions", key, model="m", messages=messages, max_tokens=1)
        continued = [server.worker()["continuations"] for server in (pair.prefill, second)]
        assert sum(continued) == SESSIONS * (TURNS - 1)
        assert all(continued)
