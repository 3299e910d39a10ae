"""Coda on several machines, as a Ray Serve application. Only `build_app` is public."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from coda_sglang.config import StartupError

__all__ = ["build_app"]


def build_app(args: Mapping[str, Any]) -> Any:
    """For `serve.run`, `serve run` or a Serve YAML file. docs/fleet.md lists the keys of `args`."""
    from coda_sglang.fleet.config import FleetConfig

    config = FleetConfig.from_args(args)
    if find_spec("ray") is None:
        raise StartupError("The fleet needs Ray Serve. Install it with coda-sglang[fleet].")
    from coda_sglang.fleet.app import application

    return application(config)
