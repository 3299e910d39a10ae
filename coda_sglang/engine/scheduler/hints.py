"""What a request carries for Coda in SGLang's free fields. A client can put anything there."""

from __future__ import annotations

from msgspec.structs import replace
from sglang.srt.managers.kv_hints import KvHintAction, KvHintsEnvelope

from coda_sglang.config import WAITS_ON_ACTION, WAITS_ON_PARAMETER
from coda_sglang.engine.contract import Request
from coda_sglang.policy.sessions.ids import ClientIds
from coda_sglang.policy.sessions.tool_calls import MAX_NAME_CHARS

# The HTTP server adds it.
_IDS_ACTION = "coda.ids"


def _payloads(req: Request, action_type: str) -> list[dict[str, object]]:
    # An embedding request has no hints.
    hints = getattr(req, "kv_hints", None)
    return [a.payload for a in hints.actions if a.action_type == action_type] if hints else []


def hint_of(req: Request) -> str | None:
    hints = [payload.get("tool") for payload in _payloads(req, WAITS_ON_ACTION)]
    if isinstance(parameters := req.sampling_params.custom_params, dict):
        hints.append(parameters.get(WAITS_ON_PARAMETER))
    name = next((hint for hint in hints if isinstance(hint, str) and hint.isprintable()), "")
    return name[:MAX_NAME_CHARS] or None


def ids_of(req: Request) -> ClientIds:
    *_, payload = {}, *_payloads(req, _IDS_ACTION)
    values = map(payload.get, ClientIds._fields)
    return ClientIds(*(value if isinstance(value, int) else None for value in values))


def with_ids(hints: KvHintsEnvelope | None, ids: ClientIds) -> KvHintsEnvelope | None:
    if not any(ids):
        return hints
    hints = hints or KvHintsEnvelope(protocol_version="1", message_id="coda")
    action = KvHintAction(
        action_id="ids", action_type=_IDS_ACTION, action_version="1", payload=ids._asdict()
    )
    return replace(hints, actions=[*hints.actions, action])
