"""The times that `StepTimer` gives to prefill pacing."""

import pytest
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from coda_sglang.engine.scheduler.steps import Step, StepTimer
from tests.support.control import worker

REPLIES = ["a reply"]


def step(mode, stall_ms=0.0, **fields):
    return Step.of(ScheduleBatch(reqs=[], forward_mode=ForwardMode[mode], **fields), stall_ms)


def moment_after(*steps, in_flight):
    """A pass comes 100 ms after each launch."""
    timer = StepTimer(worker().door.traffic, lambda: 0)
    for number, launched in enumerate(steps, start=1):
        timer.last = launched
        timer.observe({}, 100.0 * number, in_flight)
    return timer.moment[:3]


DECODE, PREFILL = step("DECODE"), step("EXTEND", 900)
# The steps, whether the last is in flight, and when the device is free, the replies last advanced
# and the last prefill ended.
CASES = {
    "a prefill that has ended": ([DECODE, PREFILL], False, (200, 100, 200)),
    "a prefill in flight": ([DECODE, PREFILL], True, (1_100, 100, 1_100)),
    "a step in flight behind a prefill": ([PREFILL, DECODE], True, (200, 200, 200)),
    "a step that has ended, after a prefill": ([PREFILL, DECODE], False, (200, 200, 100)),
    "a mixed batch": ([step("MIXED", 900, decoding_reqs=REPLIES)], True, (1_000, 1_000, 1_000)),
    "a decode step made to look like another group's prefill": (
        [step("EXTEND", decoding_reqs=REPLIES, is_extend_in_batch=True)],
        False,
        (100, 100, 100),
    ),
    "sitting out another group's prefill": (
        [DECODE, step("IDLE", is_extend_in_batch=True)],
        False,
        (200, 100, 200),
    ),
}


@pytest.mark.parametrize(("steps", "in_flight", "expected"), CASES.values(), ids=CASES)
def test_the_moment_of_a_pass(steps, in_flight, expected):
    assert moment_after(*steps, in_flight=in_flight) == expected
