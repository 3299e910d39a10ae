"""Four real agents against a real server. Its model reads a file, and answers if that worked."""

import json
import shutil
import time
from itertools import pairwise

import pytest

from coda_sglang.lab.traces.readers import read_traces
from tests.support import agents
from tests.support.server import Server, tokens, wait_until, words
from tests.support.tiny_model import STRICT_TEMPLATE, write_tiny_model

SECRET = "marmalade"
TOOL_OF = {
    agents.claude_code: "Read",
    agents.codex: "exec_command",
    agents.opencode: "read",
    agents.qwen_code: "read_file",
}
LOGS_OF = {
    agents.claude_code: ".claude/projects",
    agents.codex: ".codex/sessions",
    agents.opencode: ".local/share/opencode",
    agents.qwen_code: ".qwen/projects",
}
CUE = (
    "{% set names = tools | map(attribute='function.name') | list %}"
    "{% set results = messages | selectattr('role', 'eq', 'tool') | list %}"
    "{% if results %}"
    f"{{{{ 'answer' if '{SECRET}' in results[-1].content | string else 'fail' }}}}"
    "{% else %}"
    f"call-{{{{ {list(TOOL_OF.values())} | select('in', names) | first }}}}"
    "{% endif %}"
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


@pytest.fixture(scope="module")
def _server(tmp_path_factory, project):
    directory, path = tmp_path_factory.mktemp("agents"), str(project / "notes.txt")
    arguments = {"file_path": path}, {"cmd": f"cat {path}"}, {"filePath": path}, {"file_path": path}
    script = {"answer": "done", "fail": "failed"} | {
        f"call-{name}": f"<tool_call>\n{json.dumps({'name': name, 'arguments': a})}\n</tool_call>"
        for name, a in zip(TOOL_OF.values(), arguments, strict=True)
    }
    model = write_tiny_model(
        directory / "model",
        131_072,
        script=script,
        cue_with_tools=CUE,
        template=STRICT_TEMPLATE,
        reads_any_text=True,
    )
    flags = ["--schedule-policy", "coda", "--tool-call-parser", "qwen", "--enable-metrics"]
    flags += ["--served-model-name", agents.MODEL, "--max-total-tokens", 140_000]
    flags += ["--coda-keep-alive-s", 30 / agents.SPEED, "--coda-record", directory / "rounds.csv"]
    flags += ["--coda-keep-prefixes"]
    with Server(directory, model, *flags) as server:
        yield server.ready()
        assert server.worker()["faults"] == {}


@pytest.fixture
def server(_server, project):
    # Long, or the system prompt alone would be 95% of a history.
    (project / "notes.txt").write_text("\n".join([SECRET, *(words(10) for _ in range(100))]))
    _server.reset()
    return _server


@pytest.fixture(autouse=True)
def _new_task(monkeypatch):
    """Without ids, two runs of one task cannot be told apart."""
    monkeypatch.setattr(agents, "TASK", f"{agents.TASK} {words(20)}")


@pytest.mark.skipif(not shutil.which("faketime"), reason="it needs libfaketime")
def test_each_agent_outlasts_a_wait_of_45_minutes(server, project, tmp_path):
    server.limit_running(1)
    server.slow_steps(0.25)
    blocker = server.start("blocker", tokens(50), 100_000)
    before, printed = server.worker(), []
    for agent in TOOL_OF:
        (home := tmp_path / agent.__name__).mkdir()
        printed.append(
            server.in_background(agents.run, agent, home, project, server.url, False, True)
        )
        wait_until(lambda: server.worker()["waiting"] == len(printed), "it asks", timeout_s=180)
    time.sleep(45 * 60 / agents.SPEED)
    server.slow_steps(None)
    server.post("/abort_request", rid=blocker.rid)
    assert [each.result().split()[-1] for each in printed] == ["done"] * 4
    after = server.worker()
    # A client that had given up would have sent a third request.
    assert after["arrivals"] - before["arrivals"] == 2 * 4
    assert after["continuations"] - before["continuations"] == 4
    assert after["tool_returns"].keys() >= set(TOOL_OF.values())


def test_two_codex_sessions_in_one_folder_are_two(server, project, tmp_path):
    def recorded():
        return [len(session.rounds) for session in read_traces([server.directory / "rounds.csv"])]

    server.generate(tokens(50))
    before = wait_until(recorded, "there is a round")
    for _ in range(2):
        agents.run(agents.codex, tmp_path, project, server.url)
    assert server.worker()["sessions"] == 3
    wait_until(lambda: recorded().count(2) == before.count(2) + 2, "both are recorded")


@pytest.mark.parametrize("agent", TOOL_OF, ids=lambda agent: agent.__name__)
def test_a_second_prompt_keeps_the_cache_and_the_agents_own_log_reads_as_the_server_saw_it(
    server, project, tmp_path, agent
):
    def lengths(path):
        return [
            [(r.prompt_len, r.output_len, r.tool) for r in s.rounds] for s in read_traces([path])
        ]

    before = server.worker()["continuations"]
    for goes_on in (False, True):
        agents.run(
            agent, tmp_path, project, server.url, goes_on, CLAUDE_CODE_ATTRIBUTION_HEADER="1"
        )
    turns = [
        server.get(f"/coda/requests/{rid}").json()["kv_tokens"] for rid in server.start_times()
    ]
    assert (len(turns), server.worker()["continuations"]) == (3, before + 2)
    # A resumed Qwen Code moves its note of the date out of the first prompt.
    for earlier, turn in pairwise(turns[:2] if agent is agents.qwen_code else turns):
        assert turn["device"] >= 0.95 * sum(earlier.values())

    (logged,) = lengths(tmp_path / LOGS_OF[agent])
    wait_until(lambda: logged in lengths(server.directory / "rounds.csv"), "it is recorded")
