"""Whether the installed SGLang has what Coda attaches to. It patches nothing."""

from __future__ import annotations

import ast
import inspect
import os
import pkgutil
import textwrap
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points, version
from typing import Any

from coda_sglang.config import StartupError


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


def _patches() -> str:
    from coda_sglang.engine import patches

    targets = {patch.target for patch in patches.ALL}
    if missing := sorted(target for target in targets if not callable(_resolve(target))):
        raise StartupError(f"This SGLang has no {', '.join(missing)}.")
    return f"All {len(targets)} methods that Coda patches are there"


def _contract() -> str:
    from coda_sglang.engine.compat import LACKS
    from coda_sglang.engine.contract import SOURCES

    count = 0
    for protocol, path in SOURCES.items():
        if protocol.__name__ in LACKS:
            continue
        methods = (
            name for name in vars(protocol) if inspect.isfunction(getattr(protocol, name, 0))
        )
        names = {
            n
            for n in (*inspect.get_annotations(protocol), *methods)
            if not n.startswith(("coda", "__"))
        }
        names = {name for name in names if f"{protocol.__name__}.{name}" not in LACKS}
        if missing := sorted(names - _attributes(_resolve(path))):
            raise StartupError(f"This SGLang's {path} has no {', '.join(missing)}.")
        count += len(names)
    return f"All {count} attributes that Coda reads are there"


def _resolve(target: str) -> Any:
    try:
        return pkgutil.resolve_name(f"sglang.srt.{target}")
    except (ImportError, AttributeError):
        return None


def _attributes(cls: type | None) -> set[str]:
    """Most are set on an instance, and making one would need a model."""
    names = set(dir(cls))
    for base in getattr(cls, "__mro__", ()):
        if base.__module__.startswith("sglang"):
            names.update(inspect.get_annotations(base))
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    names.add(node.attr)
    return names


def findings() -> Iterator[tuple[bool, str]]:
    """Stops at the first that fails, since the later ones depend on it."""
    checks: tuple[Callable[[], str], ...] = (_version, _plugin, _patches, _contract)
    for check in checks:
        try:
            yield True, check()
        except (StartupError, ImportError, AttributeError) as error:
            yield False, str(error)
            return
