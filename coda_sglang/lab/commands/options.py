"""Options of every command that runs a workload. load/scenario.py checks their ranges."""

from pathlib import Path
from typing import Annotated, Any

import typer

from coda_sglang.commands.console import say, stderr
from coda_sglang.errors import CommandError
from coda_sglang.lab.files import check_writable, replace_file
from coda_sglang.lab.load.scenario import Slo, WorkloadOptions
from coda_sglang.lab.traces.trace import MAX_GAP_S, MAX_TOKENS, Session

DEFAULT_WORKLOAD = WorkloadOptions()
DEFAULT_SLO = Slo()
_MAX_DEFAULT_RAMP_S = 300.0


def option(panel: str, help_text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel=panel, **settings)


Traces = Annotated[
    list[Path] | None,
    option("Workload", "A trace file or folder; may be repeated.", show_default="synthetic"),
]
Seed = Annotated[int, option("Workload", "Decides which sessions are drawn, and when they start.")]
PreambleTokens = Annotated[int, option("Workload", "Leading tokens that all prompts share.")]
MaxGapS = Annotated[
    float | None, option("Workload", "Cap on the gap between rounds.", show_default="300")
]
MaxContext = Annotated[
    int | None,
    option(
        "Workload",
        "A session ends before its first round with more tokens than this.",
        show_default="131072",
    ),
]
MinRounds = Annotated[
    int | None, option("Workload", "A session left with fewer rounds is dropped.", show_default="5")
]
MaxRounds = Annotated[int | None, option("Workload", "A session ends after this many rounds.")]
SubAgents = Annotated[
    bool,
    option("Workload", "Sessions start their sub-agents, and wait for them.", "--sub-agents"),
]
LengthScale = Annotated[
    float | None,
    option("Workload", "Multiplies all token counts.", show_default="what the server fits"),
]
TimeScale = Annotated[float, option("Workload", "Multiplies the gaps between rounds.")]

Rate = Annotated[float | None, option("Load", "Poisson arrivals of sessions, per second.")]
Once = Annotated[bool, option("Load", "Run the first --sessions to their ends and stop.", "--once")]
RampS = Annotated[
    float | None,
    option("Load", "Sessions start at random within this time.", show_default="half the warm-up"),
]
TimeoutS = Annotated[float, option("Load", "A client retries after this long with no token.")]

SloBaseS = Annotated[float, option("SLO", "Latency that every request is allowed.")]
SloPrefillTps = Annotated[float, option("SLO", "Prompt tokens for each extra second allowed.")]
SloTokenMs = Annotated[float, option("SLO", "Latency allowed for each output token.")]

JsonPath = Annotated[
    Path | None, typer.Option("--json", help="Write metrics and per-request records to this file.")
]


AsRecorded = Annotated[
    bool, option("Load", "Play each session once, from its arrival_time.", "--as-recorded")
]


def window_times(
    once: bool,
    warmup_s: float | None,
    duration_s: float | None,
    ramp_s: float | None,
    defaults: tuple[float, float],
) -> dict[str, Any]:
    """Returns a `Load`'s time fields. `defaults` is the warm-up and duration without --once."""
    if warmup_s is None:
        warmup_s = 0.0 if once else defaults[0]
    if duration_s is None and not once:
        duration_s = defaults[1]
    if ramp_s is None:
        ramp_s = min(warmup_s / 2, _MAX_DEFAULT_RAMP_S)
    return {"warmup_s": warmup_s, "duration_s": duration_s, "ramp_s": ramp_s}


def limits(is_whole: bool, context_tokens: int = MAX_TOKENS, **given: Any) -> dict[str, Any]:
    """Returns the limits that were given. With `is_whole`, the others are lifted."""
    lifted = {"max_gap_s": float(MAX_GAP_S), "max_context": context_tokens, "min_rounds": 1}
    return (lifted if is_whole else {}) | {k: v for k, v in given.items() if v is not None}


def recorded_count(
    traces: list[Path] | None, workload: WorkloadOptions, sessions_given: object
) -> int:
    """Returns the number of sessions that --as-recorded plays."""
    from coda_sglang.lab.load.workload import Workload

    if sessions_given is not None or not traces:
        raise CommandError(
            "--as-recorded plays all of a --trace; give one, and leave out --sessions"
        )
    return len(Workload(load_sessions(traces, 0)[0], workload).starts_s())


def load_sessions(traces: list[Path] | None, seed: int) -> tuple[list[Session], str]:
    """Returns the sessions of `--trace`, or the synthetic ones, and their label in results."""
    from coda_sglang.lab.traces import readers, synthetic

    if not traces:
        return synthetic.synthetic_sessions(seed), synthetic.LABEL
    # The folder is part of the label because traces tend to share a file name.
    label = ", ".join("/".join(path.absolute().parts[1:][-2:]) for path in traces)
    return readers.read_traces(traces), label.encode(errors="replace").decode()


def check_json_path(json_path: Path | None, traces: list[Path] | None) -> None:
    from coda_sglang.lab.traces.readers import list_trace_files

    if json_path is not None:
        check_writable(json_path, list_trace_files(traces) if traces else ())


def save(path: Path, content: bytes) -> None:
    if kept := replace_file(path, content):
        say(f"The earlier {path} is now {kept}.", stderr)
