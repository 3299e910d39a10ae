"""Coda's `Worker` on SGLang's own scheduler, in this process and in virtual time.

The cache holds 20,000 tokens, and computes 1,000 in a second. A decode step takes a second.
"""

import itertools
import math
import random
from array import array
from dataclasses import dataclass
from functools import partial

import msgspec
from sglang.srt.managers.kv_hints import KvHintsEnvelope

from coda_sglang.config import WAITS_ON_ACTION, CodaConfig
from coda_sglang.engine.observe.counters import Counters
from coda_sglang.engine.observe.metrics import NoMetrics
from coda_sglang.engine.scheduler.assembly import assemble
from coda_sglang.engine.scheduler.clock import CLOCK
from coda_sglang.engine.scheduler.supervisor import Supervisor
from coda_sglang.lab.simulate.engine.embedded import VOCAB_SIZE, EmbeddedScheduler
from coda_sglang.policy.cost import CostModel, Curve, DecodeCost

POOL_TOKENS, SLOTS = 20_000, 4
COSTS = CostModel(*[Curve.linear(0.0, 1.0)] * 3, ms_per_token_pair=0.0)
_random, _numbers = random.Random(0), itertools.count()


def tokens(count):
    return array("q", _random.choices(range(16, VOCAB_SIZE), k=count))


@dataclass
class Sent:
    rid: str
    sent_s: float
    started_s: float | None = None
    computed: int = 0

    @property
    def wait_s(self):
        return self.started_s - self.sent_s


class Embedded:
    def __init__(self):
        self.now_s, self.sent = 1.0, {}
        CLOCK.read_seconds = lambda: self.now_s
        self.server = EmbeddedScheduler(
            self._forward,
            POOL_TOKENS,
            schedule_policy="coda",
            max_total_tokens=POOL_TOKENS,
            max_running_requests=SLOTS,
            disable_overlap_schedule=True,
        )
        self.scheduler = self.server.scheduler

    @property
    def worker(self):
        return self.scheduler.coda.worker

    def restart(self, flush=True, **settings):
        self.server.abort("")
        self.run_until(lambda: self.scheduler.is_fully_idle() and not self.worker.ledger.tickets)
        if flush:
            assert self.scheduler.flush_cache()
            _random.seed(0)
        config = CodaConfig(**{"target_token_ms": 1_000.0} | settings)
        parts = self.scheduler, config, (COSTS, DecodeCost(1_000.0, 0.0)), Counters(), NoMetrics()
        self.scheduler.coda = Supervisor(self.scheduler, partial(assemble, *parts))
        return self

    def send(self, prompt, length=1, waits_on="bash"):
        rid = f"{next(_numbers):08d}"
        action = {"action_id": "", "action_type": WAITS_ON_ACTION, "action_version": "1"}
        hints = {"protocol_version": "1", "message_id": ""}
        hints["actions"] = [action | {"payload": {"tool": waits_on}}]
        hints = msgspec.convert(hints, KvHintsEnvelope)
        self.server.submit(rid, prompt[:], length, ignore_eos=True, kv_hints=hints)
        self.sent[rid] = Sent(rid, self.now_s)
        return self.sent[rid]

    def is_open(self, sent):
        is_tracked = any(req.rid == sent.rid for req in self.worker.ledger.tickets)
        return is_tracked or sent.started_s is None

    def step(self):
        before_s = self.now_s
        self.server.step()
        # In eighths of a second, so that equal waits are equal at any time of the clock.
        self.now_s = math.ceil(8 * max(self.now_s, before_s + 0.1)) / 8
        assert self.scheduler.coda.is_tracking, "Coda has had a fault"

    def run_until(self, condition, within_s=5_000):
        end_s = self.now_s + within_s
        self.step()
        while not condition():
            assert self.now_s < end_s
            self.step()

    def turn(self, history, **options):
        """Serves a session's next request."""
        history += tokens(4)
        sent = self.send(history, **options)
        self.run_until(lambda: not self.is_open(sent))
        return sent

    def _forward(self, batch):
        if batch.forward_mode.is_extend():
            for req, count in zip(batch.reqs, batch.extend_lens, strict=True):
                sent = self.sent[req.rid]
                sent.started_s, sent.computed = sent.started_s or self.now_s, sent.computed + count
            self.now_s += sum(batch.extend_lens) / 1_000
        else:
            self.now_s += 1
        return [100] * len(batch.reqs)
