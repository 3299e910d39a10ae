"""A real Prometheus that scrapes one server."""

import json
import subprocess

import requests

from coda_sglang.http.ports import free_port
from tests.support.server import wait_until


class Prometheus:
    def __init__(self, directory, server_url, rules):
        job = {"job_name": "sglang", "static_configs": [{"targets": [server_url.split("/")[2]]}]}
        every = dict.fromkeys(("scrape_interval", "evaluation_interval"), "1s")
        config = {"global": every, "rule_files": [str(rules)], "scrape_configs": [job]}
        (directory / "config.yml").write_text(json.dumps(config))
        self._address, self._log = f"127.0.0.1:{free_port()}", directory / "prometheus.log"
        flags = ["--config.file=config.yml", "--storage.tsdb.path=data"]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                ["prometheus", *flags, f"--web.listen-address={self._address}"],
                cwd=directory,
                stderr=log,
            )

    def __enter__(self):
        wait_until(lambda: "ready to receive" in self._log.read_text(), "Prometheus is up")
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _get(self, route, **params):
        reply = requests.get(f"http://{self._address}/api/v1/{route}", params, timeout=60)
        assert reply.ok, reply.text
        return reply.json()["data"]

    def query(self, expression):
        return self._get("query", query=expression)["result"]

    def rules(self):
        return [rule for group in self._get("rules")["groups"] for rule in group["rules"]]
