from coda_sglang.http.ports import free_port
from tests.support import peers, plain
from tests.support.overload import GENEROUS_TARGET, park_and_release
from tests.support.server import Server, wait_until


def test_lmcache_gives_back_the_kv_and_status_says_that_it_is_not_priced(
    tmp_path, tiny_model, plain_replies
):
    port, log = free_port(), tmp_path / "daemon.log"
    daemon = ["lmcache.v1.multiprocess.server", "--disable-observability", "--no-l1-use-lazy"]
    daemon += ["--host", "127.0.0.1", "--port", port, "--supported-transfer-mode", "auto"]
    daemon += ["--l1-size-gb", 0.1, "--eviction-policy", "LRU"]
    (tmp_path / "lmcache.yaml").write_text(f"mp_host: 127.0.0.1\nmp_port: {port}\n")
    flags = "--schedule-policy", "coda", "--page-size", 16, *GENEROUS_TARGET
    flags += "--enable-lmcache", "--lmcache-config-file", "lmcache.yaml"
    with peers.running(log, *daemon), Server(tmp_path, tiny_model, *flags) as server:
        wait_until(lambda: "running on" in log.read_text(), "LMCache is up", timeout_s=300)
        assert plain.replies_of(server.ready()) == plain_replies
        first = server.worker()
        assert first["continuations"] == plain.CONTINUATIONS
        assert "not priced" in server.status()["features"]["admission"]["limitation"]

        server.flush()
        assert plain.replies_of(server) == plain_replies
        assert server.worker()["prefill_tokens"] < 1.5 * first["prefill_tokens"]
        park_and_release(server)
        assert server.worker()["faults"] == {}
