"""Names a server's largest avoidable loss of cache, and its cure."""

import json
from collections.abc import Iterator
from typing import Any

from coda_sglang.commands.endpoint import Status

CAUSES = {
    "evicted": "evicted",
    "rewritten": "rewritten by the client or template",
    "no_state": "with no saved state",
}
CHANGES = {
    "top": "a change at the top of the prompt",
    "middle": "a change to an earlier message",
    "last_loop": "the last tool loop being rewritten when the person spoke",
    "end": "a change at the end of the last prompt",
    "compacted": "a compacted history",
}
# A smaller share of the tokens that were computed is not worth an operator's time.
_LEAST_SHARE = 0.01
_IN_THE_CLIENT = "Have the client append to its history, and trim it seldom, in large steps."


def largest_loss(report: Status) -> str | None:
    computed = sum(worker["prefill_tokens"] for worker in report.workers)
    tokens, cause, cure = max(_losses(report), default=(0, "", ""))
    if tokens <= _LEAST_SHARE * computed:
        return None
    size = f"{tokens:,} tokens, {tokens / computed:.0%} of prefill"
    return f"The largest avoidable loss is {size}, to {cause}. {cure}"


def _losses(report: Status) -> Iterator[tuple[int, str, str]]:
    def lost(cause: str) -> int:
        return sum(worker["lost_tokens"][cause] for worker in report.workers)

    has_host = "host" in report.features["admission"]["tiers"]
    more = (
        "a larger --hicache-size, or a storage tier" if has_host else "--enable-hierarchical-cache"
    )
    yield lost("evicted"), "eviction", f"Add {more}."
    yield (
        lost("no_state"),
        "KV with no saved state to go on from",
        "Keep more states: --hybrid-cache-checkpoints-level 3 and a larger "
        "--max-mamba-cache-size, or for sliding windows a larger --swa-full-tokens-ratio.",
    )
    # A client compacts its history on purpose, so that loss is not avoidable.
    for kind in sorted(CHANGES.keys() - {"compacted"}):
        counts = [w["rewrites"][kind] for w in report.workers if kind in w["rewrites"]]
        if counts:
            last = max(counts, key=lambda count: count["tokens"])
            place = f"last at token {last['at_token']:,} of {last['of_tokens']:,}"
            cure = _cure(kind, report.template or {}, report.settings["keep_prefixes"])
            yield sum(count["tokens"] for count in counts), f"{CHANGES[kind]}, {place}", cure


def _cure(kind: str, template: dict[str, Any], keeps_prefixes: bool) -> str:
    if kind == "top":
        client = "Keep times, ids and changing tools out of the system prompt."
        server = " --coda-keep-prefixes cures a billing line and a late developer message."
        return client if keeps_prefixes else client + server
    if not template.get("rewrites_history"):
        return _IN_THE_CLIENT
    if not template["switch"]:
        return "The chat template rewrites history, and only another --chat-template would stop it."
    return (
        f"The chat template rewrites history. --default-chat-template-kwargs "
        f"'{json.dumps(template['switch'])}' stops that, but changes what the model sees."
    )
