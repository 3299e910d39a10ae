"""Coda changes when a request runs, never what it returns."""

import pytest

from tests.support.server import tokens

pytestmark = [pytest.mark.admission, pytest.mark.smoke]


def complete(server, prompt, new_tokens=12):
    reply = server.generate(prompt, new_tokens, return_logprob=True)
    meta = reply["meta_info"]
    logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
    return reply["output_ids"], logprobs, meta["cached_tokens_details"] or {}


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    assert actual[1] == pytest.approx(expected[1], abs=1e-4)


def test_the_test_model_notices_a_change_far_back_in_its_context(fcfs):
    prompt = tokens(816, seed=1)
    changed = tokens(16, seed=2) + prompt[16:]
    assert complete(fcfs, changed)[1] != pytest.approx(complete(fcfs, prompt)[1], abs=1e-3)


@pytest.mark.parametrize("tier", ["device", "host", "storage"])
def test_output_after_a_hit_in_each_tier_equals_a_cold_run_under_fcfs(coda, fcfs, tier):
    history = tokens(800, seed=tier)
    coda.generate(history)
    if tier == "host":
        coda.push_off_device()
    elif tier == "storage":
        coda.flush()
        # Overwrites the rows that the flush freed, which would otherwise still be right.
        coda.push_off_device()

    prompt = history + tokens(16, seed=3)
    actual, expected = complete(coda, prompt), complete(fcfs, prompt)

    assert actual[2][tier] == 800
    assert not expected[2]
    assert_same(actual, expected)


def test_outputs_of_sessions_that_overflow_the_pool_equal_those_under_fcfs(coda, fcfs):
    def session(server, seed):
        context, turns = tokens(64, seed="preamble") + tokens(300 + 90 * seed, seed), []
        for turn in range(3):
            turns.append(complete(server, context))
            context += turns[-1][0] + tokens(40, seed=f"{seed} {turn}")
        return turns

    ahead = coda.worker()["admitted_ahead"]
    concurrent = [coda.in_background(session, coda, seed) for seed in reversed(range(10))]
    actual = [future.result() for future in reversed(concurrent)]

    for seed, turns in enumerate(actual):
        for turn, expected in zip(turns, session(fcfs, seed), strict=True):
            assert_same(turn, expected)
    assert coda.worker()["admitted_ahead"] > ahead
    assert any(turn[2].get("host") for turns in actual for turn in turns)
