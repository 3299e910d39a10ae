"""States which policy to run and on which hardware, as firmly as the intervals allow."""

from __future__ import annotations

from collections.abc import Sequence

from coda_sglang.lab.plan.capacity import Capacity

# More memory is recommended only if it multiplies capacity by more than this.
_WORTH_BUYING = 1.15

# Each hardware choice's capacities by its name, cheapest first.
CapacitiesByChoice = dict[str, list[Capacity]]


def best_of(capacities: Sequence[Capacity]) -> Capacity:
    """Returns the highest capacity, or the first of those that tie."""
    return max(capacities, key=lambda capacity: capacity.sessions)


def recommended(choices: CapacitiesByChoice) -> str:
    """Returns the name of the cheapest choice whose capacity is close to the highest."""
    most = max(best_of(capacities).sessions for capacities in choices.values())
    return next(n for n, c in choices.items() if best_of(c).sessions * _WORTH_BUYING >= most)


def verdict(choices: CapacitiesByChoice) -> str:
    name, cheapest = recommended(choices), next(iter(choices))
    if not (best := best_of(choices[name])).sessions:
        return "No load that was run meets the target; loosen it, or try faster hardware."
    text = _compare_policies(choices[name], f" with {name}" * bool(name))
    if name != cheapest:
        less = best_of(choices[cheapest])
        advice = "Buy the memory" if best.is_surely_above(less) else "The memory probably pays"
        text += f" {advice}: with {cheapest}, the most is {less.sessions} ({less.interval})."
    elif len(choices) > 1:
        text += " More memory would add little."
    return text


def _compare_policies(capacities: Sequence[Capacity], where: str) -> str:
    codas, stocks = ([c for c in capacities if c.is_coda == side] for side in (True, False))
    if not (codas and stocks):
        return f"{best_of(capacities).name} carries {_count(best_of(capacities))}{where}."
    coda, stock = best_of(codas), best_of(stocks)
    both = f"Coda carries {_count(coda)}{where}, against {stock.sessions} ({stock.interval}) for "
    both += f"{stock.name}."
    if coda.is_surely_above(stock):
        return both
    if stock.is_surely_above(coda):
        return f"Coda won't raise your capacity. {both}"
    return f"Too close to call. {both} More seeds or longer runs would narrow that."


def _count(capacity: Capacity) -> str:
    return f"{capacity.sessions} session{'s' * (capacity.sessions != 1)} ({capacity.interval})"
