"""Turns a trace's sessions into an endless, seeded sequence of sessions made of token ids."""

import enum
import itertools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
from msgspec.structs import replace

from coda_sglang.errors import CommandError
from coda_sglang.lab.load.scenario import WorkloadOptions
from coda_sglang.lab.load.steady import SteadyState
from coda_sglang.lab.traces.trace import Round, Session, SubAgent

SAFE_TOKEN_IDS = range(32, 1000)
"""These ids exist in the smallest vocabularies, and lie above the usual special tokens."""
_SUB_AGENT_STRIDE = 10**9
"""A sub-agent's number is its root's plus a multiple of this, so no drawn session has it."""
_OWN_PREAMBLE_SHARE = 0.1
"""Sessions diverge in this last share of the preamble, where agents put a folder or a date."""


class Stream(enum.IntEnum):
    """Each use of randomness has its own stream, so changing one setting leaves the rest alone."""

    ORDER = 1
    ROUNDING = 2
    PREAMBLE = 3
    TOKENS = 4
    ARRIVALS = 5
    STEADY = 6
    PREAMBLE_END = 7

    def generator(self, seed: int, index: int = 0, salt: int = 0) -> np.random.Generator:
        return np.random.default_rng([seed, self.value, index, salt])


class Selection(msgspec.Struct, frozen=True, kw_only=True):
    """How many of a trace's sessions the limits kept, dropped and cut."""

    trace_sessions: int
    kept_sessions: int
    dropped_sessions: int
    cut_sessions: int
    """Kept, but ended early by `max_context`."""


def select_sessions(
    sessions: Sequence[Session], options: WorkloadOptions
) -> tuple[list[Session], Selection]:
    kept = []
    cut = most_rounds = 0
    sessions = [s for s in sessions if not (options.sub_agents and s.is_sub_agent)]
    for session in sessions:
        fitting = _rounds_that_fit(session, options)
        most_rounds = max(most_rounds, fitting)
        if fitting >= options.min_rounds:
            cut += fitting < len(session.rounds)
            kept.append(_limited(session, options))
    if not kept:
        remedies = [f"lower --min-rounds to {most_rounds}"] if most_rounds else []
        if not remedies or any(len(session.rounds) >= options.min_rounds for session in sessions):
            remedies.append("raise --max-context")
        raise CommandError(
            f"none of the {len(sessions):,} sessions has {options.min_rounds} rounds within "
            f"{options.max_context:,} tokens; {' or '.join(remedies)}"
        )
    return kept, Selection(
        trace_sessions=len(sessions),
        kept_sessions=len(kept),
        dropped_sessions=len(sessions) - len(kept),
        cut_sessions=cut,
    )


def longest_request(sessions: Sequence[Session]) -> int:
    """The most tokens of any round, those of sub-agents included."""
    own = (round_.context_len for session in sessions for round_ in session.rounds)
    children = [child.session for session in sessions for child in session.sub_agents]
    return max(*own, longest_request(children) if children else 0)


def _rounds_that_fit(session: Session, options: WorkloadOptions) -> int:
    too_long = (at for at, r in enumerate(session.rounds) if r.context_len > options.max_context)
    return next(too_long, len(session.rounds))


def _limited(session: Session, options: WorkloadOptions) -> Session:
    rounds = session.rounds[: _rounds_that_fit(session, options)][: options.max_rounds]
    started = (c for c in session.sub_agents if options.sub_agents and c.round < len(rounds))
    children = (replace(child, session=_limited(child.session, options)) for child in started)
    return replace(
        session, rounds=rounds, sub_agents=tuple(c for c in children if c.session.rounds)
    )


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: "array[int]"
    repeated: int
    """How many leading tokens come from the session's previous prompt and reply."""
    reusable: int
    """How many of those the server has computed KV for. A reply's last token has none."""


class SessionInstance:
    """One replay of a trace's session, with its own random tokens."""

    def __init__(
        self,
        number: int,
        session: Session,
        preamble: "array[int]",
        token_ids: range,
        rng: np.random.Generator,
        client_id: str,
    ) -> None:
        self.number, self.client_id = number, client_id
        self.seat = 0
        # Keyed by the round whose reply starts them. Their delays are already scaled.
        self.sub_agents: dict[int, list[tuple[SubAgent, SessionInstance]]] = {}
        # Whether the first round stands for a history from before the run.
        self.starts_midway = False
        self.trace_id = session.id
        self.rounds = session.rounds
        self._preamble = preamble
        self._token_ids = token_ids
        self._rng = rng
        self._history = array("q")

    def make_prompt(self, round_index: int) -> Prompt:
        round_ = self.rounds[round_index]
        ids = self._history[: round_.prefix_len]
        repeated = len(ids)
        # The last token is fresh, so that even a short prompt belongs to one session.
        ids += self._preamble[repeated : round_.prompt_len - 1]
        ids += _draw_tokens(self._rng, self._token_ids, round_.prompt_len - len(ids))
        return Prompt(ids, repeated, min(repeated, max(len(self._history) - 1, 0)))

    def remember(self, prompt: Prompt, reply_ids: Sequence[int]) -> None:
        self._history = prompt.ids + array("q", reply_ids)


class Workload:
    """The sessions that pass the limits, in seeded order, reshuffled each time they run out.

    `token_salt` changes every token and nothing else.
    """

    def __init__(
        self,
        sessions: Sequence[Session],
        options: WorkloadOptions,
        token_ids: range = SAFE_TOKEN_IDS,
        token_salt: int = 0,
    ) -> None:
        self.options = options
        self.sessions, self.selection = select_sessions(sessions, options)
        self._token_ids = token_ids
        self._token_salt = token_salt
        self._preamble = _draw_tokens(
            Stream.PREAMBLE.generator(options.seed, salt=token_salt),
            token_ids,
            round(options.preamble_tokens * options.length_scale),
        )

    def draw(self, number: int) -> SessionInstance:
        """Returns the session at this position of the sequence, whatever was drawn before."""
        seed = self.options.seed
        lap, place = divmod(number, len(self.sessions))
        order = Stream.ORDER.generator(seed, lap).permutation(len(self.sessions))
        return self.play(number, self.sessions[order[place]])

    @cached_property
    def steady_state(self) -> SteadyState:
        return SteadyState(self.sessions, self.options, Stream.STEADY.generator(self.options.seed))

    def starts_s(self) -> list[float]:
        """Returns each session's recorded start time, relative to the earliest."""
        for session in self.sessions:
            if session.start_s is None:
                raise CommandError(f"--as-recorded: session {session.id!r} has no arrival_time")
        starts_s = [session.start_s or 0.0 for session in self.sessions]
        first_s = min(starts_s)
        return [(start_s - first_s) * self.options.time_scale for start_s in starts_s]

    def play(self, number: int, session: Session) -> SessionInstance:
        return self._play_tree(session, itertools.count(number, _SUB_AGENT_STRIDE))

    def _play_tree(self, session: Session, numbers: Iterator[int]) -> SessionInstance:
        instance = self._play_alone(next(numbers), session)
        for child in session.sub_agents:
            resume_s = child.resume_after_s
            scaled = replace(
                child,
                start_after_s=self._scale_gap(child.start_after_s),
                resume_after_s=None if resume_s is None else self._scale_gap(resume_s),
            )
            played = self._play_tree(child.session, numbers)
            instance.sub_agents.setdefault(child.round, []).append((scaled, played))
        return instance

    def _scale_gap(self, gap_s: float) -> float:
        return min(gap_s, self.options.max_gap_s) * self.options.time_scale

    def _play_alone(self, number: int, session: Session) -> SessionInstance:
        seed = self.options.seed
        dither = Stream.ROUNDING.generator(seed, number).random(len(session.rounds))
        scaled = Session(session.id, tuple(map(self._scale, session.rounds, dither.tolist())))
        rng = Stream.TOKENS.generator(seed, number, self._token_salt)
        client_id = f"coda-{seed}-{self._token_salt}-{number}"
        own_share = Stream.PREAMBLE_END.generator(seed, number).uniform(0, _OWN_PREAMBLE_SHARE)
        preamble = self._preamble[: round(len(self._preamble) * (1 - own_share))]
        return SessionInstance(number, scaled, preamble, self._token_ids, rng, client_id)

    def _scale(self, round_: Round, dither: float) -> Round:
        scale = self.options.length_scale
        prefix_len = round(round_.prefix_len * scale)
        return replace(
            round_,
            prefix_len=prefix_len,
            input_len=max(1, round(round_.prompt_len * scale) - prefix_len),
            # Replies are short once scaled, so rounding to nearest would bias their sum.
            output_len=max(1, int(round_.output_len * scale + dither)),
            gap_s=self._scale_gap(round_.gap_s),
        )


def _draw_tokens(rng: np.random.Generator, token_ids: range, count: int) -> "array[int]":
    return array("q", rng.integers(token_ids.start, token_ids.stop, count, np.int64).tobytes())
