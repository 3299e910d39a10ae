"""Two real workers behind SGLang's data-parallel controller, with a storage tier in common."""

import json
import re
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from tests.support.prometheus import Prometheus
from tests.support.server import ALL_TIERS, SGLANG_SERVE, Server, cached_by_tier, tokens, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.admission]

EXAMPLES = Path(__file__).parents[4] / "examples"
FORGOTTEN = {"loads": [0, 0], "marks": 0}


@pytest.fixture(scope="module")
def _server(tmp_path_factory, tiny_model):
    flags = ["--dp-size", 2, "--schedule-policy", "coda", "--coda-frontier", 7, *ALL_TIERS]
    flags += ["--enable-metrics"]
    with Server(tmp_path_factory.mktemp("dp"), tiny_model, *flags, command=SGLANG_SERVE) as server:
        yield server.ready()


@pytest.fixture
def server(_server):
    _server.reset()
    wait_until(lambda: _server.router_view().items() >= FORGOTTEN.items(), "all is forgotten")
    return _server


def worker_of(reply):
    return reply["meta_info"]["dp_rank"]


def test_the_queue_covers_every_worker(server):
    server.limit_running(1)
    server.slow_steps(0.05)
    for rank in (0, 1):
        server.start("seated", tokens(50), 1500, routed_dp_rank=rank)
        server.submit(
            "waits", tokens(50), routed_dp_rank=rank, headers={"x-session-id": f"s{rank}"}
        )
    waiting = server.post("/coda/queue", admit="s1").json()["waiting"]
    assert [(each["dp_rank"], each["is_admitted"]) for each in waiting] == [(0, False), (1, True)]
    assert server.get("/coda/sessions/s1").json()["ahead"] == 0
    assert server.get("/coda/requests/s1").json()["dp_rank"] == 1


def place(server, prompt):
    """Also waits for the router to hear of the end, so that each choice is between idle workers."""
    worker = worker_of(server.generate(prompt))
    wait_until(lambda: server.router_view()["loads"] == [0, 0], "nothing is counted")
    return worker


def test_each_worker_has_its_own_admission_and_an_explicit_rank_wins(server):
    before, prompt = server.get("/coda/status").json()["workers"], tokens(600)
    for rank in (0, 1, 1):
        server.generate(prompt, routed_dp_rank=rank)
    status = server.get("/coda/status").json()

    assert (status["settings"]["frontier"], status["features"]["routing"]["enabled"]) == (7, True)
    gained = [b["admitted"] - a["admitted"] for a, b in zip(before, status["workers"], strict=True)]
    assert gained == [1, 2]


def test_sessions_on_one_long_preamble_spread_out_and_then_stay_put(server):
    preamble = tokens(1024)
    prompts = [preamble + tokens(256) for _ in range(6)]
    homes = [worker_of(server.generate(prompt)) for prompt in prompts]
    assert min(Counter(homes)[rank] for rank in (0, 1)) >= 2

    # In an order in which round robin would move them.
    for number in (1, 1, 0, 2, 2, 5, 4, 3, 3):
        cached = len(prompts[number])
        prompts[number] += tokens(32)
        reply = server.generate(prompts[number])
        assert (worker_of(reply), reply["meta_info"]["cached_tokens"]) == (homes[number], cached)


@pytest.mark.parametrize(
    "own_lengths", [[20] * 8, [150] * 8, range(70, 190, 15), range(190, 70, -15)], ids=str
)
def test_sessions_spread_though_their_first_prompts_are_nearly_all_preamble(server, own_lengths):
    preamble = tokens(1536)
    homes = [place(server, preamble + tokens(own)) for own in own_lengths]
    assert min(Counter(homes)[rank] for rank in (0, 1)) >= 3


def test_a_grown_session_does_not_draw_every_newcomer_to_its_worker(server):
    preamble = tokens(1536)
    first = preamble + tokens(20)
    home = place(server, first)
    assert place(server, first + tokens(700)) == home
    homes = [place(server, preamble + tokens(300)) for _ in range(6)]
    assert homes.count(home) <= 3


def test_a_session_leaves_the_index_when_only_the_preamble_is_left_of_it(server):
    preamble = tokens(1536)
    for _ in range(30):
        server.generate(preamble + tokens(1400), routed_dp_rank=0)
    # The host tier holds about ten, and each has some twelve marks.
    wait_until(lambda: 60 < server.router_view()["marks"] < 200, "the rest are gone")


def test_a_simultaneous_burst_spreads(server):
    preamble = tokens(1024)
    replies = server.generate([preamble + tokens(256) for _ in range(8)], 50)
    assert min(Counter(map(worker_of, replies))[rank] for rank in (0, 1)) >= 3


def test_samples_of_one_prompt_spread_and_their_next_turns_keep_the_cache(server):
    prompt = tokens(608)
    replies = server.generate([prompt] * 16, 50)
    assert min(Counter(map(worker_of, replies))[rank] for rank in (0, 1)) >= 6
    for reply in server.generate([prompt + tokens(80) for _ in replies]):
        assert reply["meta_info"]["cached_tokens"] == len(prompt)


def test_a_resident_stays_with_its_kv_and_a_new_session_goes_to_the_idle_worker(server):
    history = tokens(800)
    home = place(server, history)
    server.slow_steps(0.02)
    server.generate(tokens(50), 100, routed_dp_rank=home)
    for _ in range(3):
        server.submit("crowd", tokens(1500), 1000, routed_dp_rank=home)
    wait_until(lambda: server.router_view()["loads"][home] == 3, "the router knows")
    assert worker_of(server.generate(tokens(800))) == 1 - home
    wait_until(lambda: not server.router_view()["loads"][1 - home], "the router knows")
    server.submit("resident", history + tokens(8), 1000)
    wait_until(lambda: server.router_view()["loads"][home] == 4, "it has gone home")


@pytest.mark.parametrize(("headers", "stays"), [({"x-session-id": "a"}, True), ({}, False)])
def test_with_an_id_a_compacted_history_keeps_its_worker(server, headers, stays):
    home = worker_of(server.generate(tokens(2000), headers=headers))
    wait_until(lambda: server.router_view()["loads"] == [0, 0], "nothing is counted")
    assert (worker_of(server.generate(tokens(300), headers=headers)) == home) == stays


def test_an_eviction_reaches_the_router(server):
    server.generate(tokens(2000), routed_dp_rank=0)
    marks = wait_until(lambda: server.router_view()["marks"], "the session is indexed")
    # The host tier holds eight such prompts.
    for _ in range(14):
        server.generate(tokens(2000), routed_dp_rank=0)
    wait_until(lambda: 6 * marks <= server.router_view()["marks"] <= 9 * marks, "the rest are gone")


def test_load_returns_to_zero_after_errors_streams_and_disconnects(server):
    assert "exceeds" in server.stream(tokens(5000), 1).text
    assert "[DONE]" in server.stream(tokens(100), 5).text
    server.slow_steps(0.1)
    with server.stream(tokens(100), 3000):
        wait_until(lambda: sum(server.router_view()["loads"]) >= 1, "it is counted")
    wait_until(lambda: server.router_view()["loads"] == [0, 0], "nothing is counted")


def test_a_session_forced_onto_the_other_worker_restores_from_shared_storage(server):
    history = tokens(800)
    home = worker_of(server.generate(history))
    server.flush()
    prompt = history + tokens(8)

    moved = server.generate(prompt, 12, routed_dp_rank=1 - home)
    recomputed = server.generate(prompt, 12, routed_dp_rank=home, cache_salt="cold")

    assert (cached_by_tier(moved), cached_by_tier(recomputed)) == ({"storage": 800}, {})
    assert moved["output_ids"] == recomputed["output_ids"]


def test_a_replay_is_labelled_with_codas_routing(server):
    run = server.replay("--sessions", 4, "--max-rounds", 5, "--length-scale", 0.02)
    assert (run["routing"], run["workers"], run["completed"]) == ("coda", 2, 20)


def test_after_an_exception_in_the_router_requests_go_by_round_robin(server):
    prompt = tokens(600)
    with server.fault("break-decisions"):
        workers = {worker_of(server.generate(prompt)) for _ in range(2)}
    server.skip_time(60)

    assert workers == {0, 1}
    assert server.metric("coda_routing_decisions_total", reason="fault") == 2
    assert server.log.count("Coda's routing failed") == 1


@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not on the PATH")
def test_every_panel_and_alert_works_in_prometheus(server, tmp_path):
    panels = json.loads((EXAMPLES / "grafana.json").read_text())["panels"]
    targets = [target for panel in panels for target in panel["targets"]]
    with Prometheus(tmp_path, server.url, EXAMPLES / "alerts.yml") as prometheus:

        def answers(expression):
            ends_a_task = {"max_new_tokens": 3, "custom_params": {"coda_waits_on": "human"}}
            server.generate(tokens(50), sampling_params=ends_a_task | {"ignore_eos": True})
            filled = expression.replace("$__rate_interval", "1m").replace("$instance", ".*")
            return [series for series in prometheus.query(filled) if series["value"][1] != "NaN"]

        for target in targets:
            (series, *_) = wait_until(partial(answers, target["expr"]), target["expr"])
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series["metric"].keys()
            assert not prometheus.query(
                target["expr"].replace("$__rate_interval", "1m").replace("$instance", "another")
            )
        for rule in prometheus.rules():
            assert rule["health"] == "ok"
            # Without its threshold, so that it has to find its series.
            wait_until(partial(answers, rule["query"].rsplit(" ", 2)[0]), rule["name"])
        assert len(prometheus.rules()) == (EXAMPLES / "alerts.yml").read_text().count("- alert:")


def test_the_dashboard_shows_every_series(server):
    server.generate(tokens(50))
    real = {s.name for s in server.samples() if not s.name.endswith(("_sum", "_count"))}
    assert set(re.findall(r"coda_\w+", (EXAMPLES / "grafana.json").read_text())) == real


def test_switching_off_reaches_every_worker_and_the_router(server):
    server.post("/coda/settings", enabled=False)
    try:
        states = server.get("/server_info").json()["internal_states"]
        assert [state["coda"]["settings"]["enabled"] for state in states] == [False, False]
        prompt = tokens(600)
        wait_until(
            lambda: len({worker_of(server.generate(prompt)) for _ in range(2)}) == 2,
            "one session's requests go by round robin",
        )
    finally:
        server.post("/coda/settings", enabled=True)
