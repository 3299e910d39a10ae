from types import SimpleNamespace

import pytest

from coda_sglang.bench.capacity import Capacity, Goal, verdict
from coda_sglang.bench.clients import Clients
from coda_sglang.bench.scenario import Load, WorkloadOptions
from coda_sglang.bench.workload import Workload
from coda_sglang.cli import main
from coda_sglang.simulate.plan import Choice, search_all
from coda_sglang.simulate.search import MOST_SESSIONS, STOCK_POLICIES, load_for, search_policies
from coda_sglang.simulate.systems import node_of, system_of
from coda_sglang.traces.trace import Round, Session


@pytest.mark.parametrize("guess", [1, 30, 500])
@pytest.mark.parametrize("limits", [(20, 26, 22, 40), (0, 0, 0, 1), (5000,) * 4, (30, 10, 50, 7)])
def test_the_search_ends_within_8_percent_of_each_limit_that_matters(limits, guess):
    limit_of = dict(zip((*STOCK_POLICIES, "coda"), limits, strict=True))
    search, passed, is_met, probes = (
        search_policies("coda", guess),
        dict.fromkeys(limit_of, 0),
        None,
        0,
    )
    while (probe := _send(search, is_met)) is not None:
        policy, load = probe
        is_met, probes = load <= limit_of[policy], probes + 1
        passed[policy] = max(passed[policy], load * is_met)
    for found, limit in (
        (passed["fcfs"], limits[0]),
        (max(map(passed.get, STOCK_POLICIES)), max(limits[:3])),
        (passed["coda"], limits[3]),
    ):
        assert min(limit, MOST_SESSIONS) / 1.08 - 1 < found <= limit
    assert probes <= (20 if guess == 30 else 30)


def _send(search, value):
    try:
        return search.send(value)
    except StopIteration:
        return None


def test_a_seed_that_fails_the_first_load_is_not_said_to_carry_nothing():
    # Seed 0 makes up for seed 1 in the mean, and the second stock policy starts above 30.
    limits = {"fcfs": (30, 30), STOCK_POLICIES[1]: (33, 28), "lpm": (0, 0), "coda": (40, 40)}

    def runs_for(_choice, policy, load):
        return [
            SimpleNamespace(
                load=SimpleNamespace(sessions=load),
                workload=SimpleNamespace(seed=seed),
                labels=SimpleNamespace(timing="simulated"),
                metrics=SimpleNamespace(
                    slo_share=1.0 if load <= limit else 0.85, ttft_max_s=1, output_tps=1
                ),
            )
            for seed, limit in enumerate(limits[policy])
        ]

    choice = Choice(0, 0, None, {})
    search_all([choice], 30, Goal(), runs_for, lambda runs: runs)

    lowest, highest = choice.capacities(Goal())[1].sessions_range
    assert 28 * 0.85 <= lowest <= 28 < highest <= 33


def carries(stock, coda):
    figures = {
        f"{name}_range": (0, 0) for name in ("sessions", "slo_share", "ttft_max_s", "output_tps")
    }
    figures |= {"slo_share": 1, "ttft_max_s": 1, "output_tps": 1, "timing": "simulated"}
    pairs = ("lpm", stock), ("coda", coda)
    return [Capacity(policy=name, sessions=n, fails_at=n + 1, **figures) for name, n in pairs]


@pytest.mark.parametrize(
    ("small", "large", "expected"),
    [
        ((20, 30), (21, 31), "Coda carries 30 sessions with small, against 20 for lpm. More"),
        ((20, 21), (20, 21), "Coda won't help you: lpm carries 20 sessions with small; Coda, 21."),
        (
            (10, 12),
            (20, 30),
            "with large, against 20 for lpm. Buy the memory: with small, the most is 12.",
        ),
        ((0, 0), (0, 0), "No load"),
    ],
)
def test_the_verdict(small, large, expected):
    assert expected in verdict({"small": carries(*small), "large": carries(*large)})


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


def test_nvidias_tables_give_times_and_pools():
    pytest.importorskip("aiconfigurator_core")
    plain, fp8, drafted, wide = (
        node_of(gpu="H100", model="qwen3-32b", **{"tp_size": 2} | changes)
        for changes in ({}, {"kv_dtype": "fp8"}, {"accept_length": 3}, {"tp_size": 4})
    )
    assert plain.token_bytes("host") == 2 * fp8.token_bytes("host") == 64 * 2 * 8 * 128 * 2
    assert wide.defaults["device_tokens"] > 3 * plain.defaults["device_tokens"] / 2
    step_ms, *quicker = (
        n.hardware.timing.decode_ms([30_000] * 8) for n in (plain, fp8, drafted, wide)
    )
    assert max(quicker) < step_ms < 50


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model zai-org/GLM-52-FP8 --gpu h200", "nearest are zai-org/GLM-5.2-FP8"),
        ("--gpu h20O", "nearest are h200"),
        ("--model zai-org/GLM-5.2-FP8 --gpu h100", "raise --tp-size"),
        ("--host-gb 20", "more than the 36 GB of KV"),
        ("--host-gb lots", "such as 512, 96GiB"),
        ("--host-gb 0 --storage-gb 100", "--host-gb must be more"),
        ("--on-time 90", "a share"),
        ("--accept-length 0.5", "from 1 to 8"),
    ],
)
def test_a_bad_option_is_named_before_any_run(capsys, arguments, message):
    pytest.importorskip("aiconfigurator_core")
    assert main(["plan", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sessions", "cycle_s", "asked_s", "warmup_s", "duration_s"),
    [
        (50, 40, None, 400, 1500),
        (100, 1.9, None, 40, 150),
        (2000, 1, None, 8, 30),
        (2000, 1, 900, 400, 900),
    ],
)
def test_only_runs_of_very_many_requests_are_cut(sessions, cycle_s, asked_s, warmup_s, duration_s):
    load = load_for(sessions, cycle_s, asked_s, max_wait_s=300)

    assert (load.warmup_s, load.duration_s) == pytest.approx((warmup_s, duration_s))
