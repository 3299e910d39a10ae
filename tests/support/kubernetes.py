"""The example manifests, and a real API server to give them to."""

import contextlib
import os
import subprocess
from pathlib import Path

import yaml

from coda_sglang.http.ports import free_port
from tests.support.server import wait_until

MANIFESTS = Path(__file__).parents[2] / "examples/kubernetes"


def manifest(file, kind):
    documents = yaml.safe_load_all((MANIFESTS / file).read_text())
    return next(document for document in documents if document["kind"] == kind)


@contextlib.contextmanager
def api_server(directory):
    """Yields a function that runs kubectl against it. It has no nodes, so nothing is started."""
    client, peer, secure = (f"127.0.0.1:{free_port()}" for _ in range(3))
    (directory / "tokens.csv").write_text("token,test,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", directory / "key.pem"], check=True)
    commands = (
        f"etcd --listen-client-urls http://{client} --advertise-client-urls http://{client} "
        f"--listen-peer-urls http://{peer}",
        f"kube-apiserver --etcd-servers http://{client} --bind-address 127.0.0.1 "
        f"--advertise-address 127.0.0.1 --secure-port {secure.partition(':')[2]} --cert-dir certs "
        "--endpoint-reconciler-type none --token-auth-file tokens.csv "
        "--service-account-issuer test "
        "--service-account-key-file key.pem --service-account-signing-key-file key.pem",
    )
    environment = {"HOME": str(directory), "PATH": os.environ["PATH"]}
    options = {"cwd": directory, "env": environment, "text": True}
    access = f"--server https://{secure} --token token --insecure-skip-tls-verify".split()

    def kubectl(*words):
        return subprocess.run(["kubectl", *access, *words], capture_output=True, **options)

    with (directory / "log").open("w") as log, contextlib.ExitStack() as stack:
        for command in commands:
            process = subprocess.Popen(command.split(), stdout=log, stderr=log, **options)
            stack.enter_context(process)
            stack.callback(process.kill)
        wait_until(lambda: not kubectl("get", "namespace", "default").returncode, "it is up", 300)
        yield kubectl
