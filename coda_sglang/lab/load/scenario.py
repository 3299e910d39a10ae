"""The settings of a run. The defaults are the reference scenario's.

Field names are keys of the result file, and with dashes they are the command's options.
"""

import math

import msgspec

from coda_sglang.errors import CommandError
from coda_sglang.lab.traces.trace import MAX_TOKENS

MAX_SESSIONS = 100_000
MAX_RATE = 1_000
# Qwen Code's default time-out, which is the shortest among the agents that were tested.
TIMEOUT_S = 900.0


class WorkloadOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Which sessions are used, and at what size. Limits apply before scales."""

    seed: int = 0
    preamble_tokens: int = 12_000
    max_gap_s: float = 300.0
    max_context: int = 131_072
    min_rounds: int = 5
    max_rounds: int | None = None
    length_scale: float = 1.0
    time_scale: float = 1.0
    sub_agents: bool = False
    """Parents start their sub-agents. If False, each sub-agent is drawn as a separate session."""

    def __post_init__(self) -> None:
        _check(self, "seed", most=2**32 - 1)
        _check(self, "preamble_tokens", most=MAX_TOKENS)
        _check(self, "max_gap_s", "time_scale")
        _check(self, "max_context", "min_rounds", "max_rounds", positive=True, most=2 * MAX_TOKENS)
        _check(self, "length_scale", positive=True, most=1)


class Load(msgspec.Struct, frozen=True, kw_only=True):
    """When sessions start, and which part of the run is measured."""

    sessions: int | None = None
    """How many are live at once; with `once`, how many there are in all."""
    rate: float | None = None
    """Poisson arrivals of sessions, per second."""
    once: bool = False
    steady: bool = False
    """The first sessions start at a random point of their traces, as on a long-running server."""
    as_recorded: bool = False
    """With `once`, each session starts when it did in the trace."""
    ramp_s: float = 300.0
    warmup_s: float = 600.0
    duration_s: float | None = 3600.0
    """None, with `once`, measures until the last session ends."""
    timeout_s: float = TIMEOUT_S

    def __post_init__(self) -> None:
        _check(self, "sessions", positive=True, most=MAX_SESSIONS)
        _check(self, "rate", positive=True, most=MAX_RATE)
        _check(self, "warmup_s", "ramp_s")
        _check(self, "duration_s", "timeout_s", positive=True)
        if self.steady and (self.once or self.rate is not None):
            raise CommandError(
                "--steady needs a closed loop; leave out --once, --rate and --as-recorded"
            )
        if self.as_recorded and self.rate is not None:
            raise CommandError("--as-recorded gives the arrivals; leave out --rate")
        if self.once:
            if self.sessions is None:
                raise CommandError("--once needs --sessions, the number of sessions to replay")
        elif (self.sessions is None) == (self.rate is None):
            raise CommandError("give either --sessions (closed loop) or --rate (Poisson arrivals)")
        elif self.duration_s is None:
            raise CommandError("--duration-s is needed without --once")

    @property
    def end_s(self) -> float:
        return math.inf if self.duration_s is None else self.warmup_s + self.duration_s


class Slo(msgspec.Struct, frozen=True, kw_only=True):
    """The end-to-end latency that a request is allowed."""

    slo_base_s: float = 5.0
    slo_prefill_tps: float = 8000.0
    slo_token_ms: float = 30.0

    def __post_init__(self) -> None:
        _check(self, "slo_base_s", "slo_token_ms")
        _check(self, "slo_prefill_tps", positive=True)

    def allowance_s(self, prompt_tokens: int, output_tokens: int) -> float:
        prefill_s = prompt_tokens / self.slo_prefill_tps
        return self.slo_base_s + prefill_s + output_tokens * self.slo_token_ms / 1000


def _check(settings: object, *fields: str, positive: bool = False, most: float = math.inf) -> None:
    for field in fields:
        value = getattr(settings, field)
        if value is None or (0 <= value <= most and value != math.inf and (value or not positive)):
            continue
        lower = "above 0" if positive else "0 or more"
        upper = "finite" if most == math.inf else f"at most {most:,}"
        raise CommandError(f"--{field.replace('_', '-')} must be {lower} and {upper}, not {value}")
