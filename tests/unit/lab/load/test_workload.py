from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coda_sglang.errors import CommandError
from coda_sglang.lab.load.scenario import WorkloadOptions
from coda_sglang.lab.load.workload import Selection, Workload, longest_request, select_sessions
from coda_sglang.lab.traces.synthetic import synthetic_sessions
from coda_sglang.lab.traces.trace import UNNAMED_TOOL, Round, Session, SubAgent
from coda_sglang.policy.sessions.session import common_length


def growing(name, rounds, gap_s=1.0):
    """Its context is 100 tokens after the first round, 200 after the second, and so on."""
    return Session(name, tuple(Round(100 * index, 90, 10, gap_s) for index in range(rounds)))


SESSIONS = [growing(str(number), 6) for number in range(10)]


def test_a_session_ends_before_its_first_long_round_and_short_ones_are_dropped():
    rewritten = Session("rewritten", (*growing("", 7).rounds, Round(0, 10, 1)))
    late_reply = Session("reply over the limit", (*growing("", 4).rounds, Round(400, 90, 111)))
    sessions = [growing("short", 4), growing("whole", 5), rewritten, late_reply]
    kept, selection = select_sessions(sessions, WorkloadOptions(max_context=600))
    assert [(s.id, len(s.rounds)) for s in kept] == [("whole", 5), ("rewritten", 6)]
    assert selection == Selection(
        trace_sessions=4, kept_sessions=2, dropped_sessions=2, cut_sessions=1
    )


def test_max_rounds_shortens_sessions_without_dropping_them():
    kept, _ = select_sessions(SESSIONS, WorkloadOptions(max_rounds=2))
    assert [len(session.rounds) for session in kept] == [2] * 10


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"min_rounds": 7}, "lower --min-rounds to 6"),
        ({"max_context": 50}, "raise --max-context"),
        ({"max_context": 200}, "lower --min-rounds to 2 or raise --max-context"),
    ],
)
def test_an_empty_selection_names_the_option_to_change(options, remedy):
    with pytest.raises(CommandError, match=f"; {remedy}$"):
        Workload(SESSIONS, WorkloadOptions(**options))


def test_the_order_depends_on_the_seed_alone_and_each_lap_has_every_session():
    def order(workload):
        return [workload.draw(number).trace_id for number in range(20)]

    plain = order(Workload(SESSIONS, WorkloadOptions(seed=1)))
    scaled = WorkloadOptions(seed=1, length_scale=0.1, time_scale=0)
    assert order(Workload(SESSIONS, scaled, range(16, 99), token_salt=7)) == plain
    assert order(Workload(SESSIONS, WorkloadOptions(seed=2))) != plain
    assert sorted(plain[:10]) == sorted(plain[10:]) == list("0123456789")
    assert plain[:10] != plain[10:]


def test_sessions_share_only_the_preamble_and_part_from_it_at_different_tokens():
    workload = Workload(SESSIONS[:1], WorkloadOptions(preamble_tokens=80, length_scale=0.5))
    prompts = [workload.draw(number).make_prompt(0).ids for number in range(20)]
    assert {len(prompt) for prompt in prompts} == {45}
    shared = {common_length(*pair) for pair in combinations(prompts, 2)}
    assert len(shared) > 2 and shared <= set(range(36, 41))


def test_tokens_repeat_for_a_seed_unless_salted():
    def prompt(salt):
        return Workload(SESSIONS, WorkloadOptions(), token_salt=salt).draw(3).make_prompt(0).ids

    assert prompt(0) == prompt(0) != prompt(1)


def test_gaps_are_capped_before_they_are_scaled():
    workload = Workload([growing("a", 5, gap_s=1000)], WorkloadOptions(time_scale=0.1))
    assert workload.draw(0).rounds[0].gap_s == pytest.approx(30)


def test_scaled_outputs_are_unbiased():
    workload = Workload(SESSIONS, WorkloadOptions(length_scale=1 / 8))
    outputs = [r.output_len for number in range(500) for r in workload.draw(number).rounds]
    assert np.mean(outputs) == pytest.approx(10 / 8, rel=0.03)


LENGTHS = st.integers(0, 200)


@settings(deadline=None, derandomize=True)
@given(
    st.lists(st.builds(Round, LENGTHS, LENGTHS, LENGTHS), min_size=1, max_size=6),
    st.sampled_from([1, 0.3, 0.01]),
    LENGTHS,
)
def test_prompts_repeat_the_last_prompt_and_the_real_reply(rounds, scale, preamble):
    options = WorkloadOptions(min_rounds=1, length_scale=scale, preamble_tokens=preamble)
    session = Workload([Session("a", tuple(rounds))], options, range(16, 32)).draw(0)
    history = []
    for index, (original, scaled) in enumerate(zip(rounds, session.rounds, strict=True)):
        prompt = session.make_prompt(index)
        assert abs(len(prompt.ids) - original.prompt_len * scale) <= 1.5
        assert prompt.repeated == min(round(original.prefix_len * scale), len(history))
        assert prompt.ids[: prompt.repeated].tolist() == history[: prompt.repeated]
        fresh = prompt.ids[prompt.repeated :]
        assert fresh
        assert all(16 <= token < 32 for token in fresh)
        assert scaled.output_len >= 1
        reply = [1000 + index] * scaled.output_len
        session.remember(prompt, reply)
        history = prompt.ids.tolist() + reply


def test_the_synthetic_workload_is_seeded_and_has_the_papers_shape():
    assert synthetic_sessions(1, 3) == synthetic_sessions(1, 3) != synthetic_sessions(2, 3)
    sessions = synthetic_sessions(0, 1000)
    growth = [s.rounds[-1].prompt_len / s.rounds[0].prompt_len for s in sessions]
    tool_s = [r.gap_s for s in sessions for r in s.rounds if r.tool == UNNAMED_TOOL]
    assert np.percentile(growth, [50, 90]) == pytest.approx([4.45, 13.96], rel=0.15)
    assert np.percentile(tool_s, [50, 90, 95]) == pytest.approx([0.209, 8.866, 30.013], rel=0.1)


def test_the_longest_request_may_be_a_sub_agents():
    child = SubAgent(Session("child", (Round(0, 120_000, 1),)), 0, 0.0, None)
    assert longest_request([Session("parent", (Round(0, 1000, 7),), None, (child,))]) == 120_001
