"""Builds the profile, tests it on the validation set, and leaves out the paths that fail."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import median

from msgspec.structs import replace

from coda_calibration import fit
from coda_calibration.measurements import AttentionSample, Measurements
from coda_sglang.attention.cohorts import BALANCED, COHORT, Planner
from coda_sglang.attention.cost import AttentionCosts, Batch
from coda_sglang.profile import Attention, Profile

_LEAST_SHARE_FASTER = 0.9


@dataclass(frozen=True)
class Comparison:
    name: str
    # Measured and predicted: milliseconds, or the shares of time that a split saves.
    pairs: list[tuple[float, float]]
    is_gain: bool = False

    @property
    def errors(self) -> list[float]:
        return [
            abs(prediction - real) / (1 if self.is_gain else real)
            for real, prediction in self.pairs
        ]


@dataclass(frozen=True)
class Verdict:
    path: str
    shapes: int = 0
    # The measured gains on the validation shapes for which `auto` takes the path.
    gains: tuple[float, ...] = ()
    obstacle: str | None = None

    @property
    def faster(self) -> int:
        return sum(gain > 0 for gain in self.gains)

    @property
    def reason_off(self) -> str | None:
        if self.obstacle is not None:
            return self.obstacle
        if not self.gains:
            return "it is predicted to win on no validation shape"
        if self.faster < _LEAST_SHARE_FASTER * len(self.gains):
            return f"under {_LEAST_SHARE_FASTER:.0%} of its predicted wins were real"
        return None


@dataclass(frozen=True)
class Calibration:
    profile: Profile
    comparisons: list[Comparison]
    verdicts: list[Verdict]


def calibrate(measurements: Measurements) -> Calibration:
    attention = fit.fit_attention(measurements)
    profile = Profile(
        binding=measurements.deployment.binding,
        worker=measurements.deployment.worker,
        prefill=fit.fit_prefill(measurements),
        decode=fit.fit_decode(measurements),
        restore=fit.fit_transfer(measurements.restore),
        load=fit.fit_transfer(measurements.load),
        attention=attention,
    )
    costs = attention.costs() if attention else None
    verdicts = [_judge(path, costs, measurements) for path in measurements.deployment.paths]
    comparisons = _state_comparisons(profile, measurements)
    if attention and costs:
        comparisons += _attention_comparisons(costs, measurements)
        enabled = [verdict.path for verdict in verdicts if verdict.reason_off is None]
        profile = replace(profile, attention=_keep(enabled, attention, measurements))
    return Calibration(profile, [each for each in comparisons if each.pairs], verdicts)


def _judge(path: str, costs: AttentionCosts | None, measurements: Measurements) -> Verdict:
    if measurements.disagreement and path not in fit.agreeing_paths(measurements):
        distance = fit.worst_disagreement(measurements, path)
        return Verdict(path, obstacle=f"its output differs from SGLang's own by {distance:.0%}")
    if not (samples := fit.with_role(measurements.attention, "validation")):
        return Verdict(path, obstacle="the server's batches are too small to measure it")
    planner = Planner("auto", costs, [path])
    gains = []
    for sample in samples:
        plan = planner.plan(sample.lengths)
        if plan.path == COHORT:
            # The planner's cut was measured, unless another release took these measurements.
            gains.append(sample.gain(sample.cuts[_nearest_cut(sample, len(plan.short))]))
        elif plan.path == BALANCED and sample.balanced:
            gains.append(sample.gain(sample.balanced))
    return Verdict(path, len(samples), tuple(gains))


def _nearest_cut(sample: AttentionSample, cut: int) -> int:
    return min(sample.cuts, key=lambda measured: abs(measured - cut))


def _keep(paths: list[str], attention: Attention, measurements: Measurements) -> Attention:
    if BALANCED not in paths:
        attention = replace(attention, balanced=None)
    if COHORT not in paths:
        return replace(attention, cohort=None, paired=None)
    planner = Planner("auto", attention.costs(), [COHORT])
    shapes = (sample.lengths for sample in measurements.attention.values())
    smallest = min(len(lengths) for lengths in shapes if planner.plan(lengths).path == COHORT)
    return replace(attention, split_from_requests=smallest)


def _state_comparisons(profile: Profile, measurements: Measurements) -> list[Comparison]:
    costs, step_ms = profile.cost_model(), profile.decode_cost().step_ms
    prefills = fit.with_role(measurements.prefill, "validation")
    decodes = fit.with_role(measurements.decode, "validation")
    restores = fit.with_role(measurements.restore, "validation")
    loads = fit.with_role(measurements.load, "validation")
    pairs = {
        "prefill": [(median(s.ms), costs.prefill_ms(s.new, s.prefix)) for s in prefills],
        "decode step": [(median(s.ms), step_ms(len(s.lengths), sum(s.lengths))) for s in decodes],
        "restore": [(median(s.ms), costs.restore(s.tokens)) for s in restores],
        "storage load": [(median(s.ms), costs.load(s.tokens)) for s in loads],
    }
    return [Comparison(*item) for item in pairs.items()]


def _attention_comparisons(costs: AttentionCosts, measurements: Measurements) -> list[Comparison]:
    single, balanced, gains = [], [], []
    for sample in fit.with_role(measurements.attention, "validation"):
        batch = Batch(sorted(sample.lengths))
        single.append((median(sample.single), costs.single.whole_ms(batch)))
        if costs.balanced and sample.balanced:
            balanced.append((median(sample.balanced), costs.balanced.whole_ms(batch)))
        if costs.paired:
            gains += [
                (sample.gain(ms), costs.paired.gains(batch, range(cut, cut + 1))[0])
                for cut, ms in sample.cuts.items()
            ]
    # A model gives no finite answer outside its domain.
    single, balanced, gains = (
        [pair for pair in pairs if math.isfinite(pair[1])] for pairs in (single, balanced, gains)
    )
    return [
        Comparison("attention, one launch", single),
        Comparison("attention, balanced", balanced),
        Comparison("gain of a split", gains, is_gain=True),
    ]
