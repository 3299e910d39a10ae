import pytest

from coda_sglang.commands.endpoint import Status
from coda_sglang.commands.losses import largest_loss


def report(tiers=("device",), template=None, keep_prefixes=False, rewrites=(), **lost):
    changes = {
        k: {"turns": 1, "tokens": n, "at_token": 32, "of_tokens": 9_000} for k, n in rewrites
    }
    lost = {"evicted": 0, "no_state": 0} | lost
    worker = {"prefill_tokens": 10_000, "lost_tokens": lost, "rewrites": changes}
    features = {"admission": {"tiers": tiers}}
    return Status("0", {"keep_prefixes": keep_prefixes}, features, [worker] * 2, template=template)


SWITCH = {"rewrites_history": True, "switch": {"keep": True}}
ENDINGS = {
    "no host tier": (report(evicted=900), "1,800 tokens, 9% of prefill, to eviction. Add --enable"),
    "a host tier": (report(("device", "host"), evicted=900), "a larger --hicache-size"),
    "states": (report(evicted=500, no_state=900), "--hybrid-cache-checkpoints-level 3"),
    "the top": (report(evicted=500, rewrites=[("top", 900)]), "token 32 of 9,000. Keep times"),
    "a switch": (report(template=SWITCH, rewrites=[("last_loop", 900)]), """'{"keep": true}'"""),
    "no switch": (
        report(template=SWITCH | {"switch": None}, rewrites=[("last_loop", 900)]),
        "only another --chat-template",
    ),
    "the client": (
        report(rewrites=[("last_loop", 900), ("compacted", 5_000)]),
        "the client append",
    ),
}


@pytest.mark.parametrize(("status", "part"), ENDINGS.values(), ids=ENDINGS)
def test_status_ends_with_the_largest_loss_and_its_cure(status, part):
    assert part in largest_loss(status)


@pytest.mark.parametrize("is_on", [False, True])
def test_a_flag_that_is_on_is_not_offered(is_on):
    ending = largest_loss(report(keep_prefixes=is_on, rewrites=[("top", 900)]))
    assert ("--coda-keep-prefixes" in ending) != is_on


def test_a_small_loss_and_a_compaction_get_no_advice():
    for status in (report(evicted=50), report(rewrites=[("compacted", 5_000)])):
        assert largest_loss(status) is None
