"""Shared servers. `coda` runs the paper's rule, and `paced` overload control."""

import pytest

from tests.support.overload import GENEROUS_TARGET, QUEUE_LIMIT, abort_all
from tests.support.server import ALL_TIERS, MAX_WAIT_S, SGLANG_SERVE, Server, wait_until


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Bringing a server into overload takes time, which `make test` does not have."""
    for item in items:
        if "_paced" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def _servers(tmp_path_factory, tiny_model):
    coda_directory, fcfs_directory = map(tmp_path_factory.mktemp, ("coda", "fcfs"))
    config = coda_directory / "config.yaml"
    # A long tau, so that a few milliseconds between arrivals do not outweigh their costs.
    config.write_text(
        f"schedule-policy: coda\ncoda-tau-ms: 600000\ncoda-max-wait-ms: {MAX_WAIT_S * 1000}\n"
        "coda-overload: off\ntool-call-parser: qwen\nenable-metrics: true\n"
        "coda-keep-alive-s: 0.5\n"
    )
    recording = "--coda-record", fcfs_directory / "rounds.csv"
    with (
        Server(coda_directory, tiny_model, *ALL_TIERS, "--config", config) as coda,
        Server(fcfs_directory, tiny_model, *ALL_TIERS, *recording, command=SGLANG_SERVE) as fcfs,
    ):
        coda.injected_faults = {}
        yield {"coda": coda.ready(), "fcfs": fcfs.ready()}
        assert coda.worker()["faults"] == coda.injected_faults


@pytest.fixture(scope="session")
def _paced(tmp_path_factory, tiny_model):
    flags = ["--schedule-policy", "coda", "--max-running-requests", 2, *GENEROUS_TARGET]
    flags += ["--max-queued-requests", QUEUE_LIMIT, *ALL_TIERS, "--enable-metrics"]
    flags += ["--enable-priority-scheduling", "--coda-user-header", "X-User"]
    environment = {"SGLANG_REQ_WAITING_TIMEOUT": "120"}
    with Server(tmp_path_factory.mktemp("paced"), tiny_model, *flags, env=environment) as server:
        yield server.ready()
        assert server.worker()["faults"] == {}


@pytest.fixture
def paced(_paced):
    """Idle for long enough to have let go."""
    _paced.reset_storage_probes()
    _paced.slow_steps(None)
    abort_all(_paced)
    _paced.flush()
    wait_until(lambda: _paced.skip_time(900) or _paced.worker()["load"] < 0.1, "it lets go")
    return _paced


@pytest.fixture
def coda(_servers):
    _servers["coda"].reset()
    return _servers["coda"]


@pytest.fixture
def fcfs(_servers):
    """SGLang's default policy, with Coda installed and not selected."""
    _servers["fcfs"].reset()
    return _servers["fcfs"]
