import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from msgspec.structs import replace

from coda_sglang.cli import main
from coda_sglang.lab.load.metrics import compute_metrics
from coda_sglang.lab.load.results import read_results, write_results
from coda_sglang.lab.report.charts import PERCENTILES, latency_percentiles
from coda_sglang.lab.report.page import render_page
from coda_sglang.lab.report.sections import make_sections, with_slo
from coda_sglang.lab.report.tables import describe_settings, result_rows
from coda_sglang.lab.report.timeline import assign_lanes

(STORED,) = read_results(Path(__file__).parents[1] / "load/result_v1.json")


def record(session, sent_s, wait_s=1.0, **changes):
    fields = {
        "session": session,
        "outcome": "completed",
        "last_round": True,
        "sent_s": sent_s,
        "first_token_s": sent_s + wait_s,
        "end_s": sent_s + wait_s + 1,
        "prompt_tokens": 8000,
        "output_tokens": 100,
        "window_tokens": 100,
        "token_gaps": [(0.01, 90), (0.01 * wait_s, 9)],
    }
    return replace(STORED.records[0], **fields | changes)


def make_run(records=None, **parts):
    """`parts` are changes to the run's parts, such as `load={"sessions": 4}`."""
    base = {
        "labels": {"timing": "simulated", "synthetic": False, "interrupted": False},
        "load": {"sessions": 2, "rate": None, "once": False, "warmup_s": 0, "duration_s": 100},
        "window": {"window_start_s": 0, "window_end_s": 100},
        "slo": {"slo_base_s": 5, "slo_prefill_tps": 8000, "slo_token_ms": 30},
    }
    changed = {
        name: replace(getattr(STORED, name), **base.get(name, {}) | parts.get(name, {}))
        for name in base | parts
    }
    records = [record(0, 0), record(1, 1, wait_s=20)] if records is None else records
    run = replace(STORED, records=records, **changed)
    return replace(run, metrics=compute_metrics(records, run.window, run.slo))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.figures = re.findall(r"<svg.*?</svg>", html, re.DOTALL)
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


SECTIONS = {
    "policy": ({"labels": {"policy": "other"}}, 1),
    "routing": ({"labels": {"routing": "other"}}, 1),
    "sessions": ({"load": {"sessions": 9}}, 1),
    "seed": ({"workload": {"seed": 9}}, 1),
    "trace": ({"labels": {"trace": "other"}}, 2),
    "trace of the same name": ({"selection": {"trace_sessions": 999}}, 2),
    "timing": ({"labels": {"timing": "measured"}}, 2),
    "workers": ({"labels": {"workers": 9}}, 2),
    "system": ({"labels": {"system": {"gpu": "other"}}}, 2),
    "interrupted": ({"labels": {"interrupted": True}}, 2),
    "SLO": ({"slo": {"slo_token_ms": 99}}, 2),
    "workload": ({"workload": {"time_scale": 9}}, 2),
    "open loop": ({"load": {"sessions": None, "rate": 2}}, 2),
    "time-out": ({"load": {"timeout_s": 9}}, 2),
}
MISTAKES = {
    "no output": ("r.json", "--out"),
    "absent input": ("absent.json --out r.html", "cannot read absent.json"),
    "no runs": ("none.json --out r.html", "no runs"),
    "output over the input": ("r.json --out ./r.json", "would overwrite"),
    "output through a link": ("r.json --out link.html", "would overwrite"),
    "a glob after --out": ("--out none.json r.json", "looks like a result file"),
    "output in no folder": ("r.json --out absent/r.html", "cannot write"),
    "bad SLO": ("r.json --out r.html --slo-prefill-tps 0", "--slo-prefill-tps must be"),
    "no records to score": ("r.json --out r.html --slo-base-s 1", "no records"),
}
ODD_RUNS = {
    "no requests": {"records": [], "window": {"window_end_s": 0}},
    "no token yet": {"records": [record(0, 0, outcome="unfinished", first_token_s=None)]},
    "no wait at all": {"records": [record(0, 0, wait_s=0)]},
}


@pytest.mark.parametrize(("change", "count"), SECTIONS.values(), ids=SECTIONS)
def test_only_comparable_runs_share_a_section(change, count):
    sections = make_sections([make_run(), make_run(**change)])
    marked = [s for topic in describe_settings(sections[0], sections).values() for s in topic]
    assert len(sections) == count
    assert any(setting.differs for setting in marked) == (count > 1)


def test_seeds_of_the_synthetic_workload_share_a_section_though_its_counts_vary():
    runs = [make_run(labels={"synthetic": True}, selection={"kept_sessions": n}) for n in (1, 2)]
    assert len(make_sections(runs)) == 1


def test_the_table_has_the_mean_and_range_of_seeds_and_counts_a_run_once():
    slow, quick = make_run(), make_run([record(0, 0, 2), record(1, 0, 2)], workload={"seed": 1})
    (section,) = make_sections([quick, slow, slow, make_run(labels={"routing": "other"})])
    row, other = result_rows(section)[2]
    assert (row.seeds, other.seeds) == ([0, 1], [0])
    assert not section.seeds_match
    assert row.cells[:3] == [("1.5", "1.0\u20132.0"), ("2.0", ""), ("11.0", "2.0\u201320.0")]


def test_another_slo_is_scored_from_the_records_and_keeps_the_other_fields():
    run = make_run(slo={"slo_token_ms": 40})
    loose = with_slo(run, {"slo_base_s": 60})
    assert (run.metrics.slo_tps, loose.metrics.slo_tps, loose.slo.slo_token_ms) == (1, 2, 40)


@pytest.mark.parametrize("latency", ["ttft", "tbt", "e2e"])
def test_a_curve_passes_through_the_percentiles_of_the_metrics(latency):
    records = [record(at, at / 2, wait_s=at % 23) for at in range(150)]
    records.append(record(150, 1, outcome="unfinished", first_token_s=None, end_s=100))
    run = make_run(records, window={"window_start_s": 30})
    curve = dict(zip(PERCENTILES, latency_percentiles(run, latency), strict=True))
    for percent, name in {50: "p50", 95: "p95", 99: "p99", 100: "max"}.items():
        assert curve[percent] == getattr(run.metrics, f"{latency}_{name}_s")


def test_a_row_of_the_timeline_is_reused_only_after_its_session_ends():
    records = [record(0, 0), record(1, 1, last_round=False), record(2, 10), record(3, 11)]
    assert assign_lanes(records) == {0: 0, 1: 1, 2: 0, 3: 2}


def test_a_sweep_gives_a_self_contained_page_on_which_text_stays_text(tmp_path):
    name = "_<script>$\\x$ 漢\x1b"
    labels = {"trace": name, "system": {name: name}, "synthetic": True, "interrupted": True}
    runs = [
        make_run(labels=labels | {"policy": policy}, load={"sessions": n}, workload={"seed": seed})
        for policy, n, seed in [("a", 1, 0), ("a", 1, 1), ("a", 2, 0), (name, 2, 1)]
    ]
    write_results(tmp_path / "<script>.json", runs)
    assert main(["report", str(tmp_path / "<script>.json"), "--out", str(tmp_path / "r.html")]) == 0
    page = Page((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert "script" not in page.tags
    assert all(link.lstrip().startswith(("#", "data:image/png")) for link in page.links)
    assert len(page.figures) == 6
    for figure in page.figures:
        assert "Simulated timing · synthetic workload · interrupted run" in figure
        assert "_&lt;script&gt;$\\x$ 漢\\x1b" in figure
    assert "\x1b" not in "".join(page.texts)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("parts", ODD_RUNS.values(), ids=ODD_RUNS)
def test_a_single_run_with_little_to_draw_still_gives_every_figure(parts):
    page = Page(render_page(make_sections([make_run(labels={"timing": "measured"}, **parts)]), []))
    assert ["Measured timing<" in figure for figure in page.figures] == [True] * 6


@pytest.mark.parametrize(("arguments", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_gets_one_line_and_writes_nothing(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write_results(Path("r.json"), [replace(make_run(), records=[])])
    write_results(Path("none.json"), [])
    Path("link.html").symlink_to("r.json")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["report", *arguments.split()]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
