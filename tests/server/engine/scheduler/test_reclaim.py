"""Whose KV a real cache evicts. The pool holds 4,096 tokens, and `fcfs` shows what LRU does."""

import pytest

from tests.support.server import POOL_TOKENS, cached_by_tier, tokens

pytestmark = pytest.mark.admission


def call(server, history, tool):
    """Sends a turn that waits on `tool`, under a name for which no other test teaches a time."""
    sampling = {"max_new_tokens": 2, "custom_params": {"coda_waits_on": f"reclaim-{tool}"}}
    prompt = history + tokens(1)
    server.post("/generate", input_ids=prompt, sampling_params=sampling)
    # The scheduler answers this a step later, when it has seen the end and backed up the KV.
    server.get("/server_info")
    return prompt


def teach_idle_times(server):
    for tool, seconds in (("fast", 60), ("slow", 900)):
        history = []
        for _ in range(8):
            history = call(server, history + tokens(32), tool)
            server.skip_time(seconds)
    server.flush()


def is_on_device(server, prompt):
    return cached_by_tier(server.generate(prompt + tokens(16))).keys() == {"device"}


@pytest.mark.parametrize(("policy", "is_kept"), [("coda", True), ("fcfs", False)])
def test_the_session_expected_back_first_is_kept_although_it_is_older(request, policy, is_kept):
    server = request.getfixturevalue(policy)
    teach_idle_times(server)
    fast = call(server, tokens(1500), "fast")
    call(server, tokens(1500), "slow")

    server.generate(tokens(1500))

    assert is_on_device(server, fast) == is_kept


@pytest.mark.smoke
def test_a_dead_branch_goes_before_an_older_idle_session(coda):
    teach_idle_times(coda)
    older = call(coda, tokens(1000), "slow")
    history = call(coda, tokens(1700), "fast")
    call(coda, history[:500] + tokens(50) + history[-500:], "fast")

    coda.generate(tokens(1200))

    assert is_on_device(coda, older)


def test_a_pool_full_of_abandoned_sessions_still_admits_a_request(coda):
    teach_idle_times(coda)
    for _ in range(8):
        call(coda, tokens(500), "fast")
    assert len(coda.generate(tokens(POOL_TOKENS - 100), 4)["output_ids"]) == 4
