import pytest

from coda_sglang.lab.load.clients import MAX_TIMEOUTS, Cancel, Clients
from coda_sglang.lab.load.records import CachedTokens, Window
from coda_sglang.lab.load.scenario import Load, WorkloadOptions
from coda_sglang.lab.load.workload import Workload
from coda_sglang.lab.traces.trace import Round, Session

SESSION = Session("s", (Round(0, 100, 3, 5.0, "Bash"), Round(103, 20, 3, 99.0, "human")))
REPLY = [1, 2, 3]
COLD = CachedTokens()


def make_clients(token_weight=1, **load):
    defaults = {"sessions": 1, "ramp_s": 0, "warmup_s": 0, "duration_s": 100, "timeout_s": 10}
    workload = Workload([SESSION], WorkloadOptions(min_rounds=1, preamble_tokens=0))
    return Clients(workload, Load(**defaults | load), token_weight)


def drain(clients, answer):
    """Runs until nothing is planned, calling `answer` on each send, and returns the sends."""
    sends = []
    while (now_s := clients.next_due_s()) is not None:
        for action in clients.due(now_s):
            if not isinstance(action, Cancel):
                sends.append(action)
                answer(action.attempt, now_s)
    return sends


def test_a_session_waits_for_its_tool_and_the_next_session_starts_when_it_ends():
    clients = make_clients()
    (first,) = clients.due(0)
    assert (first.output_len, first.tool) == (3, "Bash")
    clients.on_finish(first.attempt, 2, REPLY, COLD)
    assert clients.next_due_s() == 7
    assert clients.due(6.9) == []
    (second,) = clients.due(7)
    assert second.prompt_ids[:103].tolist() == first.prompt_ids.tolist() + REPLY
    clients.on_finish(second.attempt, 8, REPLY, CachedTokens(device=60, host=42))
    (third,) = clients.due(8)
    assert (third.session.number, third.round_index) == (1, 0)
    records = clients.close(9)
    assert [record.outcome for record in records] == ["completed", "completed", "unfinished"]
    assert [record.appended_tokens for record in records] == [100, 20, 100]
    assert (records[1].reusable_tokens, records[1].host_tokens) == (102, 42)


def test_sessions_start_within_the_ramp_in_the_order_drawn():
    sends = make_clients(sessions=20, ramp_s=5).due(5)
    assert [send.session.number for send in sends] == list(range(20))
    assert len({send.at_s for send in sends}) == 20


def test_poisson_arrivals_keep_their_rate_whatever_the_server_does():
    def arrivals(served):
        clients = make_clients(sessions=None, rate=4, timeout_s=1000)
        sends = drain(clients, lambda a, now_s: served and clients.on_finish(a, now_s, REPLY, COLD))
        return [send.at_s for send in sends if send.round_index == 0]

    assert arrivals(served=True) == arrivals(served=False)
    assert len(arrivals(served=True)) == pytest.approx(400, rel=0.15)


@pytest.mark.parametrize("rate", [None, 2.0])
def test_once_plays_the_first_sessions_and_finishes(rate):
    clients = make_clients(sessions=3, rate=rate, once=True, duration_s=None)
    assert not clients.finished(0)
    sends = drain(clients, lambda attempt, now_s: clients.on_finish(attempt, now_s, REPLY, COLD))
    assert len(sends) == 6
    assert clients.finished(sends[-1].at_s)


def test_a_silent_request_is_retried_and_timed_from_its_first_try():
    clients = make_clients()
    (first,) = clients.due(0)
    cancel, retry = clients.due(10)
    assert cancel == Cancel(first.attempt)
    assert retry.attempt != first.attempt
    assert retry.prompt_ids == first.prompt_ids
    clients.on_tokens(first.attempt, 11, 1)
    clients.on_finish(first.attempt, 11, REPLY, COLD)
    clients.on_error(first.attempt, 11, "aborted")
    clients.on_finish(retry.attempt, 12, REPLY, COLD)
    (record,) = clients.close(13)
    assert (record.sent_s, record.first_token_s, record.timeouts, record.errors) == (0, 12, 1, 0)


def test_each_token_puts_off_the_timeout_and_a_broken_reply_is_not_counted():
    clients = make_clients()
    (send,) = clients.due(0)
    clients.on_tokens(send.attempt, 9, 1)
    assert clients.due(18) == []
    assert clients.due(19)[0] == Cancel(send.attempt)
    (record,) = clients.close(20)
    assert (record.first_token_s, record.window_tokens) == (None, 0)


@pytest.mark.parametrize(
    "fail",
    [
        lambda clients, attempt, now_s: clients.on_error(attempt, now_s, "refused"),
        lambda clients, attempt, now_s: clients.on_finish(attempt, now_s, [], COLD),
    ],
    ids=["error", "empty reply"],
)
def test_requests_that_always_fail_are_counted_and_neither_spin_nor_stall(fail):
    clients = make_clients(duration_s=9)
    sends = drain(clients, lambda attempt, now_s: fail(clients, attempt, now_s))
    records = clients.close(9)
    assert [send.at_s for send in sends[:4]] == [0, 0.5, 1.5, 2.5]
    assert [record.outcome for record in records] == ["failed"] * 3 + ["unfinished"]
    assert sum(record.errors for record in records) == len(sends)


def test_once_ends_even_if_the_server_never_answers():
    clients = make_clients(once=True, duration_s=None)
    assert len(drain(clients, lambda attempt, now_s: None)) == MAX_TIMEOUTS
    assert [record.outcome for record in clients.close(1000)] == ["failed"]


def test_a_client_gives_up_after_three_tries_and_another_takes_its_seat():
    clients = make_clients(duration_s=35)
    assert [send.at_s for send in drain(clients, lambda attempt, now_s: None)] == [0, 10, 20, 31]
    assert [record.outcome for record in clients.close(35)] == ["failed", "unfinished"]


def test_only_tokens_inside_the_window_count():
    clients = make_clients(warmup_s=2, duration_s=3)
    (send,) = clients.due(0)
    clients.on_tokens(send.attempt, 1.5, 1)
    clients.on_tokens(send.attempt, 2.5, 1)
    clients.on_finish(send.attempt, 5.5, REPLY, COLD)
    assert clients.window(6) == Window(2, 5)
    (record,) = clients.close(6)
    assert (record.outcome, record.end_s, record.window_tokens) == ("unfinished", 5, 1)
    assert record.token_gaps == [(1.0, 1)]


@pytest.mark.parametrize(
    ("close_s", "window", "tokens"), [(3, Window(0, 3), 3), (5, Window(4, 5), 0)]
)
def test_the_warm_up_is_measured_only_if_the_run_stops_in_it(close_s, window, tokens):
    clients = make_clients(warmup_s=4)
    clients.on_finish(clients.due(0)[0].attempt, 1, REPLY, COLD)
    assert clients.window(close_s) == window
    assert clients.close(close_s)[0].window_tokens == tokens


def test_a_request_that_fell_due_unasked_is_still_recorded():
    (record,) = make_clients().close(4)
    assert (record.outcome, record.sent_s, record.end_s) == ("unfinished", 0, 4)


def test_token_weight_gives_records_in_real_tokens():
    clients = make_clients(token_weight=8)
    (send,) = clients.due(0)
    clients.on_tokens(send.attempt, 1, 1)
    clients.on_tokens(send.attempt, 1.48, 2)
    clients.on_finish(send.attempt, 1.48, REPLY, CachedTokens(device=10))
    (record,) = clients.close(2)
    assert (record.prompt_tokens, record.device_tokens) == (800, 80)
    assert record.requested_tokens == record.output_tokens == record.window_tokens == 24
    assert record.token_gaps == [(pytest.approx(0.03, rel=0.02), 16)]
