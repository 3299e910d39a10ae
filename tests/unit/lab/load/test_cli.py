import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from msgspec.structs import replace

from coda_sglang.cli import main
from coda_sglang.commands.endpoint import Endpoint
from coda_sglang.lab.commands.summary import print_run
from coda_sglang.lab.load.results import read_results

MISTAKES = {
    "no load": ("", "either --sessions"),
    "two loads": ("--sessions 1 --rate 1", "either --sessions"),
    "once without a count": ("--once --rate 1", "--once needs --sessions"),
    "not a number": ("--sessions many", "--sessions"),
    "unknown option": ("--sesions 1", "--sesions"),
    "no sessions": ("--sessions 0", "--sessions must be above 0"),
    "NaN": ("--sessions 1 --time-scale nan", "--time-scale must be"),
    "endless": ("--sessions 1 --duration-s inf", "--duration-s must be"),
    "negative": ("--sessions 1 --warmup-s -1", "--warmup-s must be"),
    "growing": ("--sessions 1 --length-scale 8", "at most 1"),
    "bad SLO": ("--sessions 1 --slo-prefill-tps 0", "--slo-prefill-tps must be"),
    "bad scheme": ("--sessions 1 --url ftp://127.0.0.1", "--url must look like"),
    "bad port": ("--sessions 1 --url 127.0.0.1:port", "--url must look like"),
    "absent trace": ("--sessions 1 --trace [/b].csv", "[/b].csv: No such file"),
    "nothing kept": ("--sessions 1 --trace short.csv", "lower --min-rounds to 1"),
    "unwritable result": ("--sessions 1 --json absent/out.json", "cannot write"),
    "result over trace": ("--sessions 1 --trace short.csv --json short.csv", "overwrite"),
    "no server": ("--sessions 1 --trace short.csv --min-rounds 1", "cannot reach"),
}


@pytest.fixture
def dead_url():
    """A port that this test holds and nothing listens on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize(("arguments", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_gets_one_line(arguments, message, dead_url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("short.csv").write_text(
        "session_id,round_idx,input_len,output_len,prefix_len,tool_wait_after_ms\na,0,9,1,0,0\n"
    )
    assert main(["replay", "--url", dead_url, *arguments.split()]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("url", ["127.0.0.1:30000", "http://127.0.0.1:30000/v1/"])
def test_usual_spellings_of_a_url_are_accepted(url):
    assert Endpoint.parse(url).url == "http://127.0.0.1:30000"


def test_help_imports_nothing_slow():
    script = (
        "import sys; from coda_sglang.cli import main; assert main(['replay', '--help']) == 0; "
        "assert not {'sglang', 'torch', 'numpy', 'aiohttp'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_the_version_is_the_packages(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.split()[-1] == version("coda-sglang")


def test_the_summary_says_measured_and_shows_trace_text_as_it_is(capsys):
    (run,) = read_results(Path(__file__).with_name("result_v1.json"))
    print_run(replace(run, labels=replace(run.labels, trace="[/red]:smile:\x1b[2J")))
    printed = capsys.readouterr().out
    assert "Measured over" in printed
    assert r"[/red]:smile:\x1b[2J" in printed
