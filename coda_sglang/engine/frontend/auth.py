"""Puts a route behind SGLang's admin key, as its own /flush_cache is."""

from __future__ import annotations

from typing import Any

from sglang.srt.utils import auth


def require_admin_key(path: str, endpoint: Any) -> None:
    # SGLang 0.5 marks the function, and 1.0 lists the path.
    if hasattr(auth, "AUTH_LEVELS"):
        auth.AUTH_LEVELS[path] = auth.AuthLevel.ADMIN_OPTIONAL
    else:
        auth.auth_level(auth.AuthLevel.ADMIN_OPTIONAL)(endpoint)
