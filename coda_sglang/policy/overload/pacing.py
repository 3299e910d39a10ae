"""Which prefills the running replies can bear, and how large their batch may grow.

With long contexts a larger batch adds little throughput, and slows every token.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

from coda_sglang.policy.admission.candidate import Candidate
from coda_sglang.policy.admission.state import State
from coda_sglang.policy.overload.control import Moment
from coda_sglang.policy.overload.rules import Rules
from coda_sglang.policy.overload.traffic import Demand, Traffic

# A step may pass the target by this share, which the target's base covers. A parked request leaves
# as much free, for the next one that is on time.
_STEP_MARGIN = 0.1


class _Replies(NamedTuple):
    """Some of the running requests."""

    batch: Demand = Demand()
    # The longest pause that keeps on time every reply that still can be.
    spare_ms: float = math.inf
    began_ms: float = math.inf


class Pace:
    """One decision's limits.

    A prefill spares the replies of its own priority until the bound, and higher ones always.
    """

    def __init__(
        self,
        running: Collection[Candidate],
        offered: Collection[Candidate],
        traffic: Traffic,
        rules: Rules,
        moment: Moment,
        *,
        limits_batch: bool,
    ) -> None:
        self._traffic, self._rules, self._moment = traffic, rules, moment
        self._limits_batch = limits_batch
        highest_first = sorted(running, key=lambda c: -c.facts.priority)
        self._keys = [-request.facts.priority for request in highest_first]
        # Item n sums up the first n of those.
        self._highest = list(accumulate(highest_first, self._joined, initial=_Replies()))
        # An empty GPU does not wait for a fetch.
        on_time = (
            c for c in offered if not c.state.is_parked and (running or not c.fetch.is_awaited)
        )
        self._on_time_priority = max(
            (request.facts.priority for request in on_time), default=-math.inf
        )

    def affords(self, request: Candidate, beside: Sequence[Candidate]) -> bool:
        (now_ms, decoded_ms, prefilled_ms, others_spare_ms), target = (
            self._moment,
            self._rules.target,
        )
        stall_ms = request.price.stall_ms + sum(other.price.stall_ms for other in beside)
        above, peers = (
            self._from_priority(request.facts.priority + 1),
            self._from_priority(request.facts.priority),
        )
        if above.spare_ms < math.inf and (
            stall_ms > above.spare_ms or self._is_too_slow(request, beside, self._highest[-1])
        ):
            return False
        # Even replies that are late get a step now and then.
        if now_ms - max(decoded_ms, peers.began_ms) > target.grace_ms:
            return False
        # At the bound, its peers' replies no longer count.
        if (
            not request.state.yields
            and now_ms - request.facts.ready_ms + request.price.cost_ms >= self._rules.bound_ms
        ):
            return True
        if request.state is State.NEXT and self._on_time_priority >= request.facts.priority:
            return False
        if self._is_too_slow(request, beside, peers):
            return False
        # Prefill has at least half of the time, or one slow reply could empty the batch.
        return stall_ms <= max(min(peers.spare_ms, others_spare_ms), now_ms - prefilled_ms)

    @property
    def spare_ms(self) -> float:
        """The longest pause for all the replies: none turns late, and the late ones still move."""
        everyone, moment = self._highest[-1], self._moment
        paused_ms = moment.now_ms - max(moment.decoded_ms, everyone.began_ms)
        return min(everyone.spare_ms, self._rules.target.grace_ms - paused_ms)

    def _from_priority(self, priority: int) -> _Replies:
        return self._highest[bisect_right(self._keys, -priority)]

    def _joined(self, replies: _Replies, request: Candidate) -> _Replies:
        batch, spare_ms, began_ms = replies
        if request.progress.output_tokens:
            target, now_ms = self._rules.target, self._moment.now_ms
            began_ms = min(began_ms, request.progress.admitted_ms or 0.0)
            if (slack_ms := target.slack_ms(request, now_ms)) > -target.grace_ms:
                spare_ms = min(spare_ms, slack_ms)
        return _Replies(batch.plus(request.facts.context_tokens), spare_ms, began_ms)

    def _is_too_slow(
        self, request: Candidate, beside: Sequence[Candidate], replies: _Replies
    ) -> bool:
        if not self._limits_batch or request.state.is_running or self._traffic.is_light(request):
            return False
        batch = replies.batch.plus(request.facts.context_tokens)
        for other in beside:
            batch = batch if other.state.is_running else batch.plus(other.facts.context_tokens)
        margin = -_STEP_MARGIN if request.state is State.NEXT else _STEP_MARGIN
        limit_ms = (1 + margin) * self._rules.target.token_ms
        return batch.requests > 1 and self._traffic.token_ms(batch) > limit_ms
