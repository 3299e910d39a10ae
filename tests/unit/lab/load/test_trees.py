"""Sub-agents, from the logs to the moments at which their requests are sent."""

import json

import pytest

from coda_sglang.cli import main
from coda_sglang.lab.load.clients import Clients
from coda_sglang.lab.load.records import CachedTokens
from coda_sglang.lab.load.scenario import Load, WorkloadOptions
from coda_sglang.lab.load.workload import Workload
from coda_sglang.lab.traces.readers import read_traces
from coda_sglang.lab.traces.stats import most_live_sessions
from coda_sglang.lab.traces.trace import Round, Session, TraceError
from tests.unit.lab.traces.test_agent_logs import codex, count, reply, save, user

HEADER = (
    "session_id,round_idx,input_len,output_len,prefix_len,tool_wait_after_ms,"
    "parent_id,parent_round,start_after_ms,resume_after_ms\n"
)
# The parent waits for a and b, and not for c. b has a sub-agent of its own.
TREE = """p,5,100,1,0,900000,,,,
p,7,10,1,101,,,,,
a,0,20,1,0,4000,p,5,1000,2000
a,1,20,1,21,,,,,
b,0,30,1,0,,p,5,2000,1000
c,0,40,1,0,,p,5,100000,
d,0,50,1,0,,b,0,1000,
"""


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "tree.csv").write_text(HEADER + TREE)
    return tmp_path / "tree.csv"


def play(sessions, reply_s=10, fails=None, **options):
    """Each request's session and the time at which it was sent, and the records."""
    workload = Workload(sessions, WorkloadOptions(min_rounds=1, preamble_tokens=0, **options))
    clients = Clients(workload, Load(sessions=1, once=True, ramp_s=0, warmup_s=0, duration_s=None))
    sent, now_s = [], 0
    while (now_s := clients.next_due_s()) is not None:
        for send in clients.due(now_s):
            sent.append((send.session.trace_id, now_s))
            if send.session.trace_id == fails:
                clients.on_error(send.attempt, now_s, "no")
            else:
                clients.on_finish(send.attempt, now_s + reply_s, [1], CachedTokens())
    assert clients.sessions_ended == 1
    return sent, clients.close(1e4)


def links(sessions):
    return [
        (child.session.rounds[0].prompt_len, child.round, child.start_after_s, child.resume_after_s)
        for session in sessions
        for child in session.sub_agents
    ]


@pytest.mark.parametrize(("reply_s", "resumed_s"), [(10, 37), (20, 67)])
def test_a_parent_resumes_when_the_sub_agents_that_it_waits_for_have_ended(
    tree, reply_s, resumed_s
):
    sent, records = play(read_traces([tree]), reply_s, sub_agents=True)
    assert sent[:3] == [("p", 0), ("a", reply_s + 1), ("b", reply_s + 2)]
    assert sent[-2:] == [("p", resumed_s), ("c", reply_s + 100)]
    numbers = {record.trace_session: record.session for record in records}
    parents = {record.trace_session: record.parent for record in records}
    assert len(set(numbers.values())) == 5
    assert parents == {"p": None, "d": numbers["b"]} | dict.fromkeys("abc", numbers["p"])


def test_a_parent_does_not_wait_for_ever_on_a_sub_agent_that_fails_or_is_too_long(tree):
    sent, _ = play(read_traces([tree]), fails="a", sub_agents=True)
    assert ("p", 23) in sent
    long_child = tree.read_text().replace("a,0,20", "a,0,9999").replace("b,0,30", "b,0,9999")
    tree.write_text(long_child)
    sent, _ = play(read_traces([tree]), sub_agents=True, max_context=1000, max_gap_s=50)
    assert sent == [("p", 0), ("c", 60), ("p", 60)]


def test_by_default_each_sub_agent_is_a_session_as_in_a_file_without_links(tree, tmp_path):
    rows = (",".join(line.split(",")[:6]) + "\n" for line in tree.read_text().splitlines())
    (tmp_path / "flat.csv").write_text("".join(rows))
    for seed in range(6):
        linked, flat = (read_traces([path]) for path in (tree, tmp_path / "flat.csv"))
        assert play(linked, seed=seed) == play(flat, seed=seed)


def test_a_session_joined_in_mid_life_keeps_its_later_sub_agents(tree):
    tree.write_text(tree.read_text() + "p,1,90,1,0,300000,,,,\n")
    options = WorkloadOptions(min_rounds=1, sub_agents=True)
    joined = map(Workload(read_traces([tree]), options).steady_state.rest_of, range(20))
    assert {(len(s.rounds), c.round) for s in joined for c in s.sub_agents} == {(3, 1)}


def test_links_outlast_a_conversion(tree, tmp_path):
    out = tmp_path / "out.csv"
    assert main(["trace", "convert", str(tree), "--out", str(out)]) == 0
    assert links(read_traces([out])) == links(read_traces([tree])) != []
    assert main(["trace", "convert", str(tree), "--no-sub-agents", "--out", str(out)]) == 0
    assert len(read_traces([out])) == 1 and "parent_id" not in out.read_text()


@pytest.mark.parametrize(
    ("link", "message"), [("x,0,,", "session 'x'"), ("p,6,,", "round 6"), ("p,,,", "is empty")]
)
def test_a_link_to_nothing_is_refused(tree, link, message):
    tree.write_text(f"{HEADER}{TREE}e,0,9,1,0,,{link}\n")
    with pytest.raises(TraceError, match=f"line 9: .*{message}"):
        read_traces([tree])


def test_sessions_that_are_each_others_parent_stay_on_their_own(tree):
    tree.write_text(f"{HEADER}x,0,9,1,0,,y,0,,\ny,0,9,1,0,,x,0,,\n")
    assert [(s.is_sub_agent, s.sub_agents) for s in read_traces([tree])] == [(False, ())] * 2


def test_claude_codes_sub_agents_in_files_of_their_own(tmp_path):
    parent = user(0), reply(2, "a", 0, 900, 5, "Task"), user(30), reply(31, "b", 900, 50, 5)
    save(tmp_path / "s.jsonl", *parent)
    for name, ends_s in (("1", 27), ("2", 45)):
        own = {"isSidechain": True, "agentId": name}
        lines = user(3, **own), reply(ends_s, name, 0, 100 * int(name), 5, **own)
        save(tmp_path / f"s/subagents/agent-{name}.jsonl", *lines)
    assert links(read_traces([tmp_path])) == [(100, 0, 1, 3), (200, 0, 1, None)]


def test_codexs_sub_agents(tmp_path):
    save(
        tmp_path / "p.jsonl",
        codex(0, "session_meta", id="1"),
        count(2, 9, 9, 1),
        count(9, 20, 11, 1),
    )
    source = {"subagent": {"thread_spawn": {"parent_thread_id": "1"}}}
    save(tmp_path / "c.jsonl", codex(3, "session_meta", id="2", source=source), count(5, 7, 7, 1))
    assert links(read_traces([tmp_path])) == [(7, 0, 3, 4)]


@pytest.mark.parametrize("clock_s", [0, 102])
def test_wekas_sub_agents_on_their_own_clock_or_their_parents(tmp_path, clock_s):
    def request(at_s):
        return {"t": at_s, "in": 9, "out": 1, "hash_ids": [], "api_time": 1}

    child = {"type": "subagent", "t": 102, "requests": [request(clock_s), request(clock_s + 5)]}
    requests = [request(0), request(100), child, request(110)]
    (tmp_path / "w.json").write_text(json.dumps({"id": 1, "block_size": 4, "requests": requests}))
    assert links(read_traces([tmp_path])) == [(9, 1, 1, 2)]


def test_the_most_sessions_that_are_live_at_once():
    rounds = Round(0, 9, 1, gap_s=100), Round(9, 9, 1)
    sessions = [Session("s", rounds, start_s) for start_s in (0, 50, 90, 149)]
    assert (most_live_sessions(sessions), most_live_sessions(sessions, max_gap_s=45)) == (3, 2)
    assert most_live_sessions([Session("s", rounds)]) is None
