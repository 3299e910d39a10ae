"""A real server of two tensor-parallel ranks, whose clocks differ. The last test stops it."""

from itertools import cycle

import pytest

from tests.support import probe
from tests.support.server import ALL_TIERS, Server, tokens, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.admission]

ADMIN = {"Authorization": "Bearer admin"}
REPLAY = "--sessions", 12, "--max-rounds", 5, "--length-scale", 0.01


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    flags = ["--tp-size", 2, *ALL_TIERS, "--schedule-policy", "coda"]
    flags += ["--coda-tau-ms", 100, "--coda-max-wait-ms", 400, "--enable-metrics"]
    flags += ["--admin-api-key", "admin"]
    # On the fast clock, a rank would give up waiting for the other to compile a kernel.
    env = {probe.SKEW_VARIABLE: "1", "TORCHDYNAMO_DISABLE": "1"}
    with Server(tmp_path_factory.mktemp("ranks"), tiny_model, *flags, env=env) as server:
        server.ready().post(
            "/set_internal_state", ADMIN, server_args={"pp_max_micro_batch_size": 2}
        )
        yield server


def is_ordering(server):
    return server.status()["features"]["admission"]["enabled"]


def let_the_cheapest_go_ahead(server):
    before = server.worker()["admitted_ahead"]

    def has_gone_ahead():
        server.generate([tokens(1200), tokens(1200), tokens(20)])
        return server.worker()["admitted_ahead"] > before

    wait_until(has_gone_ahead, "one passes an older request")


def test_they_finish_a_replay_alike_while_the_settings_change(server):
    assert server.ask("/coda/settings", enabled=False).status_code == 401
    switches = cycle([False, True, True, True])
    replay = server.in_background(server.replay, *REPLAY)
    # One rank alone reports, and SGLang drops a probe from the queue with no word to Coda.
    while not replay.done():
        assert all(server.get(route).ok for route in ("/health_generate", "/metrics"))
        server.post("/coda/settings", ADMIN, enabled=next(switches))
    server.post("/coda/settings", ADMIN, enabled=True)
    let_the_cheapest_go_ahead(server)
    worker = server.worker()

    assert (replay.result()["completed"], worker["faults"]) == (60, {})
    assert server.prefills(rank=0) == server.prefills(rank=1)
    # Both branches of equation 4 ran, so a rank on its own clock would have disagreed.
    assert 0 < worker["admitted_overdue"] < worker["admitted"]


def test_both_let_in_and_refuse_on_the_same_step(server):
    server.post("/slow_down", ADMIN, forward_sleep_time=0.05)
    seated = [server.start("seated", tokens(50), 1500) for _ in range(2)]
    older = server.submit("older", tokens(50))
    # This is too short to look up in storage, so it is never passed during a lookup.
    chosen = server.submit("chosen", tokens(200), headers={"x-session-id": "mine"})
    assert server.get("/coda/queue").status_code == 401
    assert server.get("/coda/sessions/mine").json()["ahead"] == 1
    server.post("/coda/queue", ADMIN, admit="mine")
    impatient = {"x-coda-max-expected-wait-s": "0.1"}
    assert server.ask("/generate", impatient, input_ids=tokens(50)).status_code == 503

    for request in seated:
        server.post("/abort_request", ADMIN, rid=request.rid)
    server.post("/slow_down", ADMIN, forward_sleep_time=None)
    assert older.result() and chosen.result()
    assert server.start_order(older, chosen) == ["chosen", "older"]
    assert server.prefills(rank=0) == server.prefills(rank=1)
    assert (server.worker()["faults"], server.log.count("An operator let in")) == ({}, 1)


@pytest.mark.parametrize(
    "fault",
    ["break-second-ranks-decisions", "break-second-ranks-ledger", "reverse-second-ranks-order"],
)
def test_after_a_fault_on_one_rank_under_load_both_fall_back_and_return(server, fault):
    def converse():
        # Together these outgrow the pool, so the ranks must also evict alike.
        history = tokens(500)
        for _ in range(8):
            history += server.generate(history, 4)["output_ids"] + tokens(40)
        return len(history)

    before = server.worker()
    sessions = [server.in_background(converse) for _ in range(10)]
    wait_until(lambda: server.worker()["admitted"] > before["admitted"] + 12, "it is busy")
    with server.fault(fault):
        wait_until(lambda: not is_ordering(server), "both fall back")
    server.skip_time(60)
    assert is_ordering(server) and not all(session.done() for session in sessions)

    assert [session.result() for session in sessions] == [500 + 8 * 44] * 10
    let_the_cheapest_go_ahead(server)
    worker = server.worker()
    assert worker["faults"] == {"admission": before["faults"].get("admission", 0) + 1}
    assert worker["last_faults"] == {"admission": "RanksDisagree"}
    assert server.prefills(rank=0) == server.prefills(rank=1)


def test_a_fault_on_one_rank_after_they_have_agreed_stops_the_server(server):
    with server.fault("break-second-ranks-actions"):
        request = server.in_background(server.generate, tokens(50))
        assert server.exit_code() != 0
    assert request.exception(timeout=60)
    assert "Coda's admission failed, and this server cannot go on" in server.log
