"""When attention groups may enter a collective together."""

from types import SimpleNamespace

import pytest

from coda_sglang.engine.scheduler import ranks


@pytest.mark.parametrize(
    ("skips_gather", "elastic", "together"),
    [("0", None, True), ("1", None, False), ("0", "mooncake", False)],
)
def test_groups_that_may_prefill_alone_exchange_nothing(
    monkeypatch, skips_gather, elastic, together
):
    moe = SimpleNamespace(elastic_ep_backend=elastic)
    monkeypatch.setattr(ranks, "get_parallel", lambda: SimpleNamespace(attn_dp_size=2))
    monkeypatch.setattr(ranks, "get_exec", lambda: SimpleNamespace(moe=moe))
    monkeypatch.setenv("SGLANG_SCHEDULER_SKIP_ALL_GATHER", skips_gather)
    assert ranks.steps_with_other_groups() == together
