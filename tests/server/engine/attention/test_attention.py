"""Cohorts, and the CPU back end, change no output of a real server."""

import pytest

from tests.support.server import Server, tokens

pytestmark = pytest.mark.slow

PROMPTS = [tokens(length, seed=length) for length in (900, 20, 300, 45, 700, 33, 150)]


@pytest.fixture(scope="module")
def servers(tmp_path_factory, tiny_model):
    def start(*flags):
        directory = tmp_path_factory.mktemp("attention")
        return Server(directory, tiny_model, "--schedule-policy", "coda", *flags)

    with (
        start("--coda-attention", "cohort") as cohort,
        start("--coda-attention", "off", "--attention-backend", "torch_native") as stock,
    ):
        yield cohort.ready(), stock.ready()


def complete(server):
    """Requests end one by one, so that the batch and its cut keep changing."""
    sampling = [
        {"max_new_tokens": 30 + 3 * index, "temperature": 0, "ignore_eos": True}
        for index in range(len(PROMPTS))
    ]
    body = {"input_ids": PROMPTS, "sampling_params": sampling, "return_logprob": True}
    replies = server.post("/generate", **body).json()
    logprobs = [e[0] for reply in replies for e in reply["meta_info"]["output_token_logprobs"]]
    return [reply["output_ids"] for reply in replies], logprobs


def feature(server):
    return server.get("/coda/status").json()["features"]["attention"]


def test_split_and_unsplit_steps_return_what_sglangs_own_attention_does(servers, coda):
    cohort, stock = servers
    expected_tokens, expected_logprobs = complete(stock)

    # The second round prefills on cached prefixes.
    for server in (cohort, cohort, coda):
        before = server.worker()["cohort_iterations"]
        actual_tokens, actual_logprobs = complete(server)
        assert actual_tokens == expected_tokens
        assert actual_logprobs == pytest.approx(expected_logprobs, abs=1e-4)
        splits = server.worker()["cohort_iterations"] - before
        assert splits >= 20 if server is cohort else splits == 0
    assert stock.worker()["cohort_iterations"] == 0


def test_status_says_which_path_is_on_or_why_none_is(servers, coda):
    cohort, stock = servers
    assert feature(cohort) == {
        "enabled": True,
        "reason": None,
        "paths": ["cohort"],
        "limitation": None,
    }
    assert "Coda attention is on" in cohort.log
    assert feature(stock)["reason"] == "--coda-attention is off"
    assert "needs a profile" in feature(coda)["reason"]
