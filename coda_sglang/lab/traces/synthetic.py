"""The built-in workload, for when no trace is given. It is made up, and always labelled so."""

import math

import numpy as np

from coda_sglang.lab.traces.trace import HUMAN, UNNAMED_TOOL, Round, Session

LABEL = "synthetic"

# Log-normal distributions, as (median, sigma).
_LogNormal = tuple[float, float]

# From the paper's section 3. A session's longest context is 4.45 times its first at p50 and 13.96
# times at p90, and tool calls take these times. The two ends of the tool-time curve are assumed.
_CONTEXT_GROWTH = (4.45, 0.892)
_TOOL_TIME_S = {0.0: 0.005, 0.5: 0.209, 0.9: 8.866, 0.95: 30.013, 0.99: 180.002, 1.0: 600.0}

# These distributions are assumed. Together they give about the paper's 83 rounds a session.
_FIRST_PROMPT_TOKENS = (16_000, 0.15)
_APPENDED_TOKENS = (350, 1.3)
_OUTPUT_TOKENS = (200, 0.9)
_HUMAN_TIME_S = (20.0, 1.0)
_HUMAN_SHARE = 0.05


def synthetic_sessions(seed: int, count: int = 400) -> list[Session]:
    rng = np.random.default_rng(seed)
    return [Session(f"{LABEL}-{number}", _draw_rounds(rng)) for number in range(count)]


def _draw_rounds(rng: np.random.Generator) -> tuple[Round, ...]:
    prefix_len, input_len = 0, math.ceil(_draw(rng, _FIRST_PROMPT_TOKENS))
    final_context = input_len * _draw(rng, _CONTEXT_GROWTH)
    rounds: list[Round] = []
    while not rounds or prefix_len < final_context:
        output_len = math.ceil(_draw(rng, _OUTPUT_TOKENS))
        rounds.append(Round(prefix_len, input_len, output_len, *_draw_gap(rng)))
        prefix_len, input_len = rounds[-1].context_len, math.ceil(_draw(rng, _APPENDED_TOKENS))
    return tuple(rounds)


def _draw_gap(rng: np.random.Generator) -> tuple[float, str]:
    if rng.random() < _HUMAN_SHARE:
        return _draw(rng, _HUMAN_TIME_S), HUMAN
    # Tools have no names, because a tool-aware policy would learn from invented names.
    log_times = [math.log(seconds) for seconds in _TOOL_TIME_S.values()]
    return math.exp(np.interp(rng.random(), list(_TOOL_TIME_S), log_times)), UNNAMED_TOOL


def _draw(rng: np.random.Generator, distribution: _LogNormal) -> float:
    median, sigma = distribution
    return rng.lognormal(math.log(median), sigma)
