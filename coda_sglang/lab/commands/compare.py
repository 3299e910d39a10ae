"""`coda compare`: measures a server under two policies, and writes a verdict and a report."""

import signal
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from coda_sglang.attention.cohorts import BALANCED, COHORT
from coda_sglang.commands.console import say, stderr
from coda_sglang.config import POLICY_NAME
from coda_sglang.errors import CommandError
from coda_sglang.lab.commands import options
from coda_sglang.lab.commands.options import DEFAULT_WORKLOAD, option
from coda_sglang.lab.commands.report import write_page
from coda_sglang.lab.commands.simulate import split_values
from coda_sglang.lab.load.scenario import Load, WorkloadOptions
from coda_sglang.lab.traces.trace import Session

_DEFAULT_STOCK = "shortest-prefill-first"


def compare(
    flags: Annotated[
        list[str], typer.Argument(metavar="-- FLAGS...", help="The server's launch flags.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="FILE.html", help="The report. FILE.json has the results.")
    ] = Path("compare.html"),
    stock: Annotated[
        str | None,
        typer.Option(help="The stock policy.", show_default=f"as in FLAGS, or {_DEFAULT_STOCK}"),
    ] = None,
    attention: Annotated[
        str | None,
        typer.Option(help="Compare these attention paths instead: cohort, balanced or both."),
    ] = None,
    minutes: Annotated[
        float, typer.Option(min=1, max=10_000, help="The time for the whole comparison.")
    ] = 120.0,
    sessions: Annotated[
        str | None,
        option("Load", "Live sessions, such as 8,32.", show_default="0.5, 1 and 2 times what fits"),
    ] = None,
    seed: Annotated[str, option("Load", "Seeds, with commas between.")] = "0,1",
    trace: options.Traces = None,
    length_scale: options.LengthScale = None,
    max_gap_s: Annotated[
        float | None, option("Workload", "Cap on the gap.", show_default="a twentieth of a run")
    ] = None,
    max_context: options.MaxContext = None,
    sub_agents: options.SubAgents = False,
    preamble_tokens: options.PreambleTokens = DEFAULT_WORKLOAD.preamble_tokens,
) -> None:
    """Measure your own server under a stock policy and under Coda."""
    from coda_sglang.lab.commands.progress import show_progress
    from coda_sglang.lab.commands.summary import print_selection, print_summary
    from coda_sglang.lab.compare.attention import AttentionComparison
    from coda_sglang.lab.compare.comparison import Comparison, flag_value, identity_of
    from coda_sglang.lab.compare.design import CompareOptions
    from coda_sglang.lab.compare.findings import summary_of
    from coda_sglang.lab.compare.result_file import ResultFile
    from coda_sglang.lab.load.workload import select_sessions
    from coda_sglang.lab.report.sections import make_sections

    # A whole launch command may be pasted, with the program before its flags.
    flags = flags[next((n for n, word in enumerate(flags) if word.startswith("--")), len(flags)) :]
    own = flag_value(flags, "--schedule-policy")
    stock = stock or (own if own and own != POLICY_NAME else _DEFAULT_STOCK)
    if not flags or stock == POLICY_NAME or out.suffix.lower() == ".json" or not minutes >= 1:
        raise CommandError(
            "write it as: coda compare --out FILE.html [--stock POLICY] [--minutes N] -- "
            "--model-path MODEL ..., with one of SGLang's own policies"
        )
    limits = options.limits(False, max_context=max_context)
    workload = WorkloadOptions(preamble_tokens=preamble_tokens, sub_agents=sub_agents, **limits)
    seeds = split_values("--seed", seed, int)
    loads = None if sessions is None else sorted(split_values("--sessions", sessions, int))
    # Building these validates the values before a server is started.
    given = options.limits(False, length_scale=length_scale, max_gap_s=max_gap_s)
    for one_seed in seeds:
        WorkloadOptions(seed=one_seed, **given)
    for count in loads or ():
        Load(sessions=count)
    paths = [] if attention is None else split_values("--attention", attention.lower(), str)
    if not set(paths) <= {COHORT, BALANCED}:
        raise CommandError(f"--attention takes {COHORT}, {BALANCED} or both, not {attention!r}")
    results = out.with_suffix(".json")
    for path in (out, results):
        options.check_json_path(path, trace)
    found, label = options.load_sessions(trace, seed=0)
    kept, left_out = select_sessions(found, workload)
    print_selection(label, left_out, found, workload)
    # These signals raise KeyboardInterrupt, so that the server is stopped too.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    tell = partial(say, console=stderr)
    if paths:
        log = out.with_suffix(".attention.log")
        timer = AttentionComparison(flags, kept, seeds, length_scale, log, 60 * minutes, tell)
        print_summary(timer.run(paths))
        return
    chosen = CompareOptions(
        flags=flags,
        stock=stock,
        sessions=[_anonymized(session, str(number)) for number, session in enumerate(found)],
        is_synthetic=not trace,
        minutes=minutes,
        seeds=seeds,
        loads=loads,
        length_scale=length_scale,
        max_gap_s=max_gap_s,
        workload=workload,
    )
    saved = ResultFile.open(results, identity_of(chosen))
    if saved.earlier:
        say(f"The earlier {results} is from another command, and is now {saved.earlier}.", stderr)
    Comparison(chosen, saved, tell, show_progress).run()
    summary = summary_of(saved, stock)
    write_page(out, make_sections(saved.runs), [results.name], summary)
    print_summary(summary)
    say(f"Wrote {out}, and {results}, which is safe to share.")
    if saved.progress.faults:
        raise typer.Exit(1)


def _anonymized(session: Session, name: str) -> Session:
    """Replaces ids and start times, since a log's file name can reveal what a person worked on."""
    children = (
        replace(child, session=_anonymized(child.session, f"{name}.{number}"))
        for number, child in enumerate(session.sub_agents)
    )
    return replace(session, id=name, start_s=None, sub_agents=tuple(children))
