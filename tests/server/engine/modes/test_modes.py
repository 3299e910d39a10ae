"""Speculation, images, hybrid caches, attention groups and LoRA, alone and together.

Each mode's server is started once, for all of its tests. A worker runs two requests at a time.
"""

import contextlib
from pathlib import Path

import pytest

from tests.support import mode_models
from tests.support.live_settings import each_live_setting
from tests.support.mode_models import IMAGE, image
from tests.support.overload import GENEROUS_TARGET, engage, park
from tests.support.server import Server, cached_by_tier, tokens, wait_until

pytestmark = pytest.mark.slow

TRACE = Path(__file__).parents[5] / "shared/traces/claude-code/rounds.csv.gz"
CHAIN = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
ADAPTERS = "--lora-paths a={a} b={b}"
HOST_TIER = "--enable-hierarchical-cache --page-size 16"
# The model, and the flags.
MODES = {
    "everything": (
        "hybrid",
        f"--speculative-algorithm NEXTN {CHAIN} --speculative-draft-load-format dummy {HOST_TIER} "
        "--tp 2 --attn-dp-size 2 --max-running-requests 4 --max-mamba-cache-size 64",
    ),
    "hybrid": (
        "hybrid",
        "--max-mamba-cache-size 15 --chunked-prefill-size -1 --mem-fraction-static 0.5",
    ),
    "images": ("vision", "--dp-size 2"),
    "eagle": (
        "llama",
        f"--speculative-algorithm EAGLE {CHAIN} --speculative-draft-model {{draft}}",
    ),
    "ngram": ("llama", "--speculative-algorithm NGRAM --speculative-num-draft-tokens 4"),
    "lora": ("adapted", f"--dp-size 2 {ADAPTERS} --max-loras-per-batch 1"),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("models")
    return {
        "llama": tiny_model,
        "adapted": tiny_model,
        "hybrid": mode_models.write_qwen3_5(folder / "hybrid"),
        "vision": mode_models.write_qwen2_5_vl(folder / "vision"),
        "draft": mode_models.write_eagle_draft(folder / "draft", tiny_model),
        "a": mode_models.write_adapter(folder / "a", seed=1),
        "b": mode_models.write_adapter(folder / "b", seed=2),
    }


@pytest.fixture(scope="module")
def stock(request, tmp_path_factory, files):
    """For each model, a server with `fcfs`, one rank and no speculation."""
    started = {}
    with contextlib.ExitStack() as servers:

        def server_of(model):
            if model == "llama":
                return request.getfixturevalue("_servers")["fcfs"]
            if model not in started:
                flags = ADAPTERS.format(**files).split() if model == "adapted" else []
                flags += ["--max-mamba-cache-size", 40] if model == "hybrid" else []
                server = Server(tmp_path_factory.mktemp(model), files[model], *flags)
                started[model] = servers.enter_context(server)
            return started[model]

        yield server_of


def cases(modes):
    """CI leaves out the modes that its `everything` server repeats."""
    repeats = "hybrid", "eagle", "ngram"
    return [pytest.param(m, marks=pytest.mark.thorough if m in repeats else ()) for m in modes]


@pytest.fixture(scope="module", params=cases(MODES))
def _mode(request, tmp_path_factory, files, stock):
    model, flags = MODES[request.param]
    common = ["--schedule-policy", "coda", "--max-running-requests", 2, "--enable-metrics"]
    flags = [*common, *GENEROUS_TARGET, *flags.format(**files).split()]
    with Server(tmp_path_factory.mktemp(request.param), files[model], *flags) as server:
        server.model, server.stock = model, stock(model).ready()
        yield server.ready()
        assert not any(worker["faults"] for worker in server.status()["workers"])


@pytest.fixture
def server(_mode):
    _mode.reset()
    return _mode


def only(*modes):
    return pytest.mark.parametrize("_mode", cases(modes), indirect=True)


def reclaims(server):
    return sum(sum(worker["reclaims"].values()) for worker in server.status()["workers"])


def converse(server, seed, model):
    """Three turns. Where the model sees, each of the later two brings an image."""
    text, images, replies = " ".join(f"t{token}" for token in tokens(300, seed)), [], []
    options = {"lora_path": "ab"[seed % 2]} if model == "adapted" else {}
    for turn in range(3):
        sampling = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}
        body = {"text": text, "image_data": images or None, "sampling_params": sampling}
        replies.append(server.post("/generate", **body, **options).json())
        more = [*replies[-1]["output_ids"], *tokens(100, f"{seed} {turn}")]
        text += "".join(f" t{token}" for token in more)
        if model in ("hybrid", "vision"):
            text, images = f"{text} {IMAGE} t20", [*images, image(10 * seed + turn)]
    return replies


def test_sessions_keep_their_outputs_identity_cache_and_worker(server):
    before, reclaimed = server.total("continuations"), reclaims(server)
    sessions = [server.in_background(converse, server, seed, server.model) for seed in range(3)]
    for seed, session in enumerate(sessions):
        ours, theirs = session.result(), converse(server.stock, seed, server.model)
        assert [turn["output_ids"] for turn in ours] == [turn["output_ids"] for turn in theirs]
        first, second, third = (turn["meta_info"] for turn in ours)
        assert first.get("dp_rank") == second.get("dp_rank") == third.get("dp_rank")
        # A hybrid's states lie 64 tokens apart.
        assert third["cached_tokens"] > second["prompt_tokens"] - 64

    # Reclaims are counted when the order is next made.
    server.skip_time(10)
    assert (server.total("continuations"), reclaims(server)) == (before + 6, reclaimed)
    features = server.status()["features"]
    assert all(features[name]["enabled"] for name in ("admission", "reclaim", "overload"))


def test_it_parks_under_overload_and_releases(server):
    running = engage(server, routed_dp_rank=0)
    (parked,) = park(server, ("parked", tokens(400)), routed_dp_rank=0)
    wait_until(lambda: server.worker()["parked"] == 1, "it is parked")
    for request in running:
        server.abort(request)
    assert parked.result()["output_ids"]
    wait_until(lambda: server.skip_time(900) or not server.worker()["overloaded"], "it lets go")


@pytest.mark.thorough
def test_it_serves_under_every_live_setting(server):
    for _ in each_live_setting(server):
        assert len(server.generate([tokens(100) for _ in range(5)], 2)) == 5


@only("everything")
def test_each_attention_group_is_a_worker(server):
    for rank in (0, 1):
        server.generate(tokens(50), routed_dp_rank=rank)
    server.skip_time(2)
    status = server.status()
    assert status["features"]["routing"]["enabled"]
    assert [worker["dp_rank"] for worker in status["workers"]] == [0, 1]
    for rank in "01":
        wait_until(lambda r=rank: server.metric("coda_admitted_total", dp_rank=r), "it is counted")


@only("everything")
def test_a_hybrids_session_comes_back_from_the_host_tier(server):
    history = tokens(320)
    server.generate(history, routed_dp_rank=0)
    for _ in range(2):
        server.generate(tokens(2000), routed_dp_rank=0)
    prompt = history + tokens(20)
    reply = server.generate(prompt, 4)
    assert (cached_by_tier(reply), reply["meta_info"]["dp_rank"]) == ({"host": 320}, 0)
    assert reply["output_ids"] == server.stock.generate(prompt, 4)["output_ids"]


@only("everything")
@pytest.mark.skipif(not TRACE.exists(), reason="the Claude Code trace is not beside the project")
@pytest.mark.thorough
def test_real_sessions_are_replayed(server):
    options = "--sessions", 8, "--max-rounds", 10, "--length-scale", 0.01
    run = server.replay("--trace", TRACE, *options)
    assert (run["completed"], run["workers"]) == (80, 2)


@only("hybrid")
def test_start_up_names_the_flag_that_saves_more_states(server):
    assert "Add --hybrid-cache-checkpoints-level 3" in server.log


@only("hybrid")
def test_a_lost_state_is_a_reclaim_though_the_token_pool_has_room(server):
    before, prompts = reclaims(server), [tokens(100) for _ in range(20)]
    for prompt in prompts:
        server.generate(prompt)
    server.skip_time(10)
    counted = reclaims(server) - before
    # Newest first, so that asking loses no state that was still there.
    hits = [cached_by_tier(server.generate(prompt, 0)) for prompt in reversed(prompts)]
    assert 0 < counted <= hits.count({})


@only("hybrid")
@pytest.mark.parametrize(("repeated", "rewritten", "no_state"), [(600, 0, 24), (560, 40, 560)])
def test_kv_with_no_state_to_go_on_from_is_counted_apart(server, repeated, rewritten, no_state):
    """The only saved state is at token 576."""
    history = tokens(600)
    server.generate(history, 8)
    lost = server.generate(history[:repeated] + tokens(90))["meta_info"]["coda"]["lost_tokens"]
    assert lost == {"evicted": 0, "rewritten": rewritten, "no_state": no_state}


@only("hybrid")
def test_a_prefill_that_is_cut_at_a_fork_is_no_fault_without_chunks(server):
    preamble = tokens(256)
    server.generate(preamble + tokens(200))
    replies = server.generate([preamble + tokens(200) for _ in range(6)], 2)
    assert [len(reply["output_ids"]) for reply in replies] == [2] * 6
    assert any(0 < count < 456 for batch in server.prefills() for count in batch.values())
    assert not server.worker()["faults"]


@only("ngram")
def test_the_time_of_a_token_follows_the_acceptance(server):
    prompt = tokens(100)
    for _ in range(4):
        server.generate(prompt, 100)
    assert server.worker()["tokens_per_step"] > 2


@only("lora")
def test_an_adapter_is_part_of_a_sessions_namespace(server):
    history, before = tokens(320), server.total("continuations")
    server.generate(history, 4, lora_path="a")
    other = server.generate(history + tokens(16), 4, lora_path="b")
    assert (cached_by_tier(other), server.total("continuations")) == ({}, before)


@only("lora")
def test_an_adapter_that_has_no_place_is_not_starved(server):
    server.slow_steps(0.05)
    blocker = server.start("blocker", tokens(50), 2000, lora_path="a", routed_dp_rank=0)
    other = server.submit("other", tokens(400), lora_path="b", routed_dp_rank=0)
    server.skip_time(30)
    younger = server.submit("younger", tokens(400), lora_path="a", routed_dp_rank=0)
    server.skip_time(1)
    server.abort(blocker)
    assert other.result() and younger.result()
    assert server.start_order(other, younger) == ["other", "younger"]
