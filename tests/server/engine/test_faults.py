"""Whatever goes wrong, no request is lost or hangs, and nothing is kept for it afterwards."""

import shutil
import uuid

import pytest

from tests.support.server import IS_OLD, POOL_TOKENS, cached_by_tier, tokens, wait_until

pytestmark = pytest.mark.admission


@pytest.fixture
def server(coda):
    faults = coda.worker()["faults"]
    yield coda
    coda.slow_steps(None)
    coda.wait_until_empty()
    assert len(coda.generate(tokens(POOL_TOKENS - 100), 2)["output_ids"]) == 2
    assert coda.worker()["faults"] == faults


def waiting(server, open_stream):
    server.limit_running(1)
    server.start("blocker", tokens(50), 3000)
    open_stream(tokens(100))
    wait_until(lambda: server.worker()["waiting"], "it is queued")


def restoring(server, open_stream):
    prompt = tokens(800)
    server.generate(prompt)
    server.flush()
    (server.directory / "store-is-held").unlink(missing_ok=True)
    (server.directory / "hold-store").touch()
    open_stream(prompt + tokens(16))
    wait_until((server.directory / "store-is-held").exists, "it is loading")


def mid_chunk(server, open_stream):
    server.slow_steps(1.0)
    open_stream(tokens(3700))
    wait_until(server.prefills, "its first chunk has started")


def decoding(server, open_stream):
    open_stream(tokens(100))
    wait_until(lambda: server.worker()["running"], "it runs")


@pytest.mark.parametrize("how", ["abort", "disconnect"])
@pytest.mark.parametrize("reach", [waiting, restoring, mid_chunk, decoding])
def test_a_request_can_be_given_up_in_any_state(server, reach, how):
    # SGLang aborts a stream's rid again two seconds after it ends, so no two cases share one.
    streams, rid = [], uuid.uuid4().hex
    server.slow_steps(0.5)
    reach(server, lambda prompt: streams.append(server.stream(prompt, 190, rid=rid)))
    if how == "abort":
        server.post("/abort_request", rid=rid)
        assert "abort" in streams[0].text.lower()
    streams[0].close()

    others = reach is waiting
    wait_until(lambda: server.worker()["tracked_requests"] == others, "it is forgotten")
    (server.directory / "hold-store").unlink(missing_ok=True)
    server.post("/abort_request", abort_all=True)


def test_requests_that_are_retracted_for_memory_all_finish(server):
    before = server.worker()["readmitted"]
    # SGLang plans around an exact length under ignore_eos, and would not overcommit.
    sampling = {"max_new_tokens": 480, "min_new_tokens": 480, "temperature": 0}
    prompts = [tokens(32) for _ in range(10)]
    replies = server.post("/generate", input_ids=prompts, sampling_params=sampling).json()

    assert [len(reply["output_ids"]) for reply in replies] == [480] * 10
    assert server.worker()["readmitted"] > before


def test_a_flush_between_rounds_changes_no_output(server):
    history = tokens(300)
    history += server.generate(history, 8)["output_ids"] + tokens(20)
    warm = server.generate(history, 8)
    server.flush()
    assert server.generate(history, 8)["output_ids"] == warm["output_ids"]


@pytest.mark.parametrize("damage", ["deleted while loading", "unwritable"])
def test_a_damaged_store_costs_a_prefill_and_nothing_more(server, damage):
    store, prompt = server.directory / "store", tokens(800)
    try:
        if damage == "unwritable":
            # Permissions would not stop root. A file in the folder's place stops anyone.
            shutil.rmtree(store)
            store.touch()
        expected = server.generate(prompt, 8)["output_ids"]
        server.flush()
        (server.directory / "store-is-held").unlink(missing_ok=True)
        with server.fault("hold-store"):
            again = server.submit("again", prompt, 8)
            if damage != "unwritable":
                wait_until((server.directory / "store-is-held").exists, "it is loading")
                shutil.rmtree(store)
        assert (again.result()["output_ids"], cached_by_tier(again.result())) == (expected, {})
    finally:
        if store.is_file():
            store.unlink()
        store.mkdir(exist_ok=True)


def test_several_samples_a_batch_and_a_single_token_are_served(server):
    sampling = {"n": 3, "max_new_tokens": 4, "ignore_eos": True, "temperature": 0}
    samples = server.post("/generate", input_ids=tokens(100), sampling_params=sampling).json()
    batch = server.generate([tokens(1), tokens(700), tokens(30)], 4)
    assert [len(reply["output_ids"]) for reply in (*samples, *batch)] == [4] * 6


def test_a_prompt_longer_than_the_pool_is_refused(server):
    with pytest.raises(AssertionError, match="exceeds the maximum"):
        server.generate(tokens(POOL_TOKENS + 1))


@pytest.mark.skipif(IS_OLD, reason="SGLang 0.5 serves it")
def test_a_request_that_sglang_would_queue_for_ever_is_refused(server):
    with pytest.raises(AssertionError, match="exceed the KV pool of 4096"):
        server.generate(tokens(3900), 190)


def test_sessions_never_match_across_salts(server):
    history, before = tokens(320), server.worker()["continuations"]
    server.generate(history, cache_salt="ours")

    theirs = server.generate(history + tokens(16), cache_salt="theirs")
    assert (cached_by_tier(theirs), server.worker()["continuations"]) == ({}, before)
    ours = server.generate(history + tokens(16), cache_salt="ours")
    assert (cached_by_tier(ours), server.worker()["continuations"]) == ({"device": 320}, before + 1)


def test_after_an_exception_in_a_decision_serving_goes_on_in_stock_order(coda):
    def start_order():
        warm = tokens(1000)
        coda.generate(warm)
        coda.limit_running(1)
        coda.slow_steps(0.02)
        blocker = coda.start("blocker", tokens(50), 2000)
        requests = coda.submit("cold", tokens(1000)), coda.submit("warm", warm + tokens(8))
        coda.abort(blocker)
        assert all(request.result()["output_ids"] for request in requests)
        return coda.start_order(*requests)

    with coda.fault("break-decisions"):
        assert start_order() == ["cold", "warm"]
        status = coda.get("/coda/status").json()
        assert "a decision failed" in status["features"]["admission"]["reason"]
        assert status["workers"][0]["last_faults"] == {"admission": "ZeroDivisionError"}
        coda.skip_time(60)
        coda.generate(tokens(50))

    coda.injected_faults["admission"] = coda.injected_faults.get("admission", 0) + 2
    assert coda.worker()["faults"] == coda.injected_faults
    assert coda.log.count("Coda's admission failed") == 1
    coda.skip_time(60)
    assert start_order() == ["warm", "cold"]
    coda.wait_until_empty()


@pytest.mark.smoke
def test_coda_takes_over_again_from_requests_that_started_without_it(coda):
    with coda.fault("break-decisions"):
        coda.generate(tokens(50))
    coda.injected_faults["admission"] = coda.injected_faults.get("admission", 0) + 1
    coda.limit_running(2)
    reply = coda.start("reply", tokens(50), 1000)
    coda.slow_steps(0.3)
    half_done = coda.start("half_done", tokens(2500), 30)
    queued = coda.submit("queued", tokens(100))
    assert not coda.status()["features"]["admission"]["enabled"]

    coda.skip_time(60)
    status = coda.status()
    assert status["features"]["admission"]["enabled"]
    assert status["workers"][0]["tracked_requests"] == 3
    assert status["workers"][0]["oldest_wait_ms"] >= 60_000
    coda.slow_steps(0.02)
    assert half_done.result()["output_ids"] and queued.result()["output_ids"]
    assert not reply.done()
    assert coda.worker()["faults"] == coda.injected_faults
    coda.abort(reply)
    coda.wait_until_empty()
