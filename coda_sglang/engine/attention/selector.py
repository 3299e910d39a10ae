"""One model runner's choice of attention path: the planner, why it is off, and what it chose."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from sglang.srt.environ import envs

from coda_sglang.attention.cohorts import (
    BALANCED,
    BATCH_SIZE,
    COHORT,
    WHY_SINGLE,
    Plan,
    Planner,
)
from coda_sglang.attention.cost import AttentionCosts
from coda_sglang.engine.faults import FAULTS
from coda_sglang.engine.startup.arguments import config_of, profile_of

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

    from coda_sglang.engine.contract import Batch, Scheduler


_NO_PROFILE = (
    "auto needs a profile that measured a gain on this device, and there is none "
    "(coda calibrate measures one; --coda-attention cohort or balanced forces a path)"
)
_SPLIT_IS_OFF = (
    "SGLang's trtllm_mha back end does not balance mixed lengths, and --coda-attention cohort "
    "turns on its own split by length"
)
# Why Coda does not extend these back ends, as the status reports it.
_OTHER_BACK_ENDS = {
    "fa3": "already balances mixed lengths on the device",
    "trtllm_mla": "does not balance mixed lengths, and has no switch that would",
}


class Selector:
    """`obstacles` gives, for each path, why the back end cannot run it, or None."""

    # `coda calibrate` replaces this class.
    planner_class: type[Planner] = Planner
    limitation: str | None = None

    def __init__(
        self, mode: str, costs: AttentionCosts | None, obstacles: Mapping[str, str | None]
    ) -> None:
        self.supported = [path for path, obstacle in obstacles.items() if obstacle is None]
        self.planner = self.planner_class(mode, costs, self.supported)
        self._steps: Counter[str] = Counter()
        self.reason_off: str | None = None
        if self.planner.paths():
            return
        if mode == "off":
            self.reason_off = "--coda-attention is off"
        elif mode in obstacles:
            self.reason_off = obstacles[mode]
        elif not self.supported:
            self.reason_off = obstacles[COHORT]
        elif costs is None:
            self.reason_off = _NO_PROFILE
        else:
            self.reason_off = "the profile has no gain for a path that this back end can run"

    def plan(self, lengths: Sequence[int]) -> Plan:
        return FAULTS.call_in_step("attention", lambda: self.planner.plan(lengths)) or Plan()

    def count(self, plan: Plan) -> None:
        self._steps[plan.reason or plan.path] += 1

    def observe(self, batch: Batch | None) -> None:
        """Called with each scheduled batch. Coda's own back ends count their steps themselves."""

    def iterations(self) -> dict[str, object]:
        taken = {f"{path}_iterations": self._steps[path] for path in (COHORT, BALANCED)}
        # With no path to choose from, the feature's own reason is the only one.
        reasons = () if self.reason_off else WHY_SINGLE
        return taken | {"single_iterations": {reason: self._steps[reason] for reason in reasons}}


class _SglangsSplit(Selector):
    limitation = "it is SGLang's own split by length, which splits every batch of two or more"

    def observe(self, batch: Batch | None) -> None:
        if batch is not None and batch.forward_mode.is_decode():
            self.count(Plan(COHORT) if len(batch.reqs) > 1 else Plan(reason=BATCH_SIZE))


def attach_sglangs_split(runner: ModelRunner) -> None:
    """Must run before the back end is built, which reads the environment variable."""
    splits = envs.SGLANG_TRTLLM_MHA_DECODE_SEQ_LEN_SPLITS
    if config_of(runner.server_args).attention == COHORT and not splits.is_set():
        splits.set(2)
    if splits.get() > 1:
        runner.coda_attention = _SglangsSplit(COHORT, None, {COHORT: None})
    else:
        reason = f"{splits.name} is 1" if splits.is_set() else _SPLIT_IS_OFF
        attach_selector(runner, dict.fromkeys((COHORT, BALANCED), reason))


def attach_selector(runner: ModelRunner, obstacles: Mapping[str, str | None]) -> Selector:
    # Under another policy this gives the default, `auto`, which without costs never splits.
    config, profile = config_of(runner.server_args), profile_of(runner.server_args)
    costs = profile.attention.costs() if profile and profile.attention else None
    selector = Selector(config.attention, costs, obstacles)
    runner.coda_attention = selector
    return selector


def selector_of(scheduler: Scheduler) -> Selector:
    runner = scheduler.tp_worker.model_runner
    if not hasattr(runner, "coda_attention"):
        # SGLang built a back end that Coda does not wrap.
        name = runner.decode_attention_backend_str
        fact = _OTHER_BACK_ENDS.get(name, "is not one that Coda extends")
        reason = f"SGLang's {name} back end {fact}"
        attach_selector(runner, dict.fromkeys((COHORT, BALANCED), reason))
    selector: Selector = runner.coda_attention
    return selector
