"""Patches through SGLang's hook registry, but fails loudly where SGLang only logs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

from coda_sglang.engine.versions import incompatible

_SOURCE = HookSource(plugin_name="coda", dist_name="coda-sglang")


class Hook(NamedTuple):
    # A dotted path below `sglang.srt`.
    target: str
    kind: HookType
    function: Callable[..., Any]


_installed: set[Hook] = set()


def install(hooks: Iterable[Hook]) -> None:
    for hook in hooks:
        if hook in _installed:
            continue
        target = f"sglang.srt.{hook.target}"
        try:
            # Not `apply_hooks`: it swallows errors, and skips a target that another
            # plugin has already patched.
            HookRegistry._apply_target(target, [(hook.kind, hook.function, _SOURCE)])
        except (ImportError, AttributeError) as error:
            raise incompatible(f"cannot hook {target} ({error})") from error
        _installed.add(hook)
