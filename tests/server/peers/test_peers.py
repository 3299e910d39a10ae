"""Runs each check_*.py in a network namespace of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import peers, plain
from tests.support.server import IS_OLD

pytestmark = pytest.mark.slow
THOROUGH = pytest.mark.thorough
NEEDS_1_0 = pytest.mark.skipif(IS_OLD, reason="Coda refuses this mode on SGLang 0.5")
NEEDS_0_5 = pytest.mark.skipif(not IS_OLD, reason="Dynamo 1.6.1 does not start on SGLang 1.0")


@pytest.mark.parametrize(
    ("name", "module"),
    [
        pytest.param("split", "mooncake.engine", marks=NEEDS_1_0),
        pytest.param("split_beside_stock", "mooncake.engine", marks=[NEEDS_1_0, THOROUGH]),
        pytest.param("two_prefills", "mooncake.engine", marks=[NEEDS_1_0, THOROUGH]),
        pytest.param("lmcache", "lmcache", marks=[NEEDS_1_0, THOROUGH]),
        pytest.param("dynamo", "dynamo._core", marks=[NEEDS_0_5, THOROUGH, pytest.mark.admission]),
    ],
)
def test_check(request, tmp_path, name, module):
    if reason := peers.why_not_runnable(module, tmp_path):
        pytest.skip(reason)
    expected = tmp_path / "plain.json"
    expected.write_text(json.dumps(plain.replies_of(request.getfixturevalue("fcfs"))))
    file = Path(__file__).with_name(f"check_{name}.py")
    done = subprocess.run(
        [*peers.ISOLATED, sys.executable, "-m", "pytest", file, "--basetemp", tmp_path / "inner"],
        cwd=request.config.rootpath,
        env=peers.environment(tmp_path) | {plain.VARIABLE: str(expected)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
