from array import array

import pytest

from coda_sglang.policy.sessions.ids import ClientIds, Speaker
from coda_sglang.policy.sessions.session import Task
from coda_sglang.policy.sessions.table import SessionTable
from coda_sglang.policy.sessions.tasks import Tasks

PERSON, AGENT = Speaker.PERSON, Speaker.AGENT


class Agent:
    """Each of its requests is allowed 10 s."""

    def __init__(self):
        self.table, self.tasks, self.now_ms, self.histories = SessionTable(10**6), Tasks(), 0, {}

    def send(self, waits_on, after_s=1, conversation=1, **ids):
        history = self.histories.setdefault(conversation, array("q"))
        history.extend(range(start := conversation * 10**6 + len(history), start + 1_000))
        self.now_ms, ids = self.now_ms + after_s * 1e3, ClientIds(**ids)
        arrival = self.table.arrive(history[:], None, self.now_ms, ids.session)
        task = self.tasks.join(arrival, ids, self.table, self.now_ms)
        task.requests, task.allowed_ms = task.requests + 1, task.allowed_ms + 10_000
        self.table.start(arrival.session)
        self.table.leave(arrival.session, array("q"), waits_on, self.now_ms)
        return task


# What each reply waits on, and the last request. Then whether that begins a task.
CASES = {
    "a tool's return": (["bash"], {}, False),
    "a slow tool's": (["bash"], {"after_s": 900}, False),
    "a reply with no call, from an agent whose calls are read": (["bash", "human"], {}, True),
    "the same, from one whose calls never are": (["human", "human"], {}, False),
    "the same, after the time that a person takes": (["human"], {"after_s": 60}, True),
    "with no parser, a quick return": (["unknown"], {}, False),
    "with no parser, a person's message": (["unknown"], {"speaker": PERSON}, True),
    "with no parser, a slow tool's result": (["unknown"], {"speaker": AGENT, "after_s": 60}, False),
    "a person who interrupts": (["bash"], {"speaker": PERSON}, True),
}


@pytest.mark.parametrize(("replies", "last", "begins"), CASES.values(), ids=CASES)
def test_what_begins_a_task(replies, last, begins):
    agent = Agent()
    *_, before = [agent.send(waits_on) for waits_on in replies]
    assert (agent.send("bash", **last) is not before) == begins


@pytest.mark.parametrize("tie", [{"task": 7}, {"session": 3}], ids=["named", "by its session"])
def test_a_sub_agent_or_a_compaction_belongs_to_the_task_that_started_it(tie):
    agent = Agent()
    task = agent.send("task", speaker=PERSON, **tie)
    assert agent.send("bash", conversation=2, speaker=Speaker.OPENING, **tie) is task
    assert agent.send("bash", conversation=3, speaker=AGENT, session=4) is not task


def test_a_title_request_is_a_task_of_its_own():
    agent = Agent()
    task = agent.send("bash", session=3, task=7)
    assert agent.send("human", conversation=2, session=3, speaker=PERSON).requests == 1
    assert agent.send("bash", session=3, task=7) is task


def test_a_late_task_is_as_long_as_the_time_that_it_has_taken():
    assert [Task(1, 10.0, taken_ms).length_ms for taken_ms in (4.0, 90.0)] == [10, 90]
