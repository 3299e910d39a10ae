"""Measurements drawn from known costs, to hold the fits to. It is no model of SGLang."""

import msgspec
import numpy as np

from coda_calibration.measure import Campaign
from coda_calibration.measurements import Deployment, Measurements
from coda_calibration.rig import Prefills
from coda_sglang.profile import Binding, Worker

DEPLOYMENT = Deployment(
    binding=Binding(
        model="generated",
        device="generated",
        kv_dtype="bfloat16",
        page_size=16,
        parallelism="tp 1, ep 1",
        attention_backend="flashinfer",
        sglang_version="1.0.1",
        host_tier="kernel, page_first",
        storage_tier="file",
    ),
    worker=Worker(
        model_path="generated",
        kv_bytes_per_token=100_000.0,
        restore_stages=48,
        device_tokens=400_000,
        host_tokens=1_000_000,
        chunk_tokens=8192,
        longest_request_tokens=131_072,
        max_running_requests=128,
    ),
    paths=["cohort", "balanced"],
    why_no_paths=None,
    slots=54,
)


def restore_ms(tokens):
    return max(0.5, tokens / 200)


def load_ms(tokens):
    return 2 + tokens / 50


def prefill_ms(new, prefix):
    return max(12, new / 20) + new * (prefix + new / 2) * 4e-6 + prefix * 5e-5


def decode_ms(lengths):
    return 8 + 2 * len(lengths) ** 0.5 + sum(lengths) * 5e-5


def even_ms(lengths):
    """A kernel that a mix of lengths does not slow."""
    return 0.2 + sum(lengths) * 5e-5


def padding_ms(lengths):
    return even_ms(lengths) + len(lengths) * max(lengths) * 2e-5


class GeneratedDevice:
    def __init__(
        self,
        launch_ms=padding_ms,
        balanced_ms=even_ms,
        noise=0.03,
        drift=0.0,
        seed=0,
        distance=None,
    ):
        self.launch_ms, self.balanced_ms = launch_ms, balanced_ms
        self.distance = {"cohort": 0.002, "balanced": 0.004} | (distance or {})
        self._noise, self._drift, self._random = noise, drift, np.random.default_rng(seed)
        self.calls = []

    def _runs(self, ms, runs):
        """`drift` moves a whole series, which no median removes. The first of several is cold."""
        times = ms * self._random.lognormal(self._random.normal(0, self._drift), self._noise, runs)
        return [float(times[0]) * (10 if runs > 1 else 1), *times[1:].tolist()]

    def restore(self, tokens, runs):
        self.calls.append(("restore", tokens, runs))
        return self._runs(restore_ms(tokens), runs)

    def load(self, tokens, runs):
        self.calls.append(("load", tokens, runs))
        return self._runs(load_ms(tokens), runs)

    def prefill(self, new, prefix, runs):
        self.calls.append(("prefill", new, prefix, runs))
        return Prefills(new, prefix, self._runs(prefill_ms(new, prefix), runs))

    def decode(self, lengths, runs):
        self.calls.append(("decode", lengths, runs))
        return self._runs(decode_ms(lengths), runs)

    def disagreement(self, lengths, cut):
        self.calls.append(("disagreement", lengths, cut))
        return self.distance

    def split_ms(self, lengths, cut):
        ascending = sorted(lengths)
        return self.launch_ms(ascending[:cut]) + self.launch_ms(ascending[cut:])

    def attention(self, lengths, cuts, paths, runs):
        self.calls.append(("attention", lengths, cuts, paths, runs))
        true = {"single": self.launch_ms(lengths)}
        if "cohort" in paths:
            true |= {str(cut): self.split_ms(lengths, cut) for cut in cuts}
        if "balanced" in paths:
            true["balanced"] = self.balanced_ms(lengths)
        return [{name: self._runs(ms, runs) for name, ms in true.items()} for _ in range(2)]


def measure(device, saved=None, **changes):
    saved = saved or Measurements(deployment=msgspec.structs.replace(DEPLOYMENT, **changes))
    Campaign(device, saved, save=lambda: None, report=lambda *_: None).run()
    return saved
