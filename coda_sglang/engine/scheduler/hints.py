"""What a request carries for Coda in SGLang's free fields. A client can put anything there."""

from __future__ import annotations

from msgspec.structs import replace
from sglang.srt.managers.kv_hints import KvHintAction, KvHintsEnvelope

from coda_sglang.config import WAITS_ON_ACTION, WAITS_ON_PARAMETER
from coda_sglang.engine.contract import Request
from coda_sglang.http.client_ids import MAX_ID_CHARS, Sender
from coda_sglang.policy.sessions.ids import ClientIds
from coda_sglang.policy.sessions.tool_calls import MAX_NAME_CHARS

# The HTTP server adds this action to carry the client's ids to the scheduler.
_SENDER_ACTION = "coda.sender"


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


def sender_in(req: Request) -> Sender:
    *_, payload = {}, *_payloads(req, _SENDER_ACTION)
    values = map(payload.get, ClientIds._fields)
    name, max_wait_s = payload.get("user_name"), payload.get("max_wait_s")
    return Sender(
        ClientIds(*(value if isinstance(value, int) else None for value in values)),
        user_name=name[:MAX_ID_CHARS] if isinstance(name, str) else None,
        max_wait_s=max_wait_s if isinstance(max_wait_s, float) else None,
    )


def with_sender(hints: KvHintsEnvelope | None, sender: Sender) -> KvHintsEnvelope | None:
    if not any(sender.ids) and sender.max_wait_s is None:
        return hints
    hints = hints or KvHintsEnvelope(protocol_version="1", message_id="coda")
    payload = sender.ids._asdict() | {
        "user_name": sender.user_name,
        "max_wait_s": sender.max_wait_s,
    }
    action = KvHintAction(
        action_id="sender", action_type=_SENDER_ACTION, action_version="1", payload=payload
    )
    return replace(hints, actions=[*hints.actions, action])
