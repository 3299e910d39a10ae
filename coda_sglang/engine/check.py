"""Whether the installed SGLang has what Coda attaches to. It patches nothing."""

from __future__ import annotations

import importlib
import os
import pkgutil
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points, version

from coda_sglang.config import StartupError

_HOOK_LISTS = {
    "plugin": ("HOOKS",),
    "scheduler.entry": ("HOOKS",),
    "routing.dispatch": ("CONTROLLER_HOOKS", "WORKER_HOOKS"),
    "frontend.recorder": ("HOOKS",),
}


def _version() -> str:
    from coda_sglang.engine.versions import SUPPORTED, supported_version

    return f"SGLang {supported_version()} is within {SUPPORTED}"


def _plugin() -> str:
    if "coda" not in entry_points(group="sglang.srt.plugins").names:
        raise StartupError("SGLang cannot find the plugin. Install coda-sglang with pip or uv.")
    allowed = os.environ.get("SGLANG_PLUGINS")
    if allowed and "coda" not in map(str.strip, allowed.split(",")):
        raise StartupError("SGLANG_PLUGINS is set and does not list coda. Add it, or unset that.")
    return f"SGLang will load coda-sglang {version('coda-sglang')}"


def _hooks() -> str:
    from coda_sglang.engine.observe.status import ENGINE_INFO_HOOK

    targets = {ENGINE_INFO_HOOK.target}
    for name, lists in _HOOK_LISTS.items():
        module = importlib.import_module(f"coda_sglang.engine.{name}")
        targets.update(hook.target for hooks in lists for hook in getattr(module, hooks))
    if missing := sorted(target for target in targets if not _exists(target)):
        raise StartupError(f"This SGLang has no {', '.join(missing)}.")
    return f"All {len(targets)} methods that Coda patches are there"


def _exists(target: str) -> bool:
    try:
        return callable(pkgutil.resolve_name(f"sglang.srt.{target}"))
    except (ImportError, AttributeError):
        return False


def findings() -> Iterator[tuple[bool, str]]:
    """Stops at the first that fails, since the later ones depend on it."""
    checks: tuple[Callable[[], str], ...] = (_version, _plugin, _hooks)
    for check in checks:
        try:
            yield True, check()
        except (StartupError, ImportError, AttributeError) as error:
            yield False, str(error)
            return
