"""Finds what a finished request's session waits on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from coda_sglang.config import WAITS_ON_ACTION, WAITS_ON_PARAMETER
from coda_sglang.engine.contract import Request
from coda_sglang.policy.sessions import tool_calls


@dataclass(frozen=True)
class ReplyReader:
    # None under --skip-tokenizer-init.
    tokenizer: Any
    tool_call_parser: str | None

    @property
    def limitation(self) -> str | None:
        """Why a reply with no recognised call is classed as unknown, and not as for a person."""
        if self.tokenizer is None:
            return "the scheduler has no tokenizer, so only hints name tools"
        if self.tool_call_parser is None:
            return "no --tool-call-parser is set, so a reply with no call is classed as unknown"
        if self.tool_call_parser not in tool_calls.RECOGNISED_PARSERS:
            return (
                f"Coda does not know the {self.tool_call_parser} call format, so a reply with "
                "no recognised call is classed as unknown"
            )
        return None

    def waits_on(self, req: Request) -> str | None:
        """None for a request that was aborted, or asked for no reply."""
        ending = req.finished_reason.to_json()["type"] if req.finished_reason else "abort"
        if ending == "abort" or not req.sampling_params.max_new_tokens:
            return None
        return hint_of(req) or self.read(req.output_ids_through_stop, ending)

    def read(self, reply: Sequence[int], ending: str) -> str:
        if self.tokenizer is None:
            return tool_calls.UNKNOWN
        # The whole reply: the name of a call with long arguments is far from the end.
        text = self.tokenizer.decode(list(reply), skip_special_tokens=False)
        is_whole = ending != "length"
        return tool_calls.waits_on(text, silence_means_person=is_whole and not self.limitation)


def hint_of(req: Request) -> str | None:
    actions = req.kv_hints.actions if req.kv_hints else ()
    hints = [a.payload.get("tool") for a in actions if a.action_type == WAITS_ON_ACTION]
    if isinstance(parameters := req.sampling_params.custom_params, dict):
        hints.append(parameters.get(WAITS_ON_PARAMETER))
    name = next((hint for hint in hints if isinstance(hint, str) and hint.isprintable()), "")
    return name[: tool_calls.MAX_NAME_CHARS] or None
