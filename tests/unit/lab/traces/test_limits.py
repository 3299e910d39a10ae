"""Files within the limits on size that would still take minutes or gigabytes."""

import subprocess
import sys

import pytest

SESSION = '{"id": "a", "block_size": 1, "requests": [%s]}'
REQUEST = '{"t": 0, "in": 1, "out": 1, "hash_ids": [%s1]}'
HEADER = "session_id,round_idx,input_len,output_len,prefix_len,tool_wait_after_ms\n"
FILES = {
    "30 million ids": (lambda: SESSION % (REQUEST % ("123," * 30_000_000)), "20,000,000 values"),
    "10 million ids": (lambda: SESSION % (REQUEST % ("999," * 10_000_000)), "hash_ids is over"),
    "empty requests": (lambda: SESSION % ("{}," * 15_000_000 + "{}"), "1,000,000 objects"),
    "empty sessions": (lambda: f"{SESSION % ''}\n" * 2_000_000, "sessions have no request"),
    "blank lines": (lambda: HEADER + "\n" * 10**7, "blank lines"),
}
UNDER_A_CAP = (
    "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9));"
    "from coda_sglang.cli import main; sys.exit(main())"
)


@pytest.mark.parametrize(("make", "cause"), FILES.values(), ids=FILES)
def test_it_is_refused_with_the_cause_in_a_gigabyte(tmp_path, monkeypatch, make, cause):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    content, path = make(), tmp_path / "trace"
    path.write_bytes(content.encode())
    command = [sys.executable, "-c", UNDER_A_CAP, "trace", "stats", path]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    path.unlink()
    assert cause in line
