"""The programs in examples/, as they are. Given tools, the tiny model calls one and answers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import API_KEY, cpu_environment, words

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[4] / "examples"


def run(name, *arguments, cwd):
    (cwd / "main.py").touch()
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(
        command, cwd=cwd, env=cpu_environment(), capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize(
    "command",
    [
        ["openai_tools.py"],
        ["openai_tools.py", "--stream"],
        ["anthropic_tools.py"],
        ["agents_sdk.py"],
        ["frontend.py", "--task", f"{words(40)} call-list"],
    ],
    ids=lambda command: " ".join(command[:2]),
)
def test_a_client_is_known_when_it_comes_back_from_its_tool(coda, tmp_path, command):
    before = coda.worker()
    printed = run(*command, "--url", coda.url, "--api-key", API_KEY, cwd=tmp_path)
    after = coda.worker()

    assert after["continuations"] == before["continuations"] + 1
    assert after["tool_returns"]["list_files"] == before["tool_returns"].get("list_files", 0) + 1
    if command[0] != "frontend.py":
        assert (printed.strip(), after["idle_sessions"]) == ("done", {"human": 1})


@pytest.mark.thorough
def test_an_offline_engine_knows_the_second_turn(tiny_model, tmp_path):
    printed = run("offline_engine.py", "--model-path", tiny_model, "--device", "cpu", cwd=tmp_path)
    seen = json.loads(printed.splitlines()[-1])
    assert seen == {"continuations": 1, "tool_returns": {"pytest": 1}}
