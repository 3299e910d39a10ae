"""Changes each setting of a running server, and changes it back."""

from coda_sglang.config import LIVE_SETTINGS

OTHER_VALUES = {
    "enabled": False,
    "fallback_policy": "hrrn",
    "overload": "off",
    "max_park_s": 0,
    "park_budget": 0.5,
    "max_expected_wait_s": 1e6,
    "target_base_s": 1,
    "target_prefill_tps": 1,
    "target_token_ms": 0,
}


def each_live_setting(server):
    """Yields after each change."""
    before = server.status()["settings"]
    for name in LIVE_SETTINGS:
        for value in (OTHER_VALUES[name], before[name]):
            assert server.post("/coda/settings", **{name: value}).json()[name] == value
            yield
