import math
from fractions import Fraction
from statistics import fmean, pstdev

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coda_sglang.attention.cohorts import (
    BALANCED,
    COHORT,
    SINGLE,
    Plan,
    Planner,
    feasible_cuts,
)
from coda_sglang.attention.cost import (
    ANY_SHAPE,
    AttentionCosts,
    Batch,
    Domain,
    DurationModel,
    DurationWeights,
    GainModel,
    GainWeights,
)

FIGURE_8 = [k * 1000 for k in (10, 89, 66, 14, 43, 30, 25, 30)]
SLOTS = 12


def duration(domain=ANY_SHAPE, error=0.0, **weights):
    return DurationModel(DurationWeights(**weights), domain, error, SLOTS)


def gain(domain=ANY_SHAPE, error=0.0, **weights):
    return GainModel(GainWeights(**weights), domain, error, SLOTS)


def plan(lengths, *models, **named):
    return Planner("auto", AttentionCosts(*models, **named)).plan(lengths)


PADDED = duration(padded=1e-3)


def tail(lengths):
    return max(lengths) / max(SLOTS - len(lengths) + 1, 1)


def duration_features(lengths):
    n, total, longest = len(lengths), sum(lengths), max(lengths)
    variation = pstdev(lengths) / fmean(lengths)
    return [1, n, math.log2(total), longest, variation, total, n * longest, tail(lengths)]


def gain_features(lengths, cut):
    short, long = sorted(lengths)[:cut], sorted(lengths)[cut:]
    logs = sum(lengths), max(lengths), max(lengths) / min(lengths), sum(short), sum(long), short[-1]
    total, longest, ratio, *of_cohorts = map(math.log2, logs)
    padded = (cut * short[-1] + len(long) * long[-1]) / (len(lengths) * long[-1])
    return [
        *(1, len(lengths), total, longest, pstdev(lengths) / fmean(lengths), ratio),
        *(cut / len(lengths), *of_cohorts, padded, (tail(short) + tail(long)) / tail(lengths)),
    ]


def dot(weights, features):
    return sum(w * f for w, f in zip(weights, features, strict=True))


def brute_force(lengths, costs):
    """The conservative gain of every allowed cut, straight from Appendix A."""
    n, ordered = len(lengths), sorted(lengths)

    def ms(model, part):
        inside = model.domain.holds(len(part), sum(part), max(part))
        return dot(model.weights, duration_features(part)) if inside else math.inf

    def of_cut(cut):
        if costs.paired:
            return dot(costs.paired.weights, gain_features(lengths, cut)) - costs.paired.error
        lower = ms(costs.single, ordered) * (1 - costs.single.error)
        upper = ms(costs.cohort, ordered[:cut]) + ms(costs.cohort, ordered[cut:])
        return (lower - upper * (1 + costs.cohort.error) - 0.3) / lower

    if n < 4 or max(lengths) / min(lengths) < 1.5:
        return {}
    return {k: of_cut(k) for k in range(n) if min(k, n - k) >= max(2, Fraction("0.35") * n)}


batches = st.lists(st.integers(1, 131_072), min_size=1, max_size=40)
errors = st.floats(0, 0.1)
durations = st.builds(
    duration,
    domain=st.sampled_from([ANY_SHAPE, Domain((3, 12), (1000, 600_000), (500, 131_072))]),
    error=errors,
    constant=st.floats(0.01, 1),
    **dict.fromkeys(("requests", "log_total", "variation"), st.floats(0, 0.1)),
    **dict.fromkeys(("longest", "total", "padded", "tail"), st.floats(0, 1e-4)),
)
gains = st.builds(gain, error=errors, **dict.fromkeys(GainWeights._fields, st.floats(-0.05, 0.05)))


@settings(max_examples=300)
@given(batches, durations, st.none() | gains)
def test_the_plan_is_the_best_that_brute_force_finds(lengths, model, paired):
    costs = AttentionCosts(DurationModel(model.weights, ANY_SHAPE, 0.02, SLOTS), model, paired)
    by_cut, chosen = brute_force(lengths, costs), Planner("auto", costs).plan(lengths)
    best = max(by_cut.values(), default=-math.inf)

    if chosen.path == SINGLE:
        assert best < 0.05 + 1e-9
    else:
        assert best > 0.05 - 1e-9
        assert by_cut[len(chosen.short)] == pytest.approx(best, abs=1e-6)
        assert sorted([*chosen.short, *chosen.long]) == list(range(len(lengths)))
        assert [lengths[row] for row in (*chosen.short, *chosen.long)] == sorted(lengths)


@given(batches.filter(lambda lengths: len(lengths) > 3))
def test_features_for_a_fit_are_as_defined(lengths):
    assert DurationModel.features(lengths, SLOTS) == pytest.approx(
        duration_features(lengths), abs=1e-6
    )
    assert GainModel.features(lengths, 2, SLOTS) == pytest.approx(
        gain_features(lengths, 2), abs=1e-6
    )


@given(batches.filter(lambda lengths: len(lengths) > 3))
def test_a_cuts_time_is_the_sum_of_its_cohorts(lengths):
    model, ordered = duration(variation=1.0, log_total=0.1, tail=1e-5), sorted(lengths)
    cuts = feasible_cuts(len(lengths))
    expected = [
        sum(dot(model.weights, duration_features(part)) for part in (ordered[:k], ordered[k:]))
        for k in cuts
    ]
    assert model.split_ms(Batch(ordered), cuts) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    "planner", [Planner("cohort"), Planner("auto", AttentionCosts(*[PADDED] * 2))]
)
def test_figure_8_is_cut_after_its_fifth_request(planner):
    assert planner.plan(FIGURE_8) == Plan(COHORT, [0, 3, 6, 5, 7], [4, 2, 1])


@pytest.mark.parametrize(
    ("requests", "cuts"),
    [(3, []), (4, [2]), (6, [3]), (8, [3, 4, 5]), (20, range(7, 14)), (180, range(63, 118))],
)
def test_each_cohort_has_two_requests_and_35_percent(requests, cuts):
    assert list(feasible_cuts(requests)) == list(cuts)


@pytest.mark.parametrize(
    ("lengths", "path"),
    [
        pytest.param([], SINGLE, id="empty"),
        pytest.param([100, 100, 9000], SINGLE, id="three requests"),
        pytest.param([100, 100, 149, 149], SINGLE, id="ratio under 1.5"),
        pytest.param([100, 100, 150, 150], COHORT, id="ratio of 1.5"),
        pytest.param([0, 100, 150, 150], SINGLE, id="no context"),
    ],
)
def test_a_forced_split_keeps_the_gates_on_the_batch(lengths, path):
    assert Planner("cohort").plan(lengths).path == path


@pytest.mark.parametrize(
    ("single", "cohort", "path"),
    [
        pytest.param(duration(constant=10), duration(constant=4.59), COHORT, id="5.2%"),
        pytest.param(duration(constant=10), duration(constant=4.61), SINGLE, id="4.8%"),
        pytest.param(duration(constant=10, error=0.01), duration(constant=4.59), SINGLE, id="low"),
        pytest.param(duration(constant=10), duration(constant=4.59, error=0.01), SINGLE, id="high"),
        pytest.param(duration(constant=10), duration(constant=-1), SINGLE, id="negative cohort"),
        pytest.param(duration(constant=-10), duration(constant=1), SINGLE, id="negative whole"),
    ],
)
def test_durations_must_gain_5_percent_after_their_errors_and_the_launch(single, cohort, path):
    assert plan(FIGURE_8, single, cohort).path == path


@pytest.mark.parametrize(("error", "path"), [(0.04, COHORT), (0.06, SINGLE)])
def test_a_paired_model_decides_in_place_of_durations(error, path):
    assert plan(FIGURE_8, PADDED, PADDED, gain(constant=0.1, error=error)).path == path


@pytest.mark.parametrize(("requests", "cut"), [(20, 10), (21, 10)])
def test_ties_go_to_the_more_balanced_cut_and_then_the_smaller(requests, cut):
    lengths = list(range(100, 100 * requests + 1, 100))
    assert len(plan(lengths, PADDED, paired=gain(constant=0.5)).short) == cut
    assert len(plan(lengths, duration(constant=10), duration(constant=1)).short) == cut


@pytest.mark.parametrize(
    "domain",
    [
        Domain((9, 64), (1, 10**6), (1, 10**6)),
        Domain((1, 7), (1, 10**6), (1, 10**6)),
        Domain((1, 64), (1, 300_000), (1, 10**6)),
        Domain((1, 64), (1, 10**6), (1, 88_999)),
    ],
)
def test_outside_the_measured_domain_there_is_one_launch(domain):
    single = Plan(reason="no_gain" if domain.requests == (1, 64) else "batch_size")
    assert plan(FIGURE_8, duration(domain, padded=1e-3), PADDED) == single
    assert plan(FIGURE_8, PADDED, paired=gain(domain, constant=0.5)) == single
    assert plan(FIGURE_8, PADDED, balanced=duration(domain, constant=1)) == single


@pytest.mark.parametrize(
    ("balanced", "path"),
    [
        (duration(constant=400), BALANCED),
        (duration(constant=400, error=0.1), COHORT),
        (duration(constant=420), COHORT),
    ],
)
def test_auto_takes_the_path_with_the_larger_gain(balanced, path):
    # The best cut takes 417.3 ms.
    assert plan(FIGURE_8, PADDED, PADDED, balanced=balanced).path == path


def test_without_a_profile_only_a_forced_path_is_taken():
    assert Planner("auto").plan(FIGURE_8) == Plan(reason="batch_size")
    assert Planner("off", AttentionCosts(PADDED, PADDED)).plan(FIGURE_8) == Plan(
        reason="batch_size"
    )
    assert Planner("balanced").plan([7]) == Plan(BALANCED)


def test_a_batch_of_similar_lengths_is_not_split_and_says_why():
    assert Planner("cohort").plan([100, 110, 120, 149]) == Plan(reason="similar_lengths")


def test_a_path_that_the_back_end_lacks_is_never_taken():
    costs = AttentionCosts(PADDED, PADDED, balanced=duration(constant=1))
    assert Planner("auto", costs, [COHORT]).plan(FIGURE_8).path == COHORT
    assert Planner("cohort", None, [BALANCED]).plan(FIGURE_8) == Plan(reason="batch_size")


def test_batch_sizes_that_cannot_win_have_no_paths():
    single = duration(Domain((1, 64), (1, 10**7), (1, 10**6)), padded=1e-3)
    planner = Planner("auto", AttentionCosts(single, single, split_from_requests=48))
    spans = (1, 47), (41, 48), (57, 72), (65, 72)
    assert [planner.paths(*span) for span in spans] == [[], [COHORT], [COHORT], []]
    assert planner.plan(FIGURE_8) == Plan(reason="batch_size")


def test_a_range_that_ends_before_it_starts_is_refused():
    with pytest.raises(ValueError, match="requests"):
        Domain((8, 4), (1, 2), (1, 2))


def test_forced_balanced_has_a_path_for_an_idle_batch():
    assert Planner("balanced").plan([]).path == "balanced"
