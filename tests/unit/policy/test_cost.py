import math
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coda_sglang.policy.cost import CostModel, Curve, DecodeCost, Residency
from coda_sglang.policy.estimate import ModelShape, accelerator_speed, estimate_cost_model

COSTS = CostModel(
    restore=Curve.linear(1, 0.01),
    load=Curve.linear(2, 0.1),
    prefill=Curve.linear(5, 1),
    ms_per_token_pair=0.001,
)
sizes = st.integers(0, 300)


@given(sizes, sizes, sizes, sizes, sizes, st.integers(0, 100))
def test_equation_1_token_by_token(device, host, loaded, outstanding, uncached, queued_ms):
    storage = loaded + outstanding
    cached = device + host + storage
    restore = queued_ms + 1 + 0.01 * (host + storage) if host + storage else 0
    load = 2 + 0.1 * outstanding if outstanding else 0
    prefill = sum(1 + 0.001 * (cached + i + 0.5) for i in range(uncached)) + 5 * bool(uncached)

    residency = Residency(device, host, storage, uncached, outstanding)
    assert COSTS.state_ms(residency, queued_ms) == pytest.approx(restore + load + prefill)


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 9)), min_size=2), st.integers(1, 999))
def test_a_curve_interpolates_and_then_follows_its_last_rising_segment(steps, size):
    tokens, ms = (tuple(accumulate(column)) for column in zip(*steps, strict=True))
    slopes = [rise / run for run, rise in steps[1:] if rise] or [0]
    expected = np.interp(size, tokens, ms) + max(0, size - tokens[-1]) * slopes[-1]
    assert Curve(tokens, ms)(size) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("tokens", "ms"),
    [((1,), (1,)), ((2, 1), (1, 2)), ((1, 2), (2, 1)), ((1, 2), (-1, 1)), ((1, 2), (1, math.nan))],
)
def test_an_impossible_curve_is_refused(tokens, ms):
    with pytest.raises(ValueError, match="curve"):
        Curve(tokens, ms)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10G", 125),
        ("NVIDIA H20", 148),
        ("NVIDIA H200", 989),
        ("NVIDIA L40S", 362),
        ("something new", 312),
    ],
)
def test_devices_with_similar_names_are_told_apart(name, tflops):
    assert accelerator_speed(name).peak_tflops == tflops


def test_the_estimate_orders_the_tiers_for_the_papers_deployment():
    qwen3_30b = ModelShape(2.7e9, attention_width=48 * 32 * 128, kv_bytes_per_token=96 * 1024)
    costs = estimate_cost_model(qwen3_30b, accelerator_speed("A100"))
    history, new = 50_000, 500

    device = costs.state_ms(Residency(device=history, uncached=new))
    host = costs.state_ms(Residency(host=history, uncached=new))
    storage = costs.state_ms(Residency(storage=history, storage_outstanding=history, uncached=new))
    cold = costs.state_ms(Residency(uncached=history + new))

    assert device < host < storage < cold
    assert host - device == pytest.approx(history * 96 * 1024 / 22e6, rel=0.01)


def test_a_state_is_restored_with_the_kv_or_alone():
    free = Curve.linear(0, 0)
    costs = CostModel(Curve.linear(0, 0.01), free, free, 0.0, state_tokens=500)
    assert costs.state_ms(Residency(device=1000)) == 0
    assert costs.state_ms(Residency(device=1000, has_host_state=True)) == pytest.approx(5)
    assert costs.state_ms(Residency(host=1000, has_host_state=True)) == pytest.approx(15)


def test_on_a_back_end_that_does_not_balance_every_row_costs_the_longest_context():
    balanced = DecodeCost(fixed_ms=5, ms_per_context_token=0.01)
    unbalanced = DecodeCost(5, 0.01, unbalanced_graph_sizes=(1, 2, 4))
    assert balanced.step_ms(3, 1200, 1000) == 5 + 12
    assert unbalanced.step_ms(3, 1200, 1000) == 5 + 4 * 10
