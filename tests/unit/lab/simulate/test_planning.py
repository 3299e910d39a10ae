import contextlib
from collections import defaultdict

import pytest

from coda_sglang.cli import main
from coda_sglang.lab.load.clients import Clients
from coda_sglang.lab.load.scenario import Load, Slo, WorkloadOptions
from coda_sglang.lab.load.workload import Workload
from coda_sglang.lab.plan.capacity import Variant, variant_fields
from coda_sglang.lab.plan.choices import choice_of
from coda_sglang.lab.plan.search import (
    MOST_SESSIONS,
    STOCK_POLICIES,
    WRITE_BACK,
    Estimate,
    capped,
    load_for,
    search_policies,
)
from coda_sglang.lab.simulate.systems import node_of, system_of
from coda_sglang.lab.traces.trace import Round, Session


def searched(limit_of, estimate, has_host_tier):
    """Returns the heaviest load that each policy passed, and the probes."""
    search = search_policies("coda", Estimate(estimate, 1.0, batch=16), has_host_tier)
    passed, probes, is_met = defaultdict(int), [], None
    with contextlib.suppress(StopIteration):
        while probe := search.send(is_met):
            is_met = probe.sessions <= limit_of.get(probe.policy, 0)
            passed[probe.policy] = max(passed[probe.policy], probe.sessions * is_met)
            probes.append(probe)
    return passed, probes


@pytest.mark.parametrize("estimate", [1, 30, 500])
@pytest.mark.parametrize(
    "limits", [(20, 26, 22, 21, 9, 25, 40), (*[0] * 6, 1), (5000,) * 7, (30, 10, 12, 9, 9, 50, 7)]
)
def test_the_search_ends_within_8_percent_of_each_limit_that_matters(limits, estimate):
    limit_of = dict(zip((*STOCK_POLICIES, "coda"), limits, strict=True))
    passed, probes = searched(limit_of, estimate, has_host_tier=False)
    for found, limit in (
        (passed["fcfs"], limits[0]),
        (max(passed[policy] for policy in STOCK_POLICIES), max(limits[:-1])),
        (passed["coda"], limits[-1]),
    ):
        assert min(limit, MOST_SESSIONS) / 1.08 - 1 < found <= limit
    assert len(probes) <= (25 if estimate == 30 else 35)


@pytest.mark.parametrize(("stock", "coda"), [(30, 50), (15, 50), (30, 25)])
def test_write_back_is_tried_for_both_sides(stock, coda):
    limit_of = dict.fromkeys(STOCK_POLICIES, 20) | {"coda": 35, "coda" + WRITE_BACK: coda}
    limit_of |= {policy + WRITE_BACK: stock for policy in STOCK_POLICIES}
    passed, probes = searched(limit_of, 20, has_host_tier=True)
    for side, limit in (("fcfs", max(20, stock)), ("coda", max(35, coda))):
        assert max(passed[side], passed[side + WRITE_BACK]) > limit / 1.08 - 1
    assert probes[0].later == pytest.approx(len(probes), rel=0.5)
    assert probes[-1].later < 3


@pytest.mark.parametrize("cap", [16, 8])
def test_the_stock_server_is_tried_with_a_cap_on_running_requests(cap):
    limit_of = dict.fromkeys(STOCK_POLICIES, 20) | {capped(cap): 40, "coda": 35}
    passed, _ = searched(limit_of, 20, has_host_tier=False)
    assert passed[capped(cap)] > passed["coda"] > 20


def test_a_plan_names_the_flags_of_a_variant():
    variant = Variant(**variant_fields(capped(8) + WRITE_BACK))
    assert variant.name == "shortest-prefill-first, at most 8 running, write-back"


def test_a_steady_state_finds_sessions_where_they_spend_their_time():
    quick = Session("quick", tuple(Round(100 * n, 100, 1, 1.0) for n in range(10)))
    away = Session("away", (Round(0, 50, 1, 1000.0), Round(51, 50, 1)))
    workload = Workload([quick] * 10 + [away], WorkloadOptions(min_rounds=1, max_gap_s=1e6))
    joined = [workload.steady_state.rest_of(number) for number in range(100)]
    # Ten quick sessions last 350 s in all.
    assert 70 <= sum(session.id == "away" for session in joined) <= 78
    assert 400 < sum(s.rounds[0].gap_s for s in joined if s.id == "away") / 74 < 600
    assert {len(s.rounds) for s in joined if s.id == "quick"} > {2, 5, 8}


def test_as_recorded_each_session_starts_when_it_did():
    sessions = [
        Session(name, (Round(0, 9, 1),), start_s) for name, start_s in (("a", 130), ("b", 100))
    ]
    load = Load(sessions=2, once=True, as_recorded=True, warmup_s=0, duration_s=None)
    sent = Clients(Workload(sessions, WorkloadOptions(min_rounds=1)), load).due(99)
    assert [(send.session.trace_id, send.at_s) for send in sent] == [("b", 0), ("a", 30)]


def test_sizes_take_units():
    system = system_of(node_of(), host_tokens="96GiB", storage_tokens="1 tb", device_tokens="9000")
    assert (system.device_tokens, system.host_tokens) == (9000, 2**20)
    assert system.storage_tokens == round(1e12 / (96 * 1024))


def test_a_store_is_no_faster_than_its_readers_or_its_share_of_the_disk():
    alone, shared = (system_of(node_of(), workers, storage_tokens=10**6) for workers in (1, 2))
    assert (alone.storage_gb_per_s, shared.storage_gb_per_s, alone.page_tokens) == (4.7, 3.45, 64)


def test_coda_is_given_a_target_that_allows_no_time_for_tokens():
    assert 0 < choice_of(node_of(), 0, 0, None, Slo(slo_token_ms=0)).settings["target_token_ms"] < 1


def test_the_list_of_models(capsys):
    pytest.importorskip("aiconfigurator_core")
    assert main(["plan", "--list"]) == 0
    listed = capsys.readouterr().out.split()
    assert {"Qwen/Qwen3.5-122B-A10B", "Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8"} <= set(listed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model zai-org/GLM-52-FP8 --gpu h200", "nearest are zai-org/GLM-5.2-FP8"),
        ("--gpu h20O", "nearest are h200"),
        ("--model zai-org/GLM-5.2-FP8 --gpu h100", "raise --tp-size"),
        ("--model tests --gpu h200", "cannot read tests/config.json"),
        ("--storage-gb 0,4,000", "write 4000 for 4,000"),
        ("--host-gb 1,536", "write 1536 for 1,536"),
        ("--storage-gb 16,000", "write 16000 for 16,000"),
        ("--host-gb 60 --dp-size 2", "more than the 73 GB of KV"),
        ("--host-gb 20", "more than the 36 GB of KV"),
        ("--host-gb lots", "such as 512, 96GiB"),
        ("--host-gb 0 --storage-gb 100", "--host-gb must be more"),
        ("--on-time 90", "a share"),
        ("--accept-length 0.5", "from 1 to 8"),
    ],
)
def test_a_bad_option_is_named_before_any_run(capsys, monkeypatch, arguments, message):
    pytest.importorskip("aiconfigurator_core")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main(["plan", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sessions", "cycle_s", "asked_s", "warmup_s", "duration_s"),
    [
        (50, 40, None, 400, 1500),
        (90, 1.9, None, 40, 150),
        (2000, 1, None, 8, 30),
        (2000, 1, 900, 400, 900),
    ],
)
def test_only_runs_of_very_many_requests_are_cut(sessions, cycle_s, asked_s, warmup_s, duration_s):
    load = load_for(sessions, Estimate(1, cycle_s), asked_s, max_wait_s=300)

    assert (load.warmup_s, load.duration_s) == pytest.approx((warmup_s, duration_s))


def test_a_fast_gpus_runs_are_cut_too():
    assert load_for(1, Estimate(1, 1e9, step_s=1900 / 18_000), None, 300).duration_s == 750
