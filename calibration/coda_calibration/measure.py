"""Decides what to time next, and saves each measurement so that it is never repeated."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from statistics import median
from typing import TypeVar

import numpy as np

from coda_calibration import fit, shapes
from coda_calibration.measurements import (
    AttentionSample,
    DecodeSample,
    Measurements,
    PrefillSample,
    Role,
    TransferSample,
)
from coda_calibration.rig import Rig
from coda_calibration.shapes import Limits, ladder, log_uniform
from coda_sglang.attention.cohorts import BALANCED, COHORT, MIN_REQUESTS, SINGLE, Planner

# Appendix A's protocol for attention, in each of two passes.
WARM_UPS, REPETITIONS = 2, 5
# The other operations take up to seconds. Each gets a warm-up, and then one run in each round.
_STATE_WARM_UPS, _STATE_RUNS, _ROUNDS = 1, 2, 5
# Sizes stop growing once a run takes this long. Curves extrapolate from there.
_SLOW_MS = 600.0
_VALIDATION_SIZES = 12
_VALIDATION_TRANSFERS = 4
_ATTENTION_SHAPES = 124
_COMPARED_SHAPES = 3

T = TypeVar("T")


@dataclass
class Campaign:
    rig: Rig
    saved: Measurements
    save: Callable[[], None]
    # Takes the name of the stage, and the share of it that is done.
    report: Callable[[str, float], None]

    def run(self) -> None:
        rig, saved = self.rig, self.saved
        limits, binding = Limits.of(saved.deployment), saved.deployment.binding
        if binding.host_tier is not None:
            self._transfers("restore", rig.restore, saved.restore, limits)
        if binding.storage_tier is not None:
            self._transfers("load", rig.load, saved.load, limits)
        restores = [(s.ms, partial(rig.restore, s.tokens, 1)) for s in saved.restore.values()]
        loads = [(s.ms, partial(rig.load, s.tokens, 1)) for s in saved.load.values()]
        self._repeat("transfers again", [*restores, *loads])
        self._prefill(limits)
        self._decode(limits)
        prefills = [(s.ms, partial(self._prefill_once, s)) for s in saved.prefill.values()]
        decodes = [(s.ms, partial(rig.decode, s.lengths, 1)) for s in saved.decode.values()]
        self._repeat("prefill and decode again", [*prefills, *decodes])
        if self.saved.deployment.paths and limits.requests >= MIN_REQUESTS:
            self._attention(limits)
        self.saved.is_complete = True
        self.save()

    def _once(self, table: dict[str, T], key: str, measure: Callable[[], T]) -> T:
        if key not in table:
            table[key] = measure()
            self.save()
        return table[key]

    def _repeat(
        self, stage: str, samples: list[tuple[list[float], Callable[[], list[float]]]]
    ) -> None:
        """Times each sample again, in shuffled passes so that drift in speed averages out."""
        random = np.random.default_rng(4)
        order = [(n, at) for n in range(1, _ROUNDS) for at in random.permutation(len(samples))]
        for done, (earlier_runs, at) in enumerate(order):
            self.report(stage, done / len(order))
            times, run_once = samples[at]
            if len(times) <= earlier_runs:
                times.extend(run_once())
                self.save()

    def _prefill_once(self, sample: PrefillSample) -> list[float]:
        return self.rig.prefill(sample.new, sample.prefix, 1).ms

    def _transfers(
        self,
        name: str,
        time: Callable[[int, int], list[float]],
        table: dict[str, TransferSample],
        limits: Limits,
    ) -> None:
        def sample(role: Role, pages: int) -> TransferSample:
            tokens = pages * limits.page
            return self._once(
                table,
                f"{role} {tokens}",
                lambda: TransferSample(role, tokens, time(tokens, _STATE_RUNS)[_STATE_WARM_UPS:]),
            )

        most = min(limits.longest, self.saved.deployment.worker.host_tokens) // limits.page
        sizes = ladder(1, most, 2)
        for index, pages in enumerate(sizes):
            self.report(name, index / len(sizes))
            if median(sample("fitting", pages).ms) > _SLOW_MS and index:
                break
        random = np.random.default_rng(1)
        for _ in range(_VALIDATION_TRANSFERS):
            sample("validation", log_uniform(random, max(1, pages / 64), pages))

    def _prefill(self, limits: Limits) -> None:
        def is_slow(role: Role, new: int, prefix: int) -> bool:
            def measure() -> PrefillSample:
                ran = self.rig.prefill(new, prefix, _STATE_RUNS)
                return PrefillSample(role, ran.new, ran.prefix, ran.ms[_STATE_WARM_UPS:])

            sample = self._once(self.saved.prefill, f"{role} {new} on {prefix}", measure)
            return median(sample.ms) > _SLOW_MS

        sizes = ladder(1, limits.chunk, 2)
        for index, most_new in enumerate(sizes):
            self.report("prefill", 0.3 * index / len(sizes))
            if is_slow("fitting", most_new, 0) and index:
                break
        room = limits.longest - most_new
        most_pairs = most_prefix = 1
        for index, new in enumerate(max(1, most_new // part) for part in (32, 8, 2)):
            self.report("prefill", 0.3 + 0.1 * index)
            for prefix in ladder(max(limits.page, room // 27), room, 3):
                most_prefix, most_pairs = max(most_prefix, prefix), max(most_pairs, new * prefix)
                if is_slow("fitting", new, prefix):
                    break
        random = np.random.default_rng(2)
        for index in range(_VALIDATION_SIZES):
            self.report("prefill", 0.6 + 0.4 * index / _VALIDATION_SIZES)
            new = log_uniform(random, max(1, most_new / 64), most_new)
            prefix = log_uniform(random, most_prefix / 32, min(most_prefix, most_pairs / new))
            is_slow("validation", new, prefix if index % 4 else 0)

    def _decode(self, limits: Limits) -> None:
        random = np.random.default_rng(3)

        def is_slow(role: Role, requests: int, total: int) -> bool:
            # The paper's mix of lengths has a coefficient of variation of 0.58.
            lengths = shapes.mixed_lengths(random, limits, requests, total, spread=0.54)
            sample = self._once(
                self.saved.decode,
                f"{role} {requests} over {total}",
                lambda: DecodeSample(
                    role, lengths, self.rig.decode(lengths, _STATE_RUNS)[_STATE_WARM_UPS:]
                ),
            )
            return median(sample.ms) > _SLOW_MS

        sizes = ladder(1, limits.requests, 1.5)
        for index, most in enumerate(sizes):
            self.report("decode", 0.7 * index / len(sizes))
            is_slow("fitting", most, limits.total // (1 + index % 2))
            if is_slow("fitting", most, limits.total // 16) and index:
                break
        for index in range(_VALIDATION_SIZES):
            self.report("decode", 0.7 + 0.3 * index / _VALIDATION_SIZES)
            total = log_uniform(random, limits.total / 16, limits.total)
            is_slow("validation", log_uniform(random, 1, most), total)

    def _attention(self, limits: Limits) -> None:
        everything = shapes.attention_shapes(limits, _ATTENTION_SHAPES)
        # Compare outputs at the domain's corners, but for the smallest and most uniform batch.
        for index, (_, lengths) in enumerate(everything[1 : 1 + _COMPARED_SHAPES]):
            self.report("comparing outputs", index / _COMPARED_SHAPES)
            self._compare(str(index), lengths)
        if not (paths := fit.agreeing_paths(self.saved)):
            return
        planner = None
        # Validation goes last, so that it can time the very cut that the fitted model picks.
        ordered = sorted(enumerate(everything), key=lambda shape: shape[1][0] == "validation")
        for done, (index, (role, lengths)) in enumerate(ordered):
            self.report("attention", done / len(ordered))
            cuts = shapes.cuts_to_measure(len(lengths))
            if role == "validation":
                if planner is None:
                    models = fit.fit_attention(self.saved)
                    planner = Planner("auto", models.costs() if models else None, [COHORT])
                if (plan := planner.plan(lengths)).path == COHORT:
                    cuts = sorted({*cuts, len(plan.short)})
            self._time_attention(str(index), role, lengths, cuts, paths)

    def _compare(self, key: str, lengths: list[int]) -> None:
        cut = shapes.cuts_to_measure(len(lengths))[0]
        self._once(self.saved.disagreement, key, lambda: self.rig.disagreement(lengths, cut))

    def _time_attention(
        self, key: str, role: Role, lengths: list[int], cuts: list[int], paths: list[str]
    ) -> None:
        def measure() -> AttentionSample:
            passes = self.rig.attention(lengths, cuts, paths, WARM_UPS + REPETITIONS)
            times = {
                name: [round(ms, 5) for ms in chain(*(one[name][WARM_UPS:] for one in passes))]
                for name in passes[0]
            }
            single, balanced = times.pop(SINGLE), times.pop(BALANCED, None)
            split = {int(cut): ms for cut, ms in times.items()}
            return AttentionSample(role, lengths, single, split, balanced)

        self._once(self.saved.attention, key, measure)
