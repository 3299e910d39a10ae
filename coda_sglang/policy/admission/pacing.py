"""How long a prefill may stall the running decodes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from coda_sglang.policy.admission.candidate import Candidate
from coda_sglang.policy.admission.rules import Target

# Even late replies get a decode step after a stall of this share of the target's base.
_LONGEST_PAUSE = 0.4


class StepTimes(NamedTuple):
    # When the next batch would start. The device may still be busy with the last one.
    now_ms: float
    # When the last decode step and the last prefill ended, or will end.
    decoded_ms: float = 0.0
    prefilled_ms: float = 0.0
    # Under attention data parallelism, the longest stall that the other groups allow.
    others_slack_ms: float = math.inf


def slack_ms(running: Iterable[Candidate], target: Target, moment: StepTimes) -> float:
    """Returns the longest stall that makes no reply late, or -inf if a decode step must run."""
    replies = [request for request in running if request.progress.output_tokens]
    if not (replies and target.token_ms):
        return math.inf
    began_ms = min(reply.progress.admitted_ms or 0.0 for reply in replies)
    if moment.now_ms - max(moment.decoded_ms, began_ms) > _LONGEST_PAUSE * target.base_ms:
        return -math.inf
    late_at_ms = (
        c.facts.ready_ms + target.allowance_ms(c.facts.context_tokens, c.progress.output_tokens)
        for c in replies
    )
    return min((ms for ms in late_at_ms if ms > moment.now_ms), default=math.inf) - moment.now_ms


def longest_stall_ms(running: Iterable[Candidate], target: Target, moment: StepTimes) -> float:
    """Prefill gets at least half of the time, or one slow reply could keep new requests out."""
    spare = min(slack_ms(running, target, moment), moment.others_slack_ms)
    return spare if spare == -math.inf else max(spare, moment.now_ms - moment.prefilled_ms)
