"""Figures that others measured on real GPUs and published. docs/benchmarks.md credits them."""

from __future__ import annotations

from typing import NamedTuple


class Server(NamedTuple):
    name: str
    engine: str
    model: str
    gpu: str
    tp_size: int
    accept_length: float = 1.0
    # Its clients were trees of sessions, each of which can have several requests running.
    has_sub_agents: bool = True


class Steady(NamedTuple):
    """Means over a run in which a fixed number of agents were at work."""

    server: Server
    agents: int
    output_tps: float
    # For each output token, the prefills that interrupt a reply included.
    token_ms: float
    prompt_tokens: float
    reply_tokens: float
    reuse: float
    # Where the source logs each request: the mean batch that a reply ran in, and its contexts.
    batch: float | None = None
    running_context_tokens: float | None = None


class Collapse(NamedTuple):
    """A run of `CODER` from the sessions' first rounds, with gaps of at most 10 s."""

    sessions: int
    host_tokens: int
    reuse: float
    # The first third of it is a warm-up.
    length_s: float = 1800.0


# zetxqx/thunderagent-original-verification, at ae1ef70, 74e0d19, b627624 and 6aa00fa.
CODER = Server("Qwen3-Coder-30B, 2 H100", "vLLM", "Qwen3-Coder-30B-A3B-Instruct-FP8", "h100", 2)
CODER_POOL_TOKENS = 2_237_040
# Sessions of three turns that start within 10 s and do not fit the pool, and their time to finish.
THRASH_SESSIONS, THRASH_TURNS, THRASH_S = 80, ((61_204, 39), (29, 51), (29, 52)), 457.5
# In the run of 32 sessions: the rounds that each played, the mean context that each then held, and
# the mean reply.
COLLAPSE_ROUNDS, COLLAPSE_SESSION_TOKENS, COLLAPSE_REPLY_TOKENS = 27, 70_000, 737
COLLAPSES = [
    Collapse(12, 0, 0.952),
    Collapse(32, 0, 0.045),
    Collapse(128, 0, 0.0),
    Collapse(128, 8_738_133, 0.856),
    Collapse(192, 8_738_133, 0.093, length_s=2700.0),
]


def _coder(
    agents: int, requests: int, out: float, total: float, hit: float, logged: tuple[float, ...]
) -> Steady:
    """An hour's run. The rates are for each GPU, and `logged` is from its log of requests."""
    reply, prompt = (2 * 3600 * tps / requests for tps in (out, total - out))
    token_ms, batch, context = logged
    return Steady(CODER, agents, 2 * out, token_ms, prompt, reply, hit, batch, context)


# SemiAnalysisAI/InferenceX, pull request 3200.
QWEN = Server("Qwen3.5-397B, 8 H200", "SGLang", "Qwen3.5-397B-A17B-FP8", "h200", 8, 3.39)


def _qwen(agents: int, out: float, total: float, token_ms: float) -> Steady:
    """Neither lengths nor reuse were published. These are those of `_coder`, on a like corpus."""
    reply, reuse = 950, 0.95
    return Steady(QWEN, agents, 8 * out, token_ms, reply * (total - out) / out, reply, reuse)


# The same repository, pull request 1103. DeepSeek-V3.1 has the layers of the R1 that was run.
R1 = Server("DeepSeek-R1, 4 B200", "vLLM", "DeepSeek-V3.1-NVFP4", "b200", 4, 1.0, False)

STEADY = [
    _coder(4, 638, 91.5, 8_020, 0.953, (8.5, 2.4, 128_000)),
    _coder(12, 1_361, 170, 18_800, 0.933, (18.9, 7.7, 125_000)),
    _coder(16, 1_156, 144, 16_500, 0.847, (38.2, 12.8, 128_000)),
    _coder(24, 822, 76.9, 9_390, 0.297, (114.4, 20.1, 100_000)),
    _qwen(2, 24.36, 2_248, 3.61),
    _qwen(4, 33.12, 3_019, 4.10),
    _qwen(8, 48.56, 4_945, 5.15),
    _qwen(10, 58.71, 5_963, 6.06),
    _qwen(12, 71.00, 7_728, 6.87),
    _qwen(16, 86.66, 9_856, 8.93),
    _qwen(20, 99.30, 11_636, 10.75),
    _qwen(24, 110.21, 13_520, 13.19),
    Steady(R1, 1, 71.4, 8.67, 75_980, 2_880, 0.949),
    Steady(R1, 4, 211.1, 12.61, 80_839, 3_091, 0.925),
    Steady(R1, 8, 294.8, 18.94, 79_009, 3_345, 0.898),
    Steady(R1, 16, 370.2, 32.50, 73_466, 3_202, 0.873),
    Steady(R1, 48, 215.7, 83.35, 75_782, 2_716, 0.0),
    Steady(R1, 48, 330.4, 51.53, 79_242, 3_039, 0.766),
]
