"""Finds what a finished request's session waits on."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from sglang.srt.function_call.function_call_parser import FunctionCallParser

from coda_sglang.engine.contract import Request
from coda_sglang.engine.scheduler.hints import hint_of
from coda_sglang.policy.sessions import tool_calls

# These are tried without --tool-call-parser, where the client parses tool calls itself.
_COMMON_PARSERS = (
    "qwen",
    "qwen3_coder",
    "glm47",
    "kimi_k2",
    "deepseekv31",
    "minimax-m2",
    "mistral",
)
_WORDS = re.compile(r"\w[\w-]{0,63}"), re.compile(r"\w[\w.:-]{0,63}")


@dataclass(frozen=True)
class ReplyReader:
    # None under --skip-tokenizer-init.
    tokenizer: Any
    tool_call_parser: str | None
    _detectors: dict[str, FunctionCallParser] = field(default_factory=dict)

    @property
    def limitation(self) -> str | None:
        """Why a reply with no recognised call is classed as unknown, and not as for a person."""
        if self.tokenizer is None:
            return "the scheduler has no tokenizer, so only hints name tools"
        if self.tool_call_parser is None:
            return "no --tool-call-parser is set, so a reply with no call is classed as unknown"
        return None

    def waits_on(self, req: Request) -> str | None:
        """Returns a tool's name or another label, or None after an abort or with no reply."""
        ending = req.finished_reason.to_json()["type"] if req.finished_reason else "abort"
        if ending == "abort" or not req.sampling_params.max_new_tokens:
            return None
        return hint_of(req) or self.read(req.output_ids_through_stop, ending)

    def read(self, reply: Sequence[int], ending: str) -> str:
        if self.tokenizer is None:
            return tool_calls.UNKNOWN
        text = self.tokenizer.decode(list(reply), skip_special_tokens=False)
        # A call that the model only thought about was not made.
        answer, has_call, names = text.rpartition("</think>")[2], False, list[str]()
        for parser in [self.tool_call_parser] if self.tool_call_parser else _COMMON_PARSERS:
            # A detector's failure on what a model wrote is no fault of Coda's.
            with contextlib.suppress(Exception):
                if not names and self._detector(parser).has_tool_call(answer):
                    has_call = True
                    # SGLang's parsers accept only declared tools, which the scheduler never sees.
                    # So every word of the reply is declared as a tool.
                    distinct = " ".join(set(answer.split()))
                    words = {word for pattern in _WORDS for word in pattern.findall(distinct)}
                    _, calls = self._parser(parser, words).parse_non_stream(answer)
                    names = [call.name for call in calls if call.name]
        return tool_calls.waits_on(
            names or tool_calls.bare_calls(answer),
            has_call=has_call,
            silence_means_person=ending != "length" and not self.limitation,
        )

    def _detector(self, name: str) -> FunctionCallParser:
        """Parsers are cached, since some detectors read the vocabulary when they are built."""
        if name not in self._detectors:
            self._detectors[name] = self._parser(name, ["any"])
        return self._detectors[name]

    def _parser(self, name: str, tools: Iterable[str]) -> FunctionCallParser:
        return FunctionCallParser([*map(_Tool, tools)], name, self.tokenizer)


class _Tool:
    """A minimal stand-in for SGLang's `Tool` and its `Function`, which are slow to build."""

    __slots__ = ("name",)
    type, description, strict = "function", None, False
    parameters: ClassVar[dict[str, object]] = {"properties": {}}

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def function(self) -> _Tool:
        return self
