"""Runs check_worker.py in a process of its own, since a process holds one SGLang scheduler."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import cpu_environment


@pytest.mark.admission
def test_the_worker_in_virtual_time(tmp_path):
    checks = Path(__file__).with_name("check_worker.py")
    command = [sys.executable, "-m", "pytest", checks, "--basetemp", tmp_path]
    done = subprocess.run(command, env=cpu_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
