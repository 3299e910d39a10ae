"""How long a prefill may stop the running replies."""

import math

import pytest

from coda_sglang.policy.admission.pacing import StepTimes, longest_stall_ms
from tests.support.control import NO_TARGET, NOW_MS, TARGET, reply

NOW = StepTimes(NOW_MS, decoded_ms=NOW_MS, prefilled_ms=NOW_MS)
CASES = {
    "the least slack of any reply": ([reply(2), reply(0.5)], NOW, 500),
    "a reply that is already late has none to keep": ([reply(-10)], NOW, math.inf),
    "prefill gets half of the time": ([reply(0.5)], NOW._replace(prefilled_ms=NOW_MS - 900), 900),
    "even a late reply gets steps": ([reply(-10)], NOW._replace(decoded_ms=0), -math.inf),
    "another attention group's replies": ([], NOW._replace(others_slack_ms=400), 400),
}


@pytest.mark.parametrize(("running", "moment", "expected"), CASES.values(), ids=CASES)
def test_the_longest_stall(running, moment, expected):
    assert longest_stall_ms(running, TARGET, moment) == expected


def test_with_no_target_there_is_no_pace_to_keep():
    assert longest_stall_ms([reply(0.5)], NO_TARGET, NOW._replace(decoded_ms=0)) == math.inf
