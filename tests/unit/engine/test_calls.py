"""What a decode server keeps of the prefill servers' messages."""

from types import SimpleNamespace

import pytest

from tests.support.server import IS_OLD

pytestmark = pytest.mark.skipif(IS_OLD, reason="Coda refuses split servers on SGLang 0.5")


def test_a_held_request_is_not_forgotten_however_many_others_pass(monkeypatch):
    from coda_sglang.engine.split import decode
    from coda_sglang.engine.split.board import MOST_MESSAGES, PeerMessage, Update

    monkeypatch.setattr(decode, "is_group_leader", lambda: False)
    held = SimpleNamespace(
        bootstrap_host="127.0.0.1", bootstrap_port=1, bootstrap_room=-1, coda_arrival=(0, 0)
    )
    calls, others = (
        decode.Calls(),
        [(room, PeerMessage.CALLED) for room in range(2 * MOST_MESSAGES)],
    )
    calls.listen_for([held])
    calls.receive(Update("127.0.0.1:1", [(-1, PeerMessage.HELD), *others]), 0)
    assert calls.why_abort(held, 1e9) is None
    assert len(calls._messages) == MOST_MESSAGES + 1
