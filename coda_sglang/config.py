"""Coda's server settings: one definition for flags, config files and Engine keywords."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

POLICY_NAME = "coda"
KEYWORD_PREFIX = "coda_"
# A client can say what a reply will wait on: in kv_hints, or in custom_params.
WAITS_ON_ACTION = "coda.waits_on"
WAITS_ON_PARAMETER = "coda_waits_on"
# Internal: set for a fleet replica's server, to the folder that it shares with the replica.
FLEET_DIRECTORY_VARIABLE = "CODA_FLEET_DIRECTORY"
# The default bound without a storage tier, and with one. Without one, a parked session must often
# be recomputed, so the bound is longer. The OpenAI and Anthropic SDKs give up after 600 s.
DEFAULT_BOUNDS_S = 480.0, 240.0
_DEFAULT_MAX_LOAD = 2.0
# In place of a request's id, these ask a scheduler for its unstarted requests, and for its queue.
UNSTARTED, QUEUED = "", "\0"
# In SGLang's `set_internal_state`, this key carries an operator's action on the queue.
ACTION_KEY = "coda_action"
# The settings that can be changed on a running server.
LIVE_SETTINGS = (
    *("enabled", "fallback_policy", "overload", "max_park_s", "park_budget"),
    "max_expected_wait_s",
    *("target_base_s", "target_prefill_tps", "target_token_ms"),
)


class StartupError(ValueError):
    """Coda cannot serve as configured. The message names the cause and the way out."""


# Settings are multiplied and squared, and a result that overflowed would stop admission.
_Positive = Annotated[float, Meta(ge=1e-50, le=1e50, description="a number from 1e-50 to 1e50")]
_ZeroIsOff = Annotated[float, Meta(ge=0, le=1e50, description="a number from 0 to 1e50")]
_Count = Annotated[int, Meta(gt=0, description="a whole number above 0")]
_Budget = Annotated[float, Meta(gt=0, le=1, description="a share above 0, up to 1")]
_HitShare = Annotated[float, Meta(ge=0, lt=1, description="a share from 0 to under 1")]
_Switch = Annotated[bool, Meta(description="true or false")]
_Path = Annotated[str, Meta(min_length=1, description="the path of a file")]
_Header = Annotated[str, Meta(pattern=r"(?a)^[\w.-]+\Z", description="the name of a header")]


class CodaConfig(msgspec.Struct, frozen=True, kw_only=True):
    enabled: _Switch = True
    fallback_policy: Literal["fcfs", "shortest-prefill-first", "lpm", "hrrn"] = "fcfs"
    # These three defaults are those of the paper's Appendix A.
    tau_ms: _Positive = 5_000.0
    max_wait_ms: _Positive = 20_000.0
    frontier: _Count = 64
    reclaim: Literal["tool-aware", "lru"] = "tool-aware"
    overload: Literal["auto", "off"] = "auto"
    # None stands for one of `DEFAULT_BOUNDS_S`.
    max_park_s: _ZeroIsOff | None = None
    # This is roughly the share of output that keeping the bound may cost.
    park_budget: _Budget = 0.1
    max_expected_wait_s: _ZeroIsOff = 0.0
    target_base_s: _Positive = 5.0
    target_prefill_tps: _Positive = 8_000.0
    target_token_ms: _ZeroIsOff = 30.0
    attention: Literal["auto", "off", "cohort", "balanced"] = "auto"
    profile: _Path | None = None
    # SMetric's bounds on KV affinity. Unless the first is set, a resident session never moves.
    route_max_load: _Positive | None = None
    route_min_hit: _HitShare = 0.5
    keep_alive_s: _ZeroIsOff = 30.0
    drain_s: _ZeroIsOff = 0.0
    record: _Path | None = None
    user_header: _Header | None = None
    keep_prefixes: _Switch = False

    def resolved(self, has_storage: bool) -> CodaConfig:
        bound_s = DEFAULT_BOUNDS_S[has_storage] if self.max_park_s is None else self.max_park_s
        max_load = self.route_max_load or _DEFAULT_MAX_LOAD
        return msgspec.structs.replace(self, max_park_s=bound_s, route_max_load=max_load)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, object]) -> CodaConfig:
        """Build from `coda_*` keywords, whose values may be command-line text."""
        known = [KEYWORD_PREFIX + name for name in _TYPES]
        values = {}
        for keyword, value in keywords.items():
            if keyword not in known:
                raise StartupError(f"Coda has no setting {keyword}. It takes {', '.join(known)}.")
            name = keyword.removeprefix(KEYWORD_PREFIX)
            if value is not None:
                advice = f" Leave it out for the default, {default_text(name)}."
                values[name] = _checked(name, value, flag_name(name), advice)
        return cls(**values)


# Each setting's type, without the None that stands for a default.
_TYPES = {
    name: get_args(kind)[0] if type(None) in get_args(kind) else kind
    for name, kind in get_type_hints(CodaConfig, include_extras=True).items()
}
SWITCHES = [name for name, kind in _TYPES.items() if kind == _Switch]
CHOICES = {name: get_args(kind) for name, kind in _TYPES.items() if get_origin(kind) is Literal}
HELP = {
    "enabled": "With false, SGLang orders requests until POST /coda/settings switches Coda on.",
    "fallback_policy": "The policy of SGLang's that orders requests while Coda is disabled.",
    "tau_ms": "The wait after which a request's preparation cost counts half (the paper's tau).",
    "max_wait_ms": "The wait after which a request that fits goes before every younger one "
    "(the paper's W_max).",
    "frontier": "The most waiting requests that one decision matches against the cache.",
    "reclaim": "Whose idle KV is evicted first: the session least likely to be back soon, or the "
    "least recently used.",
    "overload": "When the server is full, park the requests of the longest tasks, so that the "
    "rest keep their cache and are on time. off is the paper's rule.",
    "max_park_s": "The longest that a request should stay parked; 0 sets no bound.",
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
    "keep_prefixes": "Change prompts so that their starts stay cached: leave a late developer or "
    "system message where it is, and drop Claude Code's billing line.",
}


def live_changes(changes: object) -> dict[str, Any]:
    """Checks the body of a request to change settings, and returns their values."""
    names = ", ".join(LIVE_SETTINGS)
    if not isinstance(changes, dict) or not changes:
        raise StartupError(f"Give an object with any of {names}.")
    if unknown := [name for name in changes if name not in LIVE_SETTINGS]:
        raise StartupError(f"Only {names} can change, not {str(unknown[0])[:40]!r}.")
    return {name: _checked(name, value, name) for name, value in changes.items()}


def flag_name(setting: str) -> str:
    return "--" + (KEYWORD_PREFIX + setting).replace("_", "-")


def default_text(setting: str) -> str:
    if setting == "max_park_s":
        return "{:g}, or {:g} with a storage tier".format(*DEFAULT_BOUNDS_S)
    if setting == "route_max_load":
        return "it always stays"
    return str(getattr(CodaConfig(), setting)).removesuffix(".0")


def _checked(setting: str, value: Any, called: str, advice: str = "") -> Any:
    """`called` is the user's name for the setting, for the error message."""
    kind = _TYPES[setting]
    try:
        return msgspec.convert(_normalized(kind, value), kind, strict=False)
    except (TypeError, ValueError, OverflowError, msgspec.ValidationError):
        rule = " or ".join(CHOICES.get(setting, ())) or kind.__metadata__[0].description
        raise StartupError(f"{called} must be {rule}, not {value!r:.80}.{advice}") from None


def _normalized(kind: Any, value: Any) -> object:
    if kind == _Path:
        return value and os.path.abspath(os.path.expanduser(value))
    if get_args(kind)[0] in (float, int) and not isinstance(value, bool):
        # Unlike msgspec, this reads `.5` and NumPy's numbers.
        return float(value)
    text = str(value).lower() if isinstance(value, str | bool) else value
    # YAML reads a bare `off` as false.
    return "off" if text == "false" and "off" in get_args(kind) else text
