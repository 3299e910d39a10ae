"""Coda on one side alone, and the rarer cases of a decode server."""

import time

import pytest

from tests.support import plain
from tests.support.overload import CONTEXT, GENEROUS_TARGET
from tests.support.server import tokens, wait_until
from tests.support.split import Pair

CODA = "--schedule-policy", "coda"


def assert_it_serves(pair, side, plain_replies):
    assert plain.replies_of(pair) == plain_replies
    assert side.worker()["continuations"] == plain.CONTINUATIONS
    side.wait_until_empty()


def test_a_prefill_server_orders_by_cost_and_parks_nobody_who_holds_memory(
    tmp_path, tiny_model, plain_replies
):
    flags = *CODA, "--enable-hierarchical-cache"
    with Pair(tmp_path, tiny_model, flags, ("--max-total-tokens", 16_384)).ready() as pair:
        prefill = pair.prefill
        assert_it_serves(pair, prefill, plain_replies)
        history = tokens(200)
        for _ in range(40):
            history += tokens(1)
            pair.generate(history)
        prefill.slow_steps(1)
        first = pair.halves(tokens(3_584))
        wait_until(lambda: first[0].rid in prefill.start_times(), "it starts")
        dear, cheap = pair.halves(tokens(3_000)), pair.halves(tokens(1_000))
        wait_until(lambda: pair.decode_tokens_in_use() > 7_500, "all three hold memory")
        wait_until(lambda: not prefill.worker()["parked"], "none is parked", timeout_s=3)
        assert prefill.worker()["waiting"] == 2
        prefill.slow_steps(None)
        assert all(half.result().ok for half in (*first, *dear, *cheap))
        assert prefill.start_times()[cheap[0].rid] < prefill.start_times()[dear[0].rid]
        assert prefill.worker()["faults"] == {}


@pytest.mark.parametrize("prefill_flags", [(), CODA], ids=["stock prefill", "Coda's prefill"])
def test_a_decode_server_parks_a_long_task_and_its_death_leaves_nothing(
    tmp_path, tiny_model, plain_replies, prefill_flags
):
    flags = (
        *CODA,
        *GENEROUS_TARGET,
        "--max-running-requests",
        2,
        "--tp-size",
        1 + bool(prefill_flags),
    )
    with Pair(tmp_path, tiny_model, prefill_flags, flags).ready() as pair:
        decode = pair.decode
        assert_it_serves(pair, decode, plain_replies)
        history = tokens(CONTEXT)
        for _ in range(60):
            history += tokens(1)
            pair.generate(history)

        def overload(reply_tokens):
            decode.slow_steps(0.05)
            prompts = [tokens(CONTEXT) for _ in range(11)]
            replies = [pair.in_background(pair.generate, p, reply_tokens) for p in prompts]
            wait_until(lambda: decode.worker()["tracked_requests"] == 11, "the new tasks have come")
            history.extend(tokens(1))
            replies.append(pair.in_background(pair.generate, history[:], reply_tokens))
            wait_until(lambda: decode.worker()["parked"] == 1, "the long task is parked")
            return replies

        replies = overload(100)
        decode.slow_steps(None)
        assert all(len(reply.result()["output_ids"]) == 100 for reply in replies)
        assert decode.worker()["faults"] == {}

        # A stock prefill server would wait out its time-out.
        if prefill_flags:
            replies = overload(500)
            time.sleep(2)
            decode.__exit__()
            assert all(isinstance(reply.exception(), AssertionError) for reply in replies)
            pair.prefill.wait_until_empty()
