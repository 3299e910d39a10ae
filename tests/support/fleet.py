"""A Ray cluster of two nodes on 127.0.0.1, with a fleet on it. Its driver is a process apart."""

import contextlib
import json
import secrets
import select
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from coda_sglang.http.ports import free_port
from tests.support.server import API_KEY, Client, cpu_environment

_MARK = "CODA_TEST_FLEET"


def local_ray_environment(home, trap):
    """Keeps Ray on this machine. Any HTTP request that would still leave goes to `trap`."""
    # Without this file, Ray asks the cloud providers' metadata services, even with reporting off.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 1\n")
    proxy = f"http://127.0.0.1:{trap.getsockname()[1]}"
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray would still send one report, to say that reporting is off.
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        # Ray then takes 127.0.0.1 as every node's address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "HF_HUB_OFFLINE": "1",
        **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), proxy),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1,localhost"),
    }


class Fleet(Client):
    def __init__(self, directory, **server):
        self.directory, port = directory, free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._server = {"device": "cpu", "api_key": API_KEY, "sleep_on_idle": True} | server
        self._threads = ThreadPoolExecutor(64)
        self._trap = socket.create_server(("127.0.0.1", 0))
        # Short, because Ray puts Unix sockets under it.
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        environment = cpu_environment() | local_ray_environment(directory, self._trap)
        # Setting a process's title would otherwise overwrite the mark.
        environment["SPT_NOENV"] = "1"
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        with open(directory / "server.log", "w") as log:
            self._driver = subprocess.Popen(
                [sys.executable, "-m", __name__, str(port)],
                cwd=Path(__file__).parents[2],
                env=environment | {_MARK: str(directory), "RAY_TMPDIR": self._scratch.name},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                text=True,
            )

    def __exit__(self, *_):
        processes = self.processes()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=10)
        self._threads.shutdown(cancel_futures=True)
        self._trap.close()
        self._scratch.cleanup()

    def deploy(self, replicas, routes_by_coda=True):
        """Returns once `serve.run` has."""
        done = self.log.count("\ndeployed\n")
        args = {"replicas": replicas, "server": self._server}
        print(json.dumps([args, routes_by_coda]), file=self._driver.stdin, flush=True)
        self.wait_for_log(lambda log: log.count("\ndeployed\n") > done, self._driver)
        return self

    def workers(self):
        return {worker["replica"]: worker for worker in self.get("/coda/status").json()["workers"]}

    def processes(self):
        """Everything that this cluster started, orphans included."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(_MARK) == str(self.directory)
        ]

    def servers(self):
        module = "coda_sglang.engine.frontend.fleet_server"
        return [p for p in self.processes() if module in _command(p)]

    def requests_to_the_outside(self):
        lines = []
        while select.select([self._trap], [], [], 0)[0]:
            with self._trap.accept()[0] as connection:
                connection.settimeout(5)
                lines.append(connection.recv(200))
        return lines


def _command(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []


def _drive(port):
    import ray
    from ray import serve
    from ray.cluster_utils import Cluster

    from coda_sglang.fleet import build_app
    from coda_sglang.fleet.app import application
    from coda_sglang.fleet.config import FleetConfig

    cluster = Cluster()
    # One CPU each, so that two replicas land on different nodes.
    cluster.add_node(num_cpus=1, include_dashboard=False)
    cluster.add_node(num_cpus=1)
    ray.init(address=cluster.address)
    serve.start(proxy_location="EveryNode", http_options={"host": "127.0.0.1", "port": port})
    for line in sys.stdin:
        args, routes_by_coda = json.loads(line)
        if routes_by_coda:
            serve.run(build_app(args))
        else:
            serve.run(application(FleetConfig.from_args(args), routes_by_coda=False))
        print("\ndeployed", flush=True)


if __name__ == "__main__":
    _drive(int(sys.argv[1]))
