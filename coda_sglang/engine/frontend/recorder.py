"""`--coda-record`: watches SGLang's tokenizer process, and writes from a thread of its own.

That process sees the requests of all workers under any policy, and schedulers do no extra work.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
from array import array
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.runtime_context import get_serving

from coda_sglang.engine import patches
from coda_sglang.engine.routing.sent import namespace_as_sent
from coda_sglang.engine.scheduler.hints import hint_of
from coda_sglang.engine.scheduler.replies import ReplyReader
from coda_sglang.engine.startup.arguments import config_of
from coda_sglang.http.identify import SENDER
from coda_sglang.recording.rounds import Round, RoundFile, RoundLog

logger = logging.getLogger(__name__)

_MOST_UNWRITTEN = 1024


class _Sent(NamedTuple):
    prompt: array[int]
    namespace: tuple[str | None, ...]
    hint: str | None
    arrived_ms: float
    client_id: int | None


class _Ended(NamedTuple):
    sent: _Sent
    reply: list[int]
    ending: str
    ended_ms: float


class _Recorder:
    def __init__(self, path: str, replies: ReplyReader) -> None:
        self.is_stopped = False
        self._path, self._replies = path, replies
        self._log = RoundLog(RoundFile(path), (time.time() - time.monotonic()) * 1e3)
        self._unwritten: queue.Queue[_Ended] = queue.Queue(_MOST_UNWRITTEN)
        threading.Thread(target=self._write, name="coda-record", daemon=True).start()
        logger.info("Recording rounds to %s (--coda-record).", path)

    def add(self, ended: _Ended) -> None:
        try:
            self._unwritten.put_nowait(ended)
        except queue.Full:
            self._stop("the disk does not keep up")

    def _write(self) -> None:
        try:
            while True:
                sent, reply, ending, ended_ms = self._unwritten.get()
                waits_on = sent.hint or self._replies.read(reply, ending)
                tokens = array("q", sent.prompt), array("q", reply)
                times = sent.arrived_ms, ended_ms
                self._log.add(Round(*tokens, sent.namespace, *times, waits_on, sent.client_id))
        except Exception as error:
            self._stop(str(error))

    def _stop(self, cause: str) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            logger.error("Recording to %s has stopped: %s. Serving goes on.", self._path, cause)


def _start(_result: None, manager: TokenizerManager, *_: object, **__: object) -> None:
    # The same process may go on to start an Engine that does not record.
    if path := config_of(manager.server_args).record:
        replies = ReplyReader(manager.tokenizer, get_serving().tool_call_parser)
        manager.coda_recorder = _Recorder(path, replies)


def _note_batch(manager: TokenizerManager, requests: list[TokenizedGenerateReqInput]) -> None:
    recorder = getattr(manager, "coda_recorder", None)
    if recorder is None or recorder.is_stopped:
        return
    for request in requests:
        state = manager.rid_to_state.get(request.rid)
        # An embedding request has no cache salt, and a prompt given as embeddings no tokens.
        is_round = hasattr(request, "cache_salt") and request.input_embeds is None
        if state and is_round and not request.rid.startswith(HEALTH_CHECK_RID_PREFIX):
            state.coda_sent = _Sent(
                request.input_ids,
                namespace_as_sent(request),
                hint_of(request),
                time.monotonic() * 1e3,
                SENDER.get().ids.session,
            )


def _note_one(manager: TokenizerManager, request: TokenizedGenerateReqInput) -> None:
    _note_batch(manager, [request])


async def _note_endings(
    handle: Callable[..., Awaitable[None]], manager: TokenizerManager, output: Any
) -> None:
    ending = [
        (state, reason["type"])
        for rid, reason in zip(output.rids, output.finished_reasons, strict=True)
        if reason and hasattr(state := manager.rid_to_state.get(rid), "coda_sent")
    ]
    await handle(manager, output)
    for state, kind in ending:
        # With `n > 1`, SGLang first sends a request for no tokens.
        if kind != "abort" and state.output_ids:
            ended = _Ended(state.coda_sent, state.output_ids, kind, time.monotonic() * 1e3)
            manager.coda_recorder.add(ended)


def install() -> None:
    patches.install(
        {
            patches.RECORDER: _start,
            patches.SEND_ONE: _note_one,
            patches.SEND_BATCH: _note_batch,
            patches.ENDINGS: _note_endings,
        }
    )
