"""Turns a result file's keys and values into readable text."""

from __future__ import annotations

import msgspec

_LABELS = {
    "gpu": "GPU",
    "tp_size": "GPUs for each worker",
    "kv_dtype": "KV type",
    "accept_length": "tokens accepted at each step",
    "max_running": "most running requests",
    "state_slots": "recurrent states on the device",
    "sglang_version": "SGLang",
    "coda_version": "Coda",
    "trace_sha256": "trace's fingerprint",
    "profile_sha256": "profile's fingerprint",
    "slo_base_s": "base, s",
    "slo_prefill_tps": "prompt tokens/s",
    "slo_token_ms": "each output token, ms",
    "max_gap_s": "longest gap, s",
    "max_context": "longest context",
    "min_rounds": "fewest rounds",
    "max_rounds": "most rounds",
    "warmup_s": "warm-up, s",
    "sub_agents": "sub-agents played",
}
_UNITS = {"_gb_per_s": "GB/s", "_ms": "ms", "_s": "s"}


def label(key: str) -> str:
    if key in _LABELS:
        return _LABELS[key]
    suffix = next((suffix for suffix in _UNITS if key.endswith(suffix)), "")
    return key.removesuffix(suffix).replace("_", " ") + (f", {_UNITS[suffix]}" if suffix else "")


def value(setting: object) -> str:
    match setting:
        case None:
            return "none"
        case bool():
            return "yes" if setting else "no"
        case int() | float():
            return f"{setting:,.10g}"
        case str():
            return setting
    return msgspec.json.encode(setting).decode()


def policy(text: str) -> str:
    """Returns the policy's name, with its settings written as server flags."""
    name, *settings = text.split(":")
    pairs = (setting.partition("=") for setting in settings)
    flags = (f"--{keyword.lstrip('-').replace('_', '-')} {given}" for keyword, _, given in pairs)
    return " ".join([name, *flags])
