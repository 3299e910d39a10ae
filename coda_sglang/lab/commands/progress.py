"""Shows a replay's progress: a bar on a terminal, and periodic lines otherwise."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TextColumn

from coda_sglang.commands.console import say, stderr
from coda_sglang.lab.load.clients import Clients

_LOG_INTERVAL_S = 10.0


@contextmanager
def show_progress(clients: Clients) -> Iterator[Callable[[float], None]]:
    """Yields the function to call with the time as the run goes on."""
    if stderr.is_terminal:
        columns = BarColumn(bar_width=16), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=stderr, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task("", total=1)
            yield lambda now_s: bar.update(
                task, completed=_share_done(clients, now_s), description=_status(clients, now_s)
            )
        return

    next_line_s = _LOG_INTERVAL_S

    def log(now_s: float) -> None:
        nonlocal next_line_s
        if now_s >= next_line_s:
            next_line_s = now_s + _LOG_INTERVAL_S
            say(_status(clients, now_s), stderr)

    yield log


def _share_done(clients: Clients, now_s: float) -> float:
    load = clients.load
    sessions_done = clients.sessions_ended / load.sessions if load.once and load.sessions else 0.0
    return max(sessions_done, now_s / load.end_s)


def _status(clients: Clients, now_s: float) -> str:
    load = clients.load
    phase = "warm-up" if now_s < load.warmup_s else "measuring"
    if load.once:
        place = f"{now_s:.0f} s, {clients.sessions_ended}/{load.sessions} sessions"
    else:
        place = f"{now_s:.0f}/{load.end_s:.0f} s"
    counts = f"{clients.completed} done, {clients.in_flight} in flight, {clients.failed} failed"
    return f"{phase} {place}: {counts}"
