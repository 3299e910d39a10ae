"""Checks that the installed SGLang has what Coda attaches to, without patching anything."""

from __future__ import annotations

import ast
import inspect
import os
import pkgutil
import re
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

    if missing := sorted({p.target for p in patches.ALL if _resolve(p.target) is None}):
        raise StartupError(f"This SGLang has no {', '.join(missing)}.")
    for patch in (patch for patch in patches.ALL if patch.kind is not None):
        expected = re.findall(r"[\w.]+", patch.signature.partition("(")[2])
        signature = inspect.signature(_resolve(patch.target))
        found = [name for name in signature.parameters if name not in ("self", "cls")]
        if expected[-1:] == ["..."]:
            found = [*found[: len(expected) - 1], "..."]
        if found != expected:
            raise StartupError(f"Coda expects {patch.signature}, and this SGLang has {signature}.")
    return f"All {len({p.target for p in patches.ALL})} targets of Coda's patches are as expected"


def _contract() -> str:
    from coda_sglang.engine.compat import LACKS
    from coda_sglang.engine.contract import SOURCES

    count = 0
    for protocol, path in SOURCES.items():
        if protocol.__name__ in LACKS:
            continue
        methods = dict(inspect.getmembers(protocol, inspect.isfunction))
        names = {
            name
            for name in (*inspect.get_annotations(protocol), *methods)
            if not name.startswith(("coda", "__")) and f"{protocol.__name__}.{name}" not in LACKS
        }
        if missing := sorted(names - _attributes(_resolve(path))):
            raise StartupError(f"This SGLang's {path} has no {', '.join(missing)}.")
        for name in sorted(names & methods.keys()):
            _check_call(f"{path}.{name}", methods[name])
        count += len(names)
    return f"All {count} attributes and methods that Coda uses are as expected"


def _check_call(target: str, declared: Callable[..., object]) -> None:
    """Raises unless SGLang's method accepts the arguments that the contract declares."""
    parameters = inspect.signature(declared).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    keywords = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
    signature = inspect.signature(_resolve(target))
    # A `*more` in the contract stands for arguments that only one line of SGLang needs.
    has_more = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    try:
        (signature.bind_partial if has_more else signature.bind)(*positional, **keywords)
    except TypeError as error:
        raise StartupError(
            f"Coda cannot call this SGLang's {target}{signature}: {error}."
        ) from None


def _resolve(target: str) -> Any:
    try:
        return pkgutil.resolve_name(f"sglang.srt.{target}")
    except (ImportError, AttributeError):
        return None


def _attributes(cls: type | None) -> set[str]:
    """Reads them from the source, since most are set on an instance, which needs a model."""
    names = set(dir(cls))
    for base in getattr(cls, "__mro__", ()):
        if base.__module__.startswith("sglang"):
            names.update(inspect.get_annotations(base))
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    names.add(node.attr)
    return names


def findings() -> Iterator[tuple[bool, str]]:
    """Yields each check's result, up to the first failure, on which the later checks depend."""
    checks: tuple[Callable[[], str], ...] = (_version, _plugin, _patches, _contract)
    for check in checks:
        try:
            yield True, check()
        except (StartupError, ImportError, AttributeError) as error:
            yield False, str(error)
            return
