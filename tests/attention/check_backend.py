"""The registered back ends under SGLang's own model, pools, and eager and graph runners."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.model_executor.forward_mode import ForwardMode

from coda_sglang.attention.cost import (
    ANY_SHAPE,
    AttentionCosts,
    Domain,
    DurationModel,
    DurationWeights,
)
from coda_sglang.engine.attention import limits, registry
from coda_sglang.engine.attention.selector import Selector
from coda_sglang.lab.rig.attention import (
    AttentionProbe,
    ScriptedPlanner,
    keep_captured_metadata,
)
from coda_sglang.lab.rig.driver import fill_with_noise
from coda_sglang.lab.rig.stopwatch import Stopwatch
from tests.attention.no_gpu import CompiledModule
from tests.attention.rig import GRAPH_SIZES, HEADS, KV_HEADS, LAYERS, SIZE, Rig, prepared
from tests.support.runner import build_scheduler, make_batch


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    scheduler = build_scheduler(
        tmp_path_factory.mktemp("model"),
        heads=HEADS,
        kv_heads=KV_HEADS,
        head_size=SIZE,
        layers=LAYERS,
        context=512,
        dtype="float16",
        schedule_policy="coda",
        max_total_tokens=2048,
        max_running_requests=12,
    )
    return prepared(scheduler)


@pytest.fixture
def rig(scheduler, monkeypatch):
    with Rig(scheduler, monkeypatch).running() as rig:
        yield rig


MIXED = [90, 3, 200, 17, 40, 5, 150]
UNIFORM = [30, 31, 32, 33, 34]


@pytest.mark.parametrize("prefill", ["flashinfer", "triton"])
def test_eager_cohorts_alternate_with_sglangs_one_launch(rig, prefill):
    rig.start("flashinfer", "cohort", prefill=prefill)
    assert rig.decode(MIXED) == [[3, 5, 17, 40], [90, 150, 200]]
    assert rig.decode(UNIFORM) == [UNIFORM]
    assert rig.decode([60, 2, 1, 70]) == [[1, 2], [60, 70]]
    assert rig.iterations() == (2, 0)
    assert rig.feature() == {
        "enabled": True,
        "reason": None,
        "paths": ["cohort"],
        "limitation": None,
    }


def test_cohort_graphs_replay_with_padding_and_a_changing_cut(rig):
    rig.start("flashinfer", "cohort")
    variants = {(size, label) for size in (4, 8) for label in ("single", "cohort")}
    assert rig.capture() == {(2, None)} | variants

    for lengths, launches, graph in [
        (MIXED, [[3, 5, 17, 40], [90, 150, 200]], (8, "cohort")),
        ([9, 99, 9, 98, 97, 9, 96, 95], [[9] * 3, [95, 96, 97, 98, 99]], (8, "cohort")),
        ([7, 300], [[7, 300]], (2, None)),
        (UNIFORM, [[*UNIFORM, 1, 1, 1]], (8, "single")),
        ([60, 2, 1, 70], [[1, 2], [60, 70]], (4, "cohort")),
        ([50, 1, 2, 3, 60], [[1, 2, 3], [50, 60]], (8, "cohort")),
    ]:
        assert rig.decode(lengths, replay=True) == launches
        assert rig.replayed == graph
        # A batch too large for any graph runs in between.
        assert len(rig.decode([4] * 5 + [20] * 5)) == 2
    assert rig.iterations() == (4 + 6, 0)

    rig.capture()
    assert len(rig.decode(MIXED, replay=True)) == 2
    rig.start("flashinfer", "off")
    assert rig.capture() == {(size, None) for size in GRAPH_SIZES}


@pytest.mark.parametrize("backend", ["flashinfer", "triton"])
def test_the_balanced_kernel_takes_over_decode(rig, backend):
    built = rig.start(backend, "balanced")
    built.decode_attention_fwd = None
    assert rig.decode([70, 1, 130]) == []
    assert rig.capture() == {(size, "balanced") for size in GRAPH_SIZES}
    for lengths in ([200, 2, 65], [9]):
        assert rig.decode(lengths, replay=True) == []
    assert rig.iterations() == (0, 3)


def test_triton_keeps_its_own_kernel_for_an_option_that_ours_lacks(rig):
    backend = rig.start("triton", "balanced")
    batch, _ = make_batch(rig.runner, [5, 9])
    backend.init_forward_metadata(batch)
    q, kv = torch.randn(2, HEADS * SIZE).half(), torch.randn(2, KV_HEADS, SIZE).half()
    plain = backend.forward(q, kv, kv, rig.layers[0], batch, sinks=None)
    sunk = backend.forward(q, kv, kv, rig.layers[0], batch, sinks=torch.full([HEADS], 30.0))
    assert sunk.abs().max() < 1e-3 < plain.abs().max()


def test_other_batches_than_decode_are_left_to_sglang(rig):
    backend = rig.start("flashinfer", "cohort")
    rig.capture()
    batch, _ = make_batch(rig.runner, MIXED, [2] * len(MIXED))
    base = type(backend).__bases__[-1]
    for method in ("init_forward_metadata", "init_forward_metadata_out_graph"):
        with patch.object(base, method) as stock:
            getattr(backend, method)(batch)
        stock.assert_called_once()
    assert rig.iterations() == (0, 0)


def test_auto_picks_a_graph_for_each_step_and_only_where_one_can_win(rig):
    padded = DurationModel(DurationWeights(padded=1.0), ANY_SHAPE)
    flat = DurationModel(DurationWeights(constant=1.0), Domain((5, 8), (1, 10**4), (250, 500)))
    rig.start("flashinfer", "auto", AttentionCosts(padded, padded, None, flat, 5))
    labels = "single", "cohort", "balanced"
    assert rig.capture() == {(2, None), (4, None)} | {(8, label) for label in labels}
    for lengths, graph in [
        (MIXED, (8, "cohort")),
        ([260, 2, 3, 4, 5], (8, "balanced")),
        ([60, 2, 1, 70], (4, None)),
        (UNIFORM, (8, "single")),
    ]:
        rig.decode(lengths, replay=True)
        assert rig.replayed == graph
    assert rig.iterations() == (1, 1)


def assert_falls_back(rig, reason, backend="flashinfer", mode="cohort"):
    started = type(rig.start(backend, mode))
    if backend == "torch_native":
        # The CPU platform wraps SGLang's loops, to give a sliding-window layer its own slots.
        assert started.__name__ == "StockLoops"
    else:
        assert started.__module__.startswith("sglang.")
    assert not rig.feature()["enabled"]
    assert reason in rig.feature()["reason"]


@pytest.mark.parametrize(
    ("backend", "mode", "reason"),
    [
        ("flashinfer", "off", "--coda-attention is off"),
        ("flashinfer", "auto", "needs a profile"),
        ("triton", "cohort", "--triton-attention-num-kv-splits"),
    ],
)
def test_status_says_why_a_mode_is_off(rig, backend, mode, reason):
    assert_falls_back(rig, reason, backend, mode)


def test_the_cpu_back_end_is_the_default_unless_torch_native_is_named(rig):
    assert type(rig.start("torch_native", "balanced")).__name__ == "CodaCpuBackend"
    assert "needs a GPU" in rig.feature()["reason"]
    rig.decode(MIXED)
    with patch.object(rig.layers[0], "sliding_window_size", 64):
        assert_falls_back(rig, "sliding-window", "torch_native")
    rig.monkeypatch.setitem(rig.runner.server_args._raw_input, "attention_backend", "torch_native")
    assert_falls_back(rig, "SGLang's own loop", "torch_native")


def test_auto_says_when_its_profile_or_back_end_has_no_path(rig):
    rig.start("flashinfer", "auto", AttentionCosts(DurationModel(DurationWeights(1.0), ANY_SHAPE)))
    assert "the profile has no gain" in rig.feature()["reason"]
    rig.monkeypatch.setattr(rig.layers[0], "logit_cap", 30.0)
    assert_falls_back(rig, "capped", mode="auto")


@pytest.mark.parametrize(
    ("name", "fact"),
    [("fa3", "already balances"), ("trtllm_mla", "no switch"), ("aiter", "Coda extends")],
)
def test_status_says_what_is_true_of_another_back_end_and_advises_no_other(rig, name, fact):
    vars(rig.runner).pop("coda_attention", None)
    rig.runner.decode_attention_backend_str = name
    assert fact in rig.feature()["reason"] and "flashinfer" not in rig.feature()["reason"]


@pytest.mark.parametrize(("mode", "splits"), [("cohort", 2), ("auto", 1)])
def test_on_trtllm_mha_cohorts_are_sglangs_split(rig, mode, splits):
    variable = envs.SGLANG_TRTLLM_MHA_DECODE_SEQ_LEN_SPLITS
    rig.runner.server_args._coda["attention"] = mode
    rig.runner.decode_attention_backend_str = "trtllm_mha"
    # The real back end needs a Blackwell GPU. It reads the variable as it is built.
    factory = ATTENTION_BACKENDS["trtllm_mha"]._replace(stock=lambda _: variable.get())
    with patch.dict(os.environ):
        assert factory(rig.runner) == splits
    for requests in (1, 2, 5):
        batch = SimpleNamespace(forward_mode=ForwardMode.DECODE, reqs=[None] * requests)
        rig.runner.coda_attention.observe(batch)
    told = rig.feature()["limitation"] or rig.feature()["reason"]
    assert "own split by length" in told
    assert (rig.feature()["enabled"], rig.iterations()[0]) == (splits > 1, 2 * (splits > 1))


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("sliding_window_size", 64, "sliding-window"),
        ("is_cross_attention", True, "not causal"),
        ("logit_cap", 30.0, "capped"),
        ("scaling", 1.0, "heads differ"),
    ],
)
def test_one_unusual_layer_leaves_the_model_to_sglang(rig, attribute, value, reason):
    rig.monkeypatch.setattr(rig.layers[1], attribute, value)
    assert_falls_back(rig, reason)


def test_unsupported_server_modes_are_named(rig):
    from sglang.srt.runtime_context import get_exec
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    def reason(name):
        return registry._obstacles("flashinfer", rig.runner)[name]

    two_groups = SimpleNamespace(attn_dp_size=2, attn_dcp_size=1, attn_cp_size=1)
    assert reason("cohort") is reason("balanced") is None
    for change, expected in [
        (patch.object(rig.runner, "use_mla_backend", True), "MLA"),
        (patch.object(rig.runner, "spec_algorithm", SpeculativeAlgorithm.EAGLE), "speculative"),
        (get_exec().deterministic.override(enable_deterministic_inference=True), "deterministic"),
        (patch.object(rig.runner, "kv_cache_dtype", torch.uint8), "other than to FP8"),
        (patch.object(limits, "get_parallel", lambda: two_groups), "attention data parallelism"),
        (envs.SGLANG_ENABLE_BEAM_SHARED_CONTEXT_ATTENTION.override(True), "BEAM"),
        (patch("sglang.__version__", "0.5.23"), "SGLang 1.0"),
    ]:
        with change:
            assert expected in reason("cohort") == reason("balanced")


@pytest.fixture
def calibrating(rig, monkeypatch):
    monkeypatch.setattr(Selector, "planner_class", ScriptedPlanner)
    rig.start("flashinfer", "auto")
    fill_with_noise(rig.runner)
    return rig


def probe_of(rig, lengths):
    return AttentionProbe(rig.runner, make_batch(rig.runner, lengths)[0], Stopwatch("cpu"))


def test_calibration_runs_each_path_and_notices_a_wrong_one(calibrating, monkeypatch):
    probe = probe_of(calibrating, [9, 3, 20, 5])
    with torch.no_grad():
        CompiledModule.launches.clear()
        first, second = probe.time_paths([2], ["cohort"], runs=1)
        assert list(first) == list(reversed(second)) == ["single", "2"]
        assert {(9, 3, 20, 5), (3, 5), (9, 20)} == set(map(tuple, CompiledModule.launches))
        monkeypatch.setattr(
            "coda_sglang.engine.attention.flashinfer_backend.balanced_decode",
            lambda query, *_, **__: torch.full_like(query, torch.nan),
        )
        distances = probe.disagreement(cut=2)
    assert distances["cohort"] < 0.01 and distances["balanced"] == 1


def test_calibration_times_the_padded_launches_that_a_graph_replays(calibrating, monkeypatch):
    keep_captured_metadata()
    calibrating.capture()
    monkeypatch.setattr(calibrating.runner, "decode_cuda_graph_runner", calibrating.graph_runner)
    monkeypatch.delattr(calibrating.runner.attn_backend, "_eager_cohorts")
    CompiledModule.launches.clear()
    with torch.no_grad():
        probe_of(calibrating, [9, 3, 20, 5, 30]).time_paths([2], ["cohort"], runs=1)
    launches = set(map(tuple, CompiledModule.launches))
    assert launches == {(9, 3, 20, 5, 30, 1, 1, 1), (3, 5), (9, 20, 30)}


def test_calibration_passes_a_right_path_on_a_model_that_magnifies_rounding(calibrating):
    norm, lengths = calibrating.runner.model.model.norm, [90, 30, 200, 50, 120]

    def magnify(_module, _inputs, output):
        return output[0] + 0.2 * (4000 * output[0].float()).sin().half(), *output[1:]

    with torch.no_grad(), norm.register_forward_hook(magnify):
        assert probe_of(calibrating, lengths).disagreement(cut=2)["balanced"] < 0.01
        with patch("coda_sglang.lab.rig.attention._NOISE_MARGIN", 0):
            assert probe_of(calibrating, lengths).disagreement(cut=2)["balanced"] > 0.05


def test_calibration_writes_no_row_past_the_pools_size(rig):
    last = rig.runner.token_to_kv_pool.k_buffer[0][-1].zero_()
    with patch.object(rig.runner, "max_total_num_tokens", 1024):
        fill_with_noise(rig.runner)
    assert rig.runner.token_to_kv_pool.k_buffer[0][1024].any() and not last.any()
