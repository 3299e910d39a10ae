"""The whole campaign, on measurements generated from known costs."""

import copy
from statistics import median

import numpy as np
import pytest
from msgspec.structs import replace

from coda_calibration import fit, shapes
from coda_calibration.measurements import Measurements, read_measurements
from coda_calibration.validate import calibrate
from coda_sglang.attention.cohorts import BALANCED, COHORT, SINGLE, Planner
from coda_sglang.errors import CommandError
from tests.support import generated_device as true
from tests.support.generated_device import DEPLOYMENT, GeneratedDevice, measure


@pytest.fixture(scope="module")
def measured():
    return measure(GeneratedDevice())


@pytest.fixture(scope="module")
def result(measured):
    return calibrate(measured)


def unseen_batches(count=200):
    random, limits = np.random.default_rng(99), shapes.Limits.of(DEPLOYMENT)
    sizes = zip(
        random.integers(4, 128, count), random.integers(20_000, 300_000, count), strict=True
    )
    return [shapes.mixed_lengths(random, limits, n, total, 1.0) for n, total in sizes]


def paths_taken(profile):
    planner = Planner("auto", profile.attention.costs())
    return {planner.plan(lengths).path for lengths in unseen_batches()}


def test_known_state_costs_are_recovered(result):
    costs, decode = result.profile.cost_model(), result.profile.decode_cost()
    for tokens in (16, 700, 30_000, 300_000):
        assert costs.restore(tokens) == pytest.approx(true.restore_ms(tokens), rel=0.1)
        assert costs.load(tokens) == pytest.approx(true.load_ms(tokens), rel=0.1)
    for shape in ((1, 0), (3000, 0), (5, 100_000), (700, 60_000), (8192, 90_000)):
        assert costs.prefill_ms(*shape) == pytest.approx(true.prefill_ms(*shape), rel=0.1)
    for lengths in ([500], [45_000] * 7, [900] * 100):
        step_ms = decode.step_ms(len(lengths), sum(lengths))
        assert step_ms == pytest.approx(true.decode_ms(lengths), rel=0.1)


def test_a_slow_spell_does_not_bend_a_curve():
    class Disturbed(GeneratedDevice):
        def prefill(self, new, prefix, runs):
            answer = super().prefill(new, prefix, runs)
            is_slow = sum(call[0] == "prefill" for call in self.calls) <= 14
            return answer._replace(ms=[ms * (1.5 if is_slow else 1) for ms in answer.ms])

    costs = calibrate(measure(Disturbed(), paths=[])).profile.cost_model()
    assert costs.prefill_ms(2048, 0) == pytest.approx(true.prefill_ms(2048, 0), rel=0.1)


def test_a_curve_never_decreases_and_goes_on_at_its_last_positive_slope():
    sizes = [100, 200, 300, 400]
    curve = fit.fit_curve(sizes, [1.0, 2.0, 4.0, 3.0], sizes)[0].curve()
    assert 3 < curve(300) == curve(400) < 4
    assert curve(500) - curve(400) == pytest.approx(curve(300) - curve(200))


def test_attention_follows_the_papers_protocol(measured):
    roles = [sample.role for sample in measured.attention.values()]
    assert min(map(roles.count, ("fitting", "calibration", "validation"))) >= 30
    assert len({tuple(sample.lengths) for sample in measured.attention.values()}) == len(roles)
    for sample in measured.attention.values():
        assert len(sample.single) == 2 * 5
        assert max(sample.single) < 2 * median(sample.single), "a warm-up was kept"


def test_validation_samples_do_not_move_the_fit(measured, result):
    altered = copy.deepcopy(measured)
    for table in (altered.prefill, altered.decode, altered.restore, altered.load):
        for sample in fit.with_role(table, "validation"):
            sample.ms[:] = [3 * ms for ms in sample.ms]
    for sample in fit.with_role(altered.attention, "validation"):
        sample.single[:] = [3 * ms for ms in sample.single]
    again = calibrate(altered)
    assert again.profile == result.profile
    assert median(again.comparisons[0].errors) > 0.5 > 0.1 > median(result.comparisons[0].errors)


def test_real_gains_are_taken_and_are_real():
    device = GeneratedDevice()
    planner = Planner("auto", calibrate(measure(device, paths=[COHORT])).profile.attention.costs())
    plans = [(lengths, planner.plan(lengths)) for lengths in unseen_batches()]
    splits = [(lengths, len(plan.short)) for lengths, plan in plans if plan.path == COHORT]
    assert len(splits) > len(plans) / 2
    assert all(device.split_ms(*split) < device.launch_ms(split[0]) for split in splits)


def test_the_faster_of_two_winning_paths_is_taken(result):
    planner = Planner("auto", result.profile.attention.costs())
    assert [verdict.reason_off for verdict in result.verdicts] == [None, None]
    assert planner.plan([2000] * 30 + [100_000]).path == BALANCED


def test_nothing_is_predicted_outside_the_measured_domain(result):
    planner = Planner("auto", result.profile.attention.costs())
    assert planner.plan([2000] * 200 + [100_000]).path == SINGLE


@pytest.mark.parametrize("seed", range(4))
def test_no_path_is_accepted_where_the_gain_is_noise(seed):
    def same_ms(lengths):
        return sum(lengths) * 5e-5

    measured = measure(GeneratedDevice(same_ms, same_ms, drift=0.2, seed=seed))
    gains = [s.gain(ms) for s in measured.attention.values() for ms in s.cuts.values()]
    assert np.mean(np.array(gains) > 0.05) > 0.25, "the noise should look like gains"
    # The error bounds alone must reject them, without the validation set.
    planner = Planner("auto", fit.fit_attention(measured).costs())
    assert {planner.plan(lengths).path for lengths in unseen_batches()} == {SINGLE}


@pytest.mark.parametrize(("wrong", "right"), [(COHORT, BALANCED), (BALANCED, COHORT)])
def test_a_path_that_disagrees_with_the_stock_back_end_is_never_enabled(wrong, right):
    result = calibrate(measure(GeneratedDevice(distance={wrong: 0.3})))
    assert paths_taken(result.profile) - {SINGLE} == {right}
    assert any("differs" in (v.reason_off or "") for v in result.verdicts if v.path == wrong)


def test_a_path_whose_wins_fail_validation_is_left_out(measured):
    altered = copy.deepcopy(measured)
    for sample in fit.with_role(altered.attention, "validation")[::3]:
        sample.balanced[:] = [1.1 * ms for ms in sample.single]
    assert paths_taken(calibrate(altered).profile) - {SINGLE} == {COHORT}


def test_an_interrupted_run_asks_only_for_what_is_missing(tmp_path):
    class Interrupted(GeneratedDevice):
        def decode(self, *order):
            if len(self.calls) >= 300:
                raise KeyboardInterrupt
            return super().decode(*order)

    whole, first, second = GeneratedDevice(noise=0), Interrupted(noise=0), GeneratedDevice(noise=0)
    expected, saved = measure(whole), Measurements(deployment=DEPLOYMENT)
    with pytest.raises(KeyboardInterrupt):
        measure(first, saved)
    saved.write(tmp_path / "raw.json")
    assert measure(second, read_measurements(tmp_path / "raw.json")) == expected
    assert first.calls + second.calls == whole.calls


def test_only_what_the_server_has_is_measured():
    device, bare = GeneratedDevice(), replace(DEPLOYMENT.binding, host_tier=None, storage_tier=None)
    profile = calibrate(measure(device, binding=bare, paths=[])).profile
    assert {call[0] for call in device.calls} == {"prefill", "decode"}
    assert (profile.restore, profile.load, profile.attention) == (None, None, None)


@pytest.mark.parametrize("requests", [1, 3, 4])
def test_a_server_that_runs_few_requests_is_calibrated(requests):
    worker = replace(DEPLOYMENT.worker, max_running_requests=requests)
    measured = measure(GeneratedDevice(), worker=worker)
    samples = [*measured.decode.values(), *measured.attention.values()]
    assert max(len(sample.lengths) for sample in samples) == requests
    assert (calibrate(measured).profile.attention is None) == (requests < 4)


def test_a_pool_too_small_to_measure_is_refused():
    with pytest.raises(CommandError, match="--max-total-tokens"):
        measure(GeneratedDevice(), worker=replace(DEPLOYMENT.worker, device_tokens=500))
