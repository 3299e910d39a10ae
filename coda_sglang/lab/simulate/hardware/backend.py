"""Times a decode step of mixed context lengths as an attention back end runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from coda_sglang.attention.cohorts import COHORT, LAUNCH_MS, UNBALANCED_BACKENDS, Planner
from coda_sglang.policy.cost import padded_size

_PLANNER = Planner(COHORT)
# On these back ends, a server ignores --coda-attention cohort.
_WITHOUT_COHORTS = "fa3", "triton", "trtllm_mla", "dsa", "dsv4"


@dataclass(frozen=True)
class Backend:
    name: str
    # The batch sizes that have a CUDA graph. A batch is padded up to the next one.
    graph_sizes: tuple[int, ...] = ()

    @property
    def is_balanced(self) -> bool:
        return self.name not in UNBALANCED_BACKENDS

    def step_ms(
        self, balanced_ms: Callable[[Sequence[int]], float], contexts: list[int], splits: bool
    ) -> float:
        """`balanced_ms` times a whole step whose attention is spread evenly over the GPU."""
        size = int(padded_size(self.graph_sizes, len(contexts)))
        # SGLang gives a row of padding a context of one token.
        padding = [1] * (size - len(contexts))
        launches = self._cohorts(contexts, padding) if splits else [contexts + padding]
        total_ms = balanced_ms([1] * size) + LAUNCH_MS * (len(launches) - 1)
        for rows in launches:
            timed = rows if self.is_balanced else [max(rows)] * len(rows)
            total_ms += balanced_ms(timed) - balanced_ms([1] * len(rows))
        return total_ms

    def _cohorts(self, contexts: list[int], padding: list[int]) -> list[list[int]]:
        rows, cut = padding + sorted(contexts), 0
        if self.name == "trtllm_mha":
            # SGLang's own split halves the padded batch.
            cut = (len(rows) + 1) // 2
        elif self.name not in _WITHOUT_COHORTS and (short := _PLANNER.plan(contexts).short):
            cut = len(padding) + len(short)
        return [cohort for cohort in (rows[:cut], rows[cut:]) if cohort]
