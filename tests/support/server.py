"""Starts a real SGLang server on the CPU platform, and talks to it."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import requests
from prometheus_client.parser import text_string_to_metric_families

from coda_sglang.http.ports import free_port
from tests.support import probe
from tests.support.mode_models import FIRST_MEDIA_TOKEN
from tests.support.tiny_model import FIRST_PLAIN_TOKEN

LAUNCH_SERVER = [sys.executable, "-m", "sglang.launch_server"]
SGLANG_SERVE = [str(Path(sys.executable).with_name("sglang")), "serve"]
CODA = str(Path(sys.executable).with_name("coda"))
IS_OLD = version("sglang").startswith("0.")
POOL_TOKENS = 4096
MAX_RUNNING = 16
MAX_WAIT_S = 5
API_KEY = "test-key"
ALL_TIERS = [
    *("--enable-hierarchical-cache", "--hicache-storage-backend", "file", "--page-size", 16),
    *("--hicache-ratio", 4),
    # The default gives up on a load after a few seconds, which a busy test machine can take.
    *("--hicache-storage-prefetch-policy", "wait_complete"),
]


def tokens(count, seed=None):
    """Without a seed, tokens that no tier can hold yet."""
    return random.Random(seed).choices(range(FIRST_PLAIN_TOKEN, FIRST_MEDIA_TOKEN), k=count)


def words(count):
    return " ".join(f"t{token}" for token in tokens(count))


def cached_by_tier(reply):
    details = reply["meta_info"]["cached_tokens_details"] or {}
    return {tier: details[tier] for tier in ("device", "host", "storage") if details.get(tier)}


def wait_until(condition, what, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.02)
    return result


def interruptible():
    """For `preexec_fn`. A shell's background job ignores Ctrl-C, and passes that on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def probe_environment(directory):
    """Install the probe for one server, as a distribution that only its path has."""
    metadata = directory / "probe-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: probe\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[sglang.srt.plugins]\nprobe = probe:register\n")
    (directory / "probe.py").write_text(Path(probe.__file__).read_text())
    path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, probe.DIRECTORY_VARIABLE: str(directory)}


def cpu_environment():
    """The tests run on the CPU even where there is a GPU."""
    return os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "SGLANG_PLATFORM": "coda_cpu",
        "GLOO_SOCKET_IFNAME": "lo",
    }


class Client:
    """Talks to whatever a subclass has started at `url`."""

    reply_timeout_s = 120

    @property
    def headers(self):
        return {"Authorization": f"Bearer {API_KEY}"}

    def __enter__(self):
        return self

    @property
    def log(self):
        return (self.directory / "server.log").read_text()

    def get(self, route):
        return requests.get(self.url + route, headers=self.headers, timeout=60)

    def ask(self, route, headers=None, **body):
        headers = self.headers | (headers or {})
        return requests.post(
            self.url + route, json=body, headers=headers, timeout=self.reply_timeout_s
        )

    def post(self, route, headers=None, **body):
        reply = self.ask(route, headers, **body)
        assert reply.ok, reply.text
        return reply

    def wait_for_log(self, is_there, process):
        def is_up():
            assert process.poll() is None, self.log[-4000:]
            return is_there(self.log)

        wait_until(is_up, "the server is up", timeout_s=400)

    def generate(self, prompt, new_tokens=1, *, rid=None, ignore_eos=True, **options):
        sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": ignore_eos}
        body = {"input_ids": prompt, "sampling_params": sampling, "rid": rid, **options}
        return self.post("/generate", **body).json()

    def in_background(self, function, *args, **kwargs):
        return self._threads.submit(function, *args, **kwargs)

    def stream(self, prompt, new_tokens, **options):
        sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "stream": True, **options}
        return requests.post(
            self.url + "/generate", json=body, headers=self.headers, stream=True, timeout=120
        )

    def replay(self, *options, time_scale=0.001):
        """Replays sessions to their ends with `coda replay`, and returns the run."""
        result = self.directory / "replay.json"
        options = [*options, "--once", "--time-scale", time_scale, "--json", result]
        done = subprocess.run(
            [CODA, "replay", "--url", self.url, "--api-key", API_KEY, *map(str, options)],
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        (run,) = json.loads(result.read_text())["runs"]
        return run


class Server(Client):
    def __init__(self, directory, model, *flags, command=LAUNCH_SERVER, env=None, is_probed=True):
        self.directory = directory
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._threads = ThreadPoolExecutor(256)
        arguments = [
            *("--model-path", model, "--device", "cpu", "--host", "127.0.0.1", "--port", port),
            *("--max-total-tokens", POOL_TOKENS, "--max-running-requests", MAX_RUNNING),
            *("--chunked-prefill-size", 512, "--sleep-on-idle", "--log-level-http", "warning"),
            *("--api-key", API_KEY, "--admin-api-key", API_KEY),
            *flags,
        ]
        if "--dp-size" not in flags:
            # PyTorch's rendezvous would listen on every interface. Workers cannot share a file.
            env = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{directory}/group"} | (
                env or {}
            )
        with open(directory / "server.log", "w") as log:
            self._process = subprocess.Popen(
                [*command, *map(str, arguments)],
                env=cpu_environment()
                | (probe_environment(directory) if is_probed else {})
                | {
                    "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(directory / "store"),
                    "OMP_NUM_THREADS": "1",
                }
                | (env or {}),
                cwd=directory,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._threads.shutdown(cancel_futures=True)

    def ready(self):
        self.wait_for_log(lambda log: "ready to roll" in log, self._process)
        return self

    def status(self):
        return self.get("/coda/status").json()

    def router_view(self):
        return json.loads((self.directory / "router.json").read_text())

    def worker(self):
        return self.status()["workers"][0]

    def total(self, key):
        return sum(worker[key] for worker in self.status()["workers"])

    def submit(self, name, prompt, new_tokens=1, **options):
        """Returns a future with a `rid`, once the scheduler has queued the request."""
        rid = f"{name}-{uuid.uuid4().hex[:8]}"
        future = self.in_background(self.generate, prompt, new_tokens, rid=rid, **options)
        future.rid = rid
        wait_until(lambda: rid in self.queue_times(), f"{name} is queued")
        return future

    def start(self, name, prompt, new_tokens=1, **options):
        future = self.submit(name, prompt, new_tokens, **options)
        wait_until(lambda: future.rid in self.start_times(), f"{name} starts")
        return future

    def abort(self, future):
        self.post("/abort_request", rid=future.rid)
        future.exception(timeout=60)

    def limit_running(self, count):
        self.post("/set_internal_state", server_args={"pp_max_micro_batch_size": count})

    def slow_steps(self, seconds):
        self.post("/slow_down", forward_sleep_time=seconds)

    @contextlib.contextmanager
    def fault(self, name):
        """The probe injects it for as long as a file of this name exists."""
        (self.directory / name).touch()
        try:
            yield
        finally:
            (self.directory / name).unlink()

    def samples(self):
        """Coda's series, by name and labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        return [s for family in families for s in family.samples if s.name.startswith("coda_")]

    def metric(self, name, **labels):
        return sum(
            s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items()
        )

    def wait_until_empty(self):
        """Neither Coda nor SGLang holds anything for a request."""
        wait_until(lambda: not self.worker()["tracked_requests"], "nothing is tracked")
        # SGLang refuses a flush while it has a request or a transfer.
        self.flush()

    def terminate(self):
        self._process.terminate()

    def exit_code(self):
        return self._process.wait(timeout=120)

    def skip_time(self, seconds):
        """Moves Coda's clock on. The probe reads the seconds from a file's size."""
        with open(self.directory / "skipped-seconds", "ab") as file:
            file.write(bytes(seconds))
        # One step reads the clock, and the next reports what it decided.
        self.get("/coda/status")

    def flush(self):
        """Empties the device and host tiers. It waits for writes to the store."""

        def flushed():
            return requests.post(self.url + "/flush_cache", headers=self.headers, timeout=60).ok

        wait_until(flushed, "the cache is flushed")

    def reset_storage_probes(self):
        (self.directory / "hold-store").unlink(missing_ok=True)
        (self.directory / "skip-retries").touch()

    def reset(self):
        self.reset_storage_probes()
        self.post("/abort_request", abort_all=True)
        self.slow_steps(None)
        self.limit_running(MAX_RUNNING)
        self.flush()
        for log in self.directory.glob("rank*.jsonl"):
            log.write_text("")

    def push_off_device(self):
        """In one prompt, since Coda may rank an earlier session above the first of two."""
        self.generate(tokens(POOL_TOKENS - 64))

    def events(self, rank=0):
        text = (self.directory / f"rank{rank}.jsonl").read_text()
        # The last line may be half written.
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def wait_for_steps(self, count):
        def steps():
            return sum("stops_replies" in event for event in self.events())

        wanted = steps() + count
        wait_until(lambda: steps() >= wanted, f"{count} steps have run")

    def prefills(self, rank=0):
        """For each prefill batch, the tokens computed by request id."""
        return [event["prefill"] for event in self.events(rank) if "prefill" in event]

    def queue_times(self):
        return {e["queued"]: e["time"] for e in reversed(self.events()) if "queued" in e}

    def start_times(self):
        starts = {}
        for event in self.events():
            for rid in event.get("prefill", ()):
                starts.setdefault(rid, event["time"])
        return starts

    def start_order(self, *futures):
        rids = {future.rid for future in futures}
        return [rid.split("-")[0] for rid in self.start_times() if rid in rids]
