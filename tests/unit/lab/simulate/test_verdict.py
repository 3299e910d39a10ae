"""What a plan concludes from its runs. Here a policy's share on time is a function of the load."""

import dataclasses
import re
from functools import partial
from pathlib import Path

import msgspec
import pytest

from coda_sglang.cli import main
from coda_sglang.lab.load.metrics import compute_metrics
from coda_sglang.lab.load.records import RequestRecord
from coda_sglang.lab.load.results import read_results
from coda_sglang.lab.load.scenario import Slo, WorkloadOptions
from coda_sglang.lab.plan.capacity import Goal, capacity_of, share_margin
from coda_sglang.lab.plan.choices import choice_of
from coda_sglang.lab.plan.plan_file import Plan
from coda_sglang.lab.plan.planner import Planner
from coda_sglang.lab.plan.verdict import verdict
from coda_sglang.lab.simulate.pool import RunFailed
from coda_sglang.lab.simulate.systems import node_of
from coda_sglang.lab.traces.synthetic import synthetic_sessions

RESULT_V1 = Path(__file__).parents[1] / "load/result_v1.json"
(TEMPLATE, *_) = read_results(RESULT_V1)
replace = msgspec.structs.replace


def run_with(policy, sessions, lateness, seed=0):
    """`lateness` says for each task whether it is late. Each task has one request."""
    window, first = (
        replace(TEMPLATE.window, window_start_s=0, window_end_s=100),
        TEMPLATE.records[0],
    )
    fields = msgspec.structs.asdict(first) | {
        "outcome": "completed",
        "window_tokens": 1,
        "tool": None,
    }
    records = []
    for number, is_late in enumerate(lateness):
        end_s = 100 * number / len(lateness)
        sent_s = end_s - 1e4 * is_late
        records.append(
            RequestRecord(**fields | {"sent_s": sent_s, "first_token_s": sent_s, "end_s": end_s})
        )
    return replace(
        TEMPLATE,
        labels=replace(TEMPLATE.labels, policy=policy),
        load=replace(TEMPLATE.load, sessions=sessions),
        workload=replace(TEMPLATE.workload, seed=seed),
        window=window,
        records=records,
        metrics=compute_metrics(records, window, TEMPLATE.slo),
    )


def evenly(share, requests):
    return [int((n + 1) * (1 - share)) > int(n * (1 - share)) for n in range(requests)]


def capacity(policy, shares, requests=2000):
    runs = [run_with(policy, load, evenly(share, requests)) for load, share in shares.items()]
    return capacity_of(policy, runs, Goal())


def test_few_tasks_or_late_ones_in_a_burst_widen_the_margin():
    many, few = (share_margin([run_with("p", 1, evenly(0.9, n))]) for n in (2000, 200))
    burst = share_margin([run_with("p", 1, [True] * 200 + [False] * 1800)])
    assert many == pytest.approx(0.0154, abs=0.001) and few > 3 * many and burst > 10 * many


def test_shares_that_hover_around_the_target_are_too_close_to_call():
    stock = capacity("lpm", {50: 0.99, 58: 0.90, 63: 0.91, 68: 0.81}, requests=200)
    coda = capacity("coda", {50: 0.99, 60: 0.92, 64: 0.88, 80: 0.7}, requests=200)
    assert (stock.sessions, stock.interval, coda.interval) == (63, "50 to 68", "50 to 80")
    assert verdict({"": [stock, coda]}).startswith("Too close to call.")


def carries(stock, coda):
    return [capacity(name, {n: 0.99, n + 2: 0.5}) for name, n in (("lpm", stock), ("coda", coda))]


@pytest.mark.parametrize(
    ("small", "large", "expected"),
    [
        ((20, 30), (21, 31), "Coda carries 30 sessions (30 to 32) with small, against 20 (20 to"),
        ((20, 30), (21, 31), "More memory would add little."),
        ((20, 21), (20, 21), "Too close to call."),
        ((30, 20), (30, 20), "Coda won't raise your capacity."),
        ((10, 12), (20, 30), "Buy the memory: with small, the most is 12 (12 to 14)."),
        ((3, 3), (4, 4), "The memory probably pays"),
    ],
)
def test_the_verdict(small, large, expected):
    assert expected in verdict({"small": carries(*small), "large": carries(*large)})


def test_no_verdict_without_a_load_that_meets_the_target():
    assert verdict({"": [capacity("coda", {1: 0.5})]}).startswith("No load")


def plan_with(share_of, dp_size=1, agents=None, node=None):
    node = node or node_of()
    choice_with = partial(choice_of, node, max_wait_s=None, slo=Slo(), dp_size=dp_size)
    planner = Planner(
        node=node,
        choices=[choice_with(100 * dp_size * node.tp_size, 0)],
        choice_with=choice_with,
        goal=Goal(),
        slo=Slo(),
        workloads=[WorkloadOptions()],
        sessions=synthetic_sessions(0)[:5],
        trace_label="made up",
        is_synthetic=True,
        duration_s=100,
        dp_size=dp_size,
        agents=agents,
        profile_path=None,
    )

    def simulate(spec):
        case = spec.labels.policy, spec.load.sessions
        # Storage carries twice as many, and a larger pool as many more as it holds.
        gain = spec.system.device_tokens / node.defaults["device_tokens"]
        gain *= 1 + bool(spec.system.storage_tokens)
        if (share := share_of(case[0], case[1] / gain)) is None:
            raise RunFailed(spec.labels, spec.load, "Prefill out of memory")
        return run_with(*case, evenly(share, 300))

    return planner.run(lambda specs, _: list(map(simulate, specs)))


def test_a_load_at_which_the_server_stops_is_too_heavy_and_the_plan_goes_on():
    def share_of(policy, load):
        if "write_back" in policy and load > 24:
            return None
        return float(load <= 20 + 10 * ("write_back" in policy))

    plan = plan_with(share_of)
    assert 22 < plan.service.sessions_per_node <= 24
    (note, *_) = (note for note in plan.notes if "Prefill out of memory" in note)
    assert "100 GB of host memory" in note and "write_back" in note
    with pytest.raises(RunFailed, match="at 1 sessions"):
        plan_with(lambda *_: None)


@pytest.mark.parametrize(("coda_past_it", "expected"), [(0.8, "coda"), (0.1, "fcfs")])
def test_a_close_call_is_settled_past_capacity(coda_past_it, expected):
    def share_of(policy, load):
        # A third policy that does best past capacity does not decide between the other two.
        past_it = {"coda": coda_past_it, "fcfs": 0.3}.get(policy.partition(":")[0], 0.85)
        return 1 if load <= 20 else past_it

    plan = plan_with(share_of)
    assert f"--schedule-policy {expected} --tool" in plan.launch
    tried = [(run.policy, bool(run.max_running_requests)) for run in plan.past_capacity]
    shortest = [("shortest-prefill-first", is_capped) for is_capped in (False, True, True)]
    assert tried == [("fcfs", False), *shortest, ("coda", False)]


def test_a_capped_stock_server_that_carries_more_than_coda_is_recommended():
    plan = plan_with(lambda policy, load: float(load <= 20 + 20 * ("max_running" in policy)))
    assert "Coda won't raise your capacity" in plan.verdict and " running" in plan.verdict
    assert "--schedule-policy shortest-prefill-first --max-running-requests " in plan.launch


def test_a_service_is_counted_in_nodes_of_the_workers_that_were_simulated():
    def share_of(policy, load):
        return float(load <= 10 + 10 * policy.startswith("coda") + 10 * ("write_back" in policy))

    plan = plan_with(share_of, dp_size=4, agents=500)
    assert 28 <= plan.options[-1].sessions == plan.service.sessions_per_node / 4 <= 30
    assert "500 agents need 7 nodes, with a third left spare" in plan.verdict
    for flags in ("--dp-size 4", "--hicache-write-policy write_back", "--hicache-size 100"):
        assert flags in plan.launch


def test_a_plan_says_what_an_ssd_and_this_models_flags_would_carry():
    def carried(plan):
        found = re.findall(r"With (\S+ \S+).* would carry (\d+) ", "\n".join(plan.notes))
        return {name: round(int(count), -1) for name, count in found}

    def share_of(policy, load):
        return float(load <= 20 + 10 * ("mamba_max_states_per_path" in policy))

    plain = node_of()
    assert carried(plan := plan_with(share_of)) == {"4000 GB": 40}
    assert not any("--attn-dp-size" in note for note in plan.notes)
    hybrid = dataclasses.replace(plain, defaults=plain.defaults | {"state_slots": 99})
    assert carried(plan_with(share_of, node=hybrid))["--mamba-max-states-per-path 2,"] == 30
    mla = dataclasses.replace(
        plain, defaults=plain.defaults | {"tp_size": 4}, dcp_device_tokens=3 * 370_000
    )
    assert carried(plan := plan_with(share_of, node=mla))["--dcp-size 4,"] == 60
    assert "--attn-dp-size" in plan.notes[-1]


def test_a_plan_of_the_first_release_still_makes_a_report(tmp_path):
    option = msgspec.to_builtins(capacity("coda", {7: 1})) | {"host_gb": 96, "storage_gb": 0}
    for newer in ("write_policy", "sessions_interval", "aging_factor", "task_slo_share"):
        del option[newer]
    document = {"format_version": 1, "verdict": "As it was.", "launch": "python", "notes": []}
    document |= {
        "goal": {"on_time": 0.9, "max_wait_s": 300},
        "slo": Slo(),
        "seeds": [0],
        "node_name": "m on 1 x g",
    }
    (tmp_path / "plan.json").write_bytes(msgspec.json.encode(document | {"options": [option]}))
    (tmp_path / "plan.runs.json").write_bytes(RESULT_V1.read_bytes())
    assert main(["report", str(tmp_path / "plan.json"), "--out", str(tmp_path / "r.html")]) == 0
    page = (tmp_path / "r.html").read_text()
    assert "As it was." in page and "<td>7</td><td>not known</td>" in page
    assert "90% of requests on time and no wait over 300 s" in page and "of tasks on" not in page
    assert msgspec.json.decode((tmp_path / "plan.json").read_bytes(), type=Plan).service is None
