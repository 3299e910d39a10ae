"""A store that takes KV more slowly than the device evicts it."""

import pytest

from tests.support.server import ALL_TIERS, Server, tokens

pytestmark = pytest.mark.slow


def test_a_slow_store_delays_a_write_back_server_and_does_not_stop_it(tmp_path, tiny_model):
    flags = *ALL_TIERS, "--hicache-write-policy", "write_back", "--hicache-ratio", 1.1
    with Server(tmp_path, tiny_model, "--schedule-policy", "coda", *flags) as server:
        server.ready()
        with server.fault("slow-writes"):
            histories = [tokens(600) for _ in range(12)]
            for _ in range(4):
                histories = [history + tokens(500) for history in histories]
                assert all(reply["output_ids"] for reply in server.generate(histories))
        assert "subtree drop declined" in server.log
        assert not server.worker()["faults"]
