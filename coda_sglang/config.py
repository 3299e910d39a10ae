"""Coda's server settings: one definition for flags, config files and Engine keywords."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Mapping

import msgspec

POLICY_NAME = "coda"
KEYWORD_PREFIX = "coda_"


class StartupError(ValueError):
    """Coda cannot serve as configured. The message names the cause and the way out."""


class CodaConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The defaults are those of the paper's Appendix A."""

    tau_ms: float = 5_000.0
    max_wait_ms: float = 20_000.0
    frontier: int = 64

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, object]) -> CodaConfig:
        """Build from `coda_*` keywords, whose values may be command-line text."""
        known = [KEYWORD_PREFIX + name for name in cls.__struct_fields__]
        values = {}
        for keyword, value in keywords.items():
            if keyword not in known:
                raise StartupError(f"Coda has no setting {keyword}. It takes {', '.join(known)}.")
            name = keyword.removeprefix(KEYWORD_PREFIX)
            if value is not None:
                values[name] = _positive_number(name, value, whole=name == "frontier")
        return msgspec.convert(values, cls)


HELP = {
    "tau_ms": "The wait after which a request's preparation cost counts half (the paper's tau).",
    "max_wait_ms": "The wait after which a request that fits goes before every younger one "
    "(the paper's W_max).",
    "frontier": "The most waiting requests that one decision matches against the cache.",
}


def flag_name(setting: str) -> str:
    return "--" + (KEYWORD_PREFIX + setting).replace("_", "-")


def _positive_number(setting: str, value: object, *, whole: bool) -> float:
    number = math.nan
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            number = float(value)
    if not 0 < number < math.inf or (whole and not number.is_integer()):
        kind = "a whole number" if whole else "a finite number"
        raise StartupError(
            f"{flag_name(setting)} must be {kind} above 0, not {value!r}. "
            f"Leave it out for the default, {getattr(CodaConfig(), setting):g}."
        )
    return int(number) if whole else number
