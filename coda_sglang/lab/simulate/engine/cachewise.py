"""Our reading of CacheWise (arXiv:2606.16824), the paper's baseline. Only the simulator runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from heapq import nsmallest

from coda_sglang.policy.admission.candidate import C, Candidate, by_age
from coda_sglang.policy.admission.order import TieredAging, UserRanks

FIRST_COME_AFTER_MS = 30_000.0


@dataclass(frozen=True, slots=True)
class CacheWise(TieredAging):
    """Fewest additional KV blocks first, among the oldest requests."""

    def aged_cost_ms(self, candidate: Candidate, now_ms: float) -> float:
        return candidate.price.kv_tokens

    def frontier(
        self,
        waiting: Sequence[C],
        size: int,
        fits: Callable[[C], bool],
        now_ms: float,
        user_ranks: UserRanks,
    ) -> list[C]:
        return nsmallest(size, waiting, by_age)

    def riders(
        self, ordered: Iterable[C], chunked: Candidate, spare_tokens: int, now_ms: float
    ) -> list[C]:
        return []
