"""Requests as the policy sees them, made from flat fields."""

from dataclasses import dataclass

from coda_sglang.policy.admission.candidate import Facts, Price, Progress, State
from coda_sglang.policy.admission.fetch import Fetch, Stage

LOADING = Fetch(stage=Stage.LOADING)


@dataclass(eq=False)
class Candidate:
    facts: Facts
    price: Price
    progress: Progress
    state: State
    fetch: Fetch


def candidate(ready_ms, arrival, cost_ms=0, **fields):
    fields |= {"ready_ms": ready_ms, "arrival": arrival, "cost_ms": cost_ms}
    values = [
        kind(**{name: fields.pop(name) for name in kind._fields if name in fields})
        for kind in (Facts, Price, Progress)
    ]
    return Candidate(*values, **{"state": State.QUEUED, "fetch": Fetch()} | fields)
