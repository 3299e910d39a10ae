"""`coda simulate` as a user runs it. Each call loads SGLang, so the calls are few and shared."""

import contextlib
import json
import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from tests.support.server import CODA, interruptible, wait_until

pytestmark = pytest.mark.slow

POLICIES = ["fcfs", "shortest-prefill-first", "uniboost", "coda", "coda-paper", "cachewise"]
SHORT = ["--warmup-s", 900, "--duration-s", 600, "--ramp-s", 60]
HEADER = "session_id,round_idx,input_len,output_len,prefix_len,tool_wait_after_ms\n"


def command(result, *options):
    return [CODA, "simulate", "--json", result, *map(str, options)]


def simulate(result, *options):
    done = subprocess.run(command(result, *options), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(result.read_text())["runs"], done.stderr


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """A sweep that is stopped with Ctrl-C and run again. An equal setting repeats one run."""
    result = tmp_path_factory.mktemp("sweep") / "result.json"
    policies = ",".join([*POLICIES, "coda:coda_frontier=64"])
    options = ["--policy", policies, "--sessions", 24, *SHORT]
    with subprocess.Popen(
        command(result, *options), stderr=subprocess.PIPE, text=True, preexec_fn=interruptible
    ) as first:
        wait_until(result.exists, "a run is saved", timeout_s=600)
        first.send_signal(signal.SIGINT)
        stopped = first.communicate(timeout=120)[1]
    saved = len(json.loads(result.read_text())["runs"])
    runs, resumed = simulate(result, *options)
    runs = {run["policy"]: run for run in runs}
    return SimpleNamespace(**locals())


@pytest.mark.smoke
@pytest.mark.thorough
def test_a_short_run_completes(tmp_path):
    options = "--policy", "coda", "--sessions", 4, "--warmup-s", 10, "--ramp-s", 5
    (run,), _ = simulate(tmp_path / "result.json", *options, "--duration-s", 120)
    assert run["completed"] > 0 == run["failed"]


def test_an_interrupted_sweep_resumes(sweep):
    assert sweep.first.returncode == 130
    assert "Traceback" not in sweep.stopped
    assert f"{7 - sweep.saved} runs to simulate, {sweep.saved} already" in sweep.resumed


@pytest.mark.thorough
def test_a_run_does_not_outlive_its_command(tmp_path):
    endless = command(tmp_path / "result.json", "--sessions", 8, "--duration-s", 1e6)
    with subprocess.Popen(endless, stderr=subprocess.PIPE, text=True) as killed:

        def is_simulating():
            with contextlib.suppress(psutil.NoSuchProcess):
                runs = (run for c in psutil.Process(killed.pid).children() for run in c.children())
                return any(run.cpu_times().user > 5 for run in runs)

        wait_until(is_simulating, "the run is under way", timeout_s=600)
        killed.kill()
        # The stream stays open for as long as any of its processes lives.
        assert "Traceback" not in killed.communicate(timeout=60)[1]


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_serves_the_same_sessions(sweep, policy):
    def first_prompts(run):
        return [(r["trace_session"], r["sent_s"]) for r in run["records"] if r["round"] == 0]

    run = sweep.runs[policy]
    assert (run["timing"], run["failed"]) == ("simulated", 0)
    assert run["completed"] > 20
    assert first_prompts(run)[:10] == first_prompts(sweep.runs["fcfs"])[:10]


def test_the_same_seed_gives_the_same_records(sweep):
    runs = sweep.runs
    assert runs["coda"]["records"] == runs["coda:coda_frontier=64"]["records"]
    assert len({json.dumps(runs[policy]["records"]) for policy in POLICIES}) == len(POLICIES)


def test_under_overload_coda_serves_more_within_the_slo_and_times_nobody_out(sweep):
    coda, *others = (sweep.runs[name] for name in ("coda", *POLICIES[:3], "coda-paper"))
    assert coda["slo_tps"] > 1.5 * max(run["slo_tps"] for run in others)
    assert coda["timed_out"] == 0


def test_another_slo_needs_no_new_run(sweep):
    runs, printed = simulate(sweep.result, *sweep.options, "--slo-base-s", 1e6)
    assert "0 runs to simulate" in printed
    assert all(run["slo_share"] == 1 for run in runs)


@pytest.mark.thorough
def test_exact_mode_charges_the_timing_table_and_a_storage_tier_saves_recomputing(tmp_path):
    from coda_sglang.lab.simulate.presets import load_timing

    rows = [f"{name},0,4000,10,0,600000\n{name},1,100,10,4010,0\n" for name in "abcde"]
    (tmp_path / "trace.csv").write_text(HEADER + "".join(rows))
    options = ["--trace", tmp_path / "trace.csv", "--min-rounds", 1, "--preamble-tokens", 0]
    options += ["--once", "--sessions", 5, "--rate", 0.1, "--mode", "exact", "--gpu", "h100"]
    options += ["--device-tokens", 9000, "--host-tokens", 14_000, "--storage-tokens", 100_000]
    runs, _ = simulate(tmp_path / "result.json", *options)

    timing = load_timing("h100", "qwen3-30b-a3b")
    for run in runs:
        first = run["records"][0]
        ttft_ms = 1e3 * (first["first_token_s"] - first["sent_s"])
        decode_ms = 1e3 * (first["end_s"] - first["first_token_s"])
        # One idle turn of 5 ms passes while the store is asked.
        assert ttft_ms == pytest.approx(timing.prefill_ms([4000], [0]) + 5)
        assert decode_ms == pytest.approx(9 * timing.decode_ms([4005]))
        assert run["reuse_storage"] > 0.1
        assert run["recomputed_tokens"] <= 5


@pytest.mark.thorough
def test_far_past_capacity_a_store_keeps_the_histories_and_coda_its_output(tmp_path):
    """The bound asks for more fetches than the store can deliver."""
    options = ["--policy", "shortest-prefill-first,coda:coda_max_park_s=60", "--gpu", "h100"]
    options += ["--storage-tokens", 10**7, "--sessions", 60, "--steady", "--max-gap-s", 10]
    options += ["--warmup-s", 120, "--ramp-s", 30, "--duration-s", 480]
    (stock, coda), _ = simulate(tmp_path / "result.json", *options)
    assert coda["reuse"] > 0.9
    assert coda["output_tps"] > 0.85 * stock["output_tps"]


@pytest.mark.thorough
def test_a_policy_that_sglang_lacks_is_named_before_any_run(tmp_path):
    options = ["--policy", "fcfs,fastest", "--sessions", 1]
    done = subprocess.run(command(tmp_path / "out.json", *options), capture_output=True, text=True)
    assert done.returncode == 1
    assert "--policy fastest: the choices for schedule_policy are" in done.stderr
    assert not (tmp_path / "out.json").exists()


@pytest.mark.thorough
def test_a_run_that_fails_ends_the_sweep_with_its_reason(tmp_path):
    """The delayer needs overlap scheduling."""
    policy = "fcfs:enable_prefill_delayer=true:disable_overlap_schedule=true"
    options = ["--policy", policy, "--sessions", "1,2,3,4", "--jobs", 1]
    done = subprocess.run(
        command(tmp_path / "out.json", *options), capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, "SGLang refuses" in done.stderr) == (1, True)


@pytest.mark.thorough
def test_with_two_workers_routing_by_affinity_recomputes_least(tmp_path):
    options = ["--workers", 2, "--sessions", 12, "--warmup-s", 60, "--duration-s", 240]
    options += ["--policy", "fcfs", "--routing", "round_robin,total_tokens,smetric,coda"]
    runs, _ = simulate(tmp_path / "result.json", *options)

    recomputed = [run["recomputed_tokens"] for run in runs]
    assert max(recomputed[2:]) < min(recomputed[:2]) / 2
    assert all((run["workers"], run["failed"]) == (2, 0) for run in runs)
    assert runs[-1]["routing_decisions"]["affinity"] > 0.8 * runs[-1]["requests"]


@pytest.mark.thorough
def test_overloaded_workers_tell_the_router_so(tmp_path):
    rows = [f"s{number},0,40000,100,0,0\n" for number in range(60)]
    rows += [
        f"s{number},{turn},100,100,{39_900 + 200 * turn},100\n"
        for number in range(60)
        for turn in (1, 2, 3)
    ]
    (tmp_path / "trace.csv").write_text(HEADER + "".join(rows))
    options = ["--trace", tmp_path / "trace.csv", "--min-rounds", 1, "--policy", "coda"]
    options += ["--workers", 2, "--sessions", 40, "--warmup-s", 0, "--duration-s", 600]
    (run,), _ = simulate(tmp_path / "result.json", *options, "--ramp-s", 60)

    decisions = run["routing_decisions"]
    assert min(decisions["compatibility"], decisions["pressure"]) >= 5


# The settings of SGLang that change its adder, cache or allocator, and that Coda goes along with.
SETTINGS = [
    "prefill_max_requests=1",
    "max_running_requests_cap=3",
    "min_free_slots_delay=2:max_running_requests=6",
    "prefill_decode_interval=4",
    "schedule_conservativeness=0.1",
    "strip_thinking_cache=true",
    "hicache_write_policy=write_back",
    "hicache_write_policy=write_through_selective",
    "radix_eviction_policy=lfu",
    "enable_session_radix_cache=true",
]


@pytest.mark.thorough
def test_coda_serves_under_the_settings_that_change_sglangs_admission(tmp_path):
    """A fault would end a simulation."""
    policies = ",".join(f"coda:{setting}" for setting in SETTINGS)
    sizes = "--device-tokens", 100_000, "--host-tokens", 200_000, "--max-context", 60_000
    load = "--sessions", 12, "--warmup-s", 20, "--duration-s", 200, "--ramp-s", 20
    runs, _ = simulate(tmp_path / "result.json", "--policy", policies, *sizes, *load)
    assert [run["completed"] > 20 for run in runs] == [True] * len(SETTINGS)
