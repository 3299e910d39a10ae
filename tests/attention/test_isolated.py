"""Runs each check_*.py in a process of its own.

Triton's interpreter is chosen at import, a process holds one SGLang model runner, and FlashInfer
must stay off the path of every other test.
"""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.server import cpu_environment

ROOT = Path(__file__).parents[2]
# `make setup` puts each release there, without its dependencies.
FLASHINFER = Path(sys.prefix, "flashinfer")
NEEDS_NVCC = pytest.mark.skipif(not shutil.which("nvcc"), reason="it needs nvcc, but no GPU")


def run(tmp_path, *arguments, flashinfer=None):
    env = cpu_environment() | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    if flashinfer:
        assert (FLASHINFER / flashinfer).is_dir(), "run `make setup`"
        path = [str(FLASHINFER / flashinfer), env.get("PYTHONPATH")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, path))
        env["FLASHINFER_WORKSPACE_BASE"] = str(tmp_path)
    command = [sys.executable, "-P", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flashinfer"),
    [
        ("kernel", None),
        ("cache_bytes", None),
        ("wrappers", "0.7.7"),
        ("wrappers", "0.7.2"),
        ("benchmark", "0.7.7"),
        ("backend", "0.7.7"),
        ("fp8_hybrid", "0.7.7"),
        pytest.param("planner", "0.7.7", marks=NEEDS_NVCC),
    ],
)
def test_check(tmp_path, name, flashinfer):
    file = Path(__file__).with_name(f"check_{name}.py")
    run(tmp_path, "-m", "pytest", file, "--basetemp", tmp_path / "inner", flashinfer=flashinfer)


@pytest.mark.slow
def test_the_gpu_benchmarks_cpu_mode(tmp_path):
    run(tmp_path, "benchmarks/gpu_attention.py", "--cpu", "--tune", "--json", tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["correct"]
    assert list(report["shapes"]) == ["4 uniform", "4 mixed", "skewed"]
    assert len(report["tuning"]) == 2


@pytest.mark.smoke
def test_the_kernels_are_installed_under_their_own_name():
    """sglang-kernel owns the name triton_kernels."""
    assert find_spec("coda_kernels.balanced")
    assert not (ROOT / "triton_kernels/__init__.py").exists()
