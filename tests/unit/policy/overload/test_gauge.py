import pytest

from coda_sglang.policy.cost import DecodeCost
from coda_sglang.policy.overload.gauge import Gauge
from coda_sglang.policy.overload.traffic import Demand, Traffic


@pytest.mark.parametrize(("weights_ms", "is_kept"), [(8, True), (12, False)])
def test_the_target_is_kept_if_that_costs_a_quarter_of_decoding_but_not_a_third(
    weights_ms, is_kept
):
    # A request adds 2 ms to a step. Within 30 ms, batches decode at 76% and 64% of the full rate.
    gauge = Gauge(Traffic(DecodeCost(weights_ms, 0.002), device_tokens=10**6, request_slots=100))
    gauge.update(Demand(50, 50_000), Demand(), target_token_ms=30, elapsed_ms=1)
    assert gauge.can_keep_pace == is_kept
