"""The parts of `coda compare` that need no server."""

import msgspec
import pytest

from coda_sglang.cli import main
from coda_sglang.commands.endpoint import Status
from coda_sglang.config import CodaConfig
from coda_sglang.errors import CommandError
from coda_sglang.lab.compare.comparison import flag_value
from coda_sglang.lab.compare.design import CompareOptions, design_of, facts_of
from coda_sglang.lab.compare.findings import summary_of
from coda_sglang.lab.compare.result_file import Progress, ResultFile
from coda_sglang.lab.compare.simulated import gpu_in
from coda_sglang.lab.compare.tokens import Replies, check_replies
from coda_sglang.lab.load.protocol import ServerInfo
from coda_sglang.lab.load.scenario import WorkloadOptions
from coda_sglang.lab.traces.trace import Round, Session
from tests.unit.lab.simulate.test_verdict import run_with

replace = msgspec.structs.replace
SAME = [[n] for n in range(12)]


def differing(count):
    return [[-1]] * count + SAME[count:]


@pytest.mark.parametrize(
    ("stock", "coda", "passes"),
    [
        (Replies(SAME, SAME), Replies(SAME, SAME), True),
        (Replies(SAME, SAME), Replies(differing(1), SAME), False),
        (Replies(SAME, differing(1)), Replies(differing(1), differing(4)), True),
        (Replies(SAME, SAME), Replies(SAME, differing(4)), False),
    ],
)
def test_replies_must_agree_as_far_as_stocks_do(stock, coda, passes):
    if passes:
        assert "of 12 prompts" in check_replies(stock, coda)
    else:
        with pytest.raises(CommandError, match="replies differ"):
            check_replies(stock, coda)


def design_for(replay_s=8000, cache_tokens=1_000_000, **info):
    server = ServerInfo(schedule_policy="coda", max_total_num_tokens=400_000, **info)
    admission = {"device": "NVIDIA H200", "tiers": ["device", "host"]}
    settings = msgspec.to_builtins(CodaConfig(target_token_ms=50).resolved(False))
    worker = {"cache_tokens": cache_tokens, "tokens_per_step": 1.0}
    facts = facts_of(server, Status("0", settings, {"admission": admission}, [worker]))
    options = CompareOptions(
        **dict.fromkeys(("loads", "length_scale", "max_gap_s")),
        flags=[],
        stock="lpm",
        sessions=[Session("s", (Round(0, 61_999, 1, 5.0),) * 6)],
        is_synthetic=False,
        minutes=10,
        seeds=[0, 1],
        workload=WorkloadOptions(),
    )
    return facts, design_of(options, server, facts, replay_s)


def test_loads_follow_from_the_pools_and_runs_from_the_budget():
    # Each session has 50,000 tokens beside the preamble, so a worker holds twenty.
    facts, design = design_for(dp_size=2, hicache_write_policy="write_back")
    assert (design.loads, design.run_s, design.max_gap_s) == (
        [20, 40, 80],
        666,
        pytest.approx(33, abs=1),
    )
    assert (facts.host_tokens, design.slo.slo_token_ms) == (600_000, 50)
    with pytest.raises(CommandError, match="raise --minutes past 13"):
        design_for(replay_s=-60)


@pytest.mark.parametrize(
    ("codas", "expected"),
    [
        ((30, 40), "1.75 times the output (ahead on every seed)"),
        ((5, 15), "0.50 times the output (behind on every seed)"),
        ((30, 30), "1.50 times the output (too close to call)"),
    ],
)
def test_a_difference_must_hold_on_every_seed(tmp_path, codas, expected):
    facts, design = design_for()
    runs = [
        run_with(policy, 10, [False] * 100 * rate, seed)
        for policy, rates in (("coda", codas), ("lpm", (10, 30)))
        for seed, rate in enumerate(rates)
    ]
    runs = [replace(run, labels=replace(run.labels, timing="measured")) for run in runs]
    progress = Progress(identity="", facts=facts, design=replace(design, loads=[10]))
    assert expected in summary_of(ResultFile(tmp_path, progress, runs), "lpm").verdict


def test_another_commands_results_are_kept(tmp_path):
    ResultFile(tmp_path / "c.json", Progress(identity="a", token_check="done")).save()
    assert ResultFile.open(tmp_path / "c.json", "a").progress.token_check == "done"
    other = ResultFile.open(tmp_path / "c.json", "b")
    assert other.progress.token_check is None and b"done" in other.earlier.read_bytes()


@pytest.mark.parametrize(
    ("device", "gpu"),
    [("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA A100-SXM4-80GB", "a100"), ("Intel Xeon", None)],
)
def test_a_devices_name_finds_its_tables(device, gpu):
    pytest.importorskip("aiconfigurator_core")
    assert gpu_in(device) == gpu


def test_a_flag_is_read_in_either_spelling():
    flags = ["--a", "x=1", "--b=y=2", "--a=z"]
    assert [flag_value(flags, name) for name in ("--a", "--b", "--c")] == ["z", "y=2", None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--stock coda -- --model-path m", "SGLang's own policies"),
        ("-- python", "--model-path MODEL"),
        ("--sessions 0 -- --model-path m", "--sessions must be above 0"),
        ("--length-scale 2 -- --model-path m", "--length-scale must be"),
        ("--out absent/c.html -- --model-path m", "cannot write"),
    ],
)
def test_a_bad_option_is_named_before_a_server_starts(
    capsys, monkeypatch, tmp_path, options, message
):
    monkeypatch.chdir(tmp_path)
    assert main(["compare", *options.split()]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
