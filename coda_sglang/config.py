"""Coda's server settings: one definition for flags, config files and Engine keywords."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

import msgspec

POLICY_NAME = "coda"
KEYWORD_PREFIX = "coda_"
# The two ways for a client to say what a reply will wait on: in kv_hints, or in custom_params.
WAITS_ON_ACTION = "coda.waits_on"
WAITS_ON_PARAMETER = "coda_waits_on"
# Internal: set for a fleet replica's server, to the folder that it shares with the replica.
FLEET_DIRECTORY_VARIABLE = "CODA_FLEET_DIRECTORY"
# Without a storage tier, and with one. Without, a parked session is often computed again, so it
# should be seldom. Both are under the 600 s after which the OpenAI and Anthropic SDKs give up.
DEFAULT_BOUNDS_S = 480.0, 240.0
_DEFAULT_MAX_LOAD = 2.0
# Settings are multiplied and squared, and a result that overflowed would stop admission.
_LARGEST = 1e50


# In place of a request's id, these ask a scheduler which requests have not started, and for its
# queue.
UNSTARTED, QUEUED = "", "\0"
# Beside `POLICY_NAME` in SGLang's `set_internal_state`, this carries an operator's action.
ACTION_KEY = "coda_action"
# The settings that can be changed on a running server.
LIVE_SETTINGS = (
    *("enabled", "fallback_policy", "overload", "max_park_s", "park_budget"),
    "max_expected_wait_s",
    *("target_base_s", "target_prefill_tps", "target_token_ms"),
)


class StartupError(ValueError):
    """Coda cannot serve as configured. The message names the cause and the way out."""


class _BrokenRule(Exception):
    """Says what a value must be. The caller knows what the user called the setting."""


class CodaConfig(msgspec.Struct, frozen=True, kw_only=True):
    enabled: bool = True
    fallback_policy: str = "fcfs"
    # These three defaults are those of the paper's Appendix A.
    tau_ms: float = 5_000.0
    max_wait_ms: float = 20_000.0
    frontier: int = 64
    reclaim: str = "tool-aware"
    overload: str = "auto"
    # None stands for one of `DEFAULT_BOUNDS_S`.
    max_park_s: float | None = None
    # It is about the share of output that keeping the bound may cost.
    park_budget: float = 0.1
    max_expected_wait_s: float = 0.0
    target_base_s: float = 5.0
    target_prefill_tps: float = 8_000.0
    target_token_ms: float = 30.0
    attention: str = "auto"
    profile: str | None = None
    # SMetric's bounds on KV affinity. Unless the first is set, a resident always stays.
    route_max_load: float | None = None
    route_min_hit: float = 0.5
    keep_alive_s: float = 30.0
    drain_s: float = 0.0
    record: str | None = None
    user_header: str | None = None
    keep_prefixes: bool = False

    def resolved(self, has_storage: bool) -> CodaConfig:
        bound_s = DEFAULT_BOUNDS_S[has_storage] if self.max_park_s is None else self.max_park_s
        max_load = self.route_max_load or _DEFAULT_MAX_LOAD
        return msgspec.structs.replace(self, max_park_s=bound_s, route_max_load=max_load)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, object]) -> CodaConfig:
        """Build from `coda_*` keywords, whose values may be command-line text."""
        known = [KEYWORD_PREFIX + name for name in cls.__struct_fields__]
        values = {}
        for keyword, value in keywords.items():
            if keyword not in known:
                raise StartupError(f"Coda has no setting {keyword}. It takes {', '.join(known)}.")
            name = keyword.removeprefix(KEYWORD_PREFIX)
            try:
                if value is not None:
                    values[name] = _checked(name, value)
            except _BrokenRule as rule:
                raise StartupError(
                    f"{flag_name(name)} must be {rule}, not {value!r:.80}. "
                    f"Leave it out for the default, {default_text(name)}."
                ) from None
        return msgspec.convert(values, cls)


SWITCHES = "enabled", "keep_prefixes"
_ZERO_IS_OFF = "max_park_s", "max_expected_wait_s", "keep_alive_s", "drain_s", "target_token_ms"
CHOICES = {
    "fallback_policy": ("fcfs", "shortest-prefill-first", "lpm", "hrrn"),
    "reclaim": ("tool-aware", "lru"),
    "overload": ("auto", "off"),
    "attention": ("auto", "off", "cohort", "balanced"),
}
HELP = {
    "enabled": "false starts in SGLang's own order, until POST /coda/settings switches Coda on.",
    "fallback_policy": "The policy of SGLang's that orders requests while Coda is disabled.",
    "tau_ms": "The wait after which a request's preparation cost counts half (the paper's tau).",
    "max_wait_ms": "The wait after which a request that fits goes before every younger one "
    "(the paper's W_max).",
    "frontier": "The most waiting requests that one decision matches against the cache.",
    "reclaim": "Whose idle KV is evicted first: the session least likely to be back soon, or the "
    "least recently used.",
    "overload": "When the server is full, park the requests that have least to lose, so that the "
    "rest keep their cache and are on time. off is the paper's rule.",
    "max_park_s": "The bound on a parked request's wait; 0 lifts it.",
    "park_budget": "The share of the server's time that may go to sessions for which it has no "
    "room. Past that, waits outgrow the bound; 1 keeps the bound at any cost.",
    "max_expected_wait_s": "A request that begins a task gets HTTP 503 if its forecast wait is "
    "longer than this; 0 refuses none.",
    "target_base_s": "A request is on time if it ends within this many seconds...",
    "target_prefill_tps": "...plus a second for this many prompt tokens...",
    "target_token_ms": "...plus this for each output token. 0 sets no target at all.",
    "attention": "How a decode step's attention runs. auto leaves SGLang's one launch unless a "
    "profile predicts a gain; cohort and balanced force a path.",
    "profile": "The file from coda calibrate. Without one, costs are estimated.",
    "route_max_load": "A session stays on its worker while that worker's load is at most this "
    "many times the mean.",
    "route_min_hit": "A session stays on its worker if more than this share of its history is "
    "cached there.",
    "keep_alive_s": "A stream that has been silent for this long gets a keep-alive; 0 sends none.",
    "drain_s": "After SIGTERM, requests get a retryable error: those with no token after half of "
    "this time, and the rest after all of it. 0 serves them all, however long that takes.",
    "record": "Append each request's lengths, gap and tool name to this round CSV, for coda "
    "simulate. No text is written.",
    "user_header": "The HTTP header that names a request's user, as a gateway would set it.",
    "keep_prefixes": "Change prompts so that their tops stay the same: leave a late developer or "
    "system message where it is, and drop Claude Code's billing line.",
}


def live_changes(changes: object) -> dict[str, Any]:
    """The settings of a request to change some, checked."""
    if not isinstance(changes, dict) or not changes:
        raise StartupError(f"Give an object with any of {', '.join(LIVE_SETTINGS)}.")
    checked = {}
    for name, value in changes.items():
        if name not in LIVE_SETTINGS:
            raise StartupError(
                f"Only {', '.join(LIVE_SETTINGS)} can change, not {str(name)[:40]!r}."
            )
        if value is None:
            raise StartupError(f"{name} needs a value.")
        try:
            checked[name] = _checked(name, value)
        except _BrokenRule as rule:
            raise StartupError(f"{name} must be {rule}, not {value!r:.80}.") from None
    return checked


def flag_name(setting: str) -> str:
    return "--" + (KEYWORD_PREFIX + setting).replace("_", "-")


def default_text(setting: str) -> str:
    if setting == "max_park_s":
        return "{:g}, or {:g} with a storage tier".format(*DEFAULT_BOUNDS_S)
    if setting == "route_max_load":
        return "it always stays"
    return str(getattr(CodaConfig(), setting)).removesuffix(".0")


def _checked(setting: str, value: object) -> object:
    if setting in ("profile", "record"):
        return _path(value)
    if setting in SWITCHES:
        return _truth(value)
    if setting == "user_header":
        return _header_name(value)
    return _choice(setting, value) if setting in CHOICES else _number(setting, value)


def _choice(setting: str, value: object) -> object:
    # YAML reads a bare `off` as false.
    if (value is False or value == "false") and "off" in CHOICES[setting]:
        return "off"
    if value not in CHOICES[setting]:
        raise _BrokenRule(" or ".join(CHOICES[setting]))
    return value


def _truth(value: object) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise _BrokenRule("true or false")
    return str(value).lower() == "true"


def _path(value: object) -> object:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise _BrokenRule("the path of a file")
    return os.path.abspath(os.path.expanduser(value))


def _header_name(value: object) -> object:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.-]+", value, re.ASCII):
        raise _BrokenRule("the name of a header, such as x-user")
    return value.lower()


def _number(setting: str, value: object) -> float:
    number = math.nan
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            number = float(value)
    if setting == "frontier":
        if number > 0 and number.is_integer():
            return int(number)
        raise _BrokenRule("a whole number above 0")
    if setting == "route_min_hit":
        if 0 <= number < 1:
            return number
        raise _BrokenRule("a share from 0 to under 1")
    if setting == "park_budget":
        if 0 < number <= 1:
            return number
        raise _BrokenRule("a share above 0, up to 1")
    may_be_zero = setting in _ZERO_IS_OFF
    if 1 / _LARGEST <= number <= _LARGEST or (may_be_zero and number == 0):
        return number
    if 0 < number < math.inf:
        raise _BrokenRule(f"from {1 / _LARGEST:g} to {_LARGEST:g}")
    raise _BrokenRule(f"a finite number {'from' if may_be_zero else 'above'} 0")
