"""Carries Coda's settings from flags, config files and Engine keywords to every process."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec

from coda_sglang.config import (
    CHOICES,
    HELP,
    KEYWORD_PREFIX,
    POLICY_NAME,
    SWITCHES,
    CodaConfig,
    StartupError,
    default_text,
    flag_name,
)
from coda_sglang.engine.startup import validation
from coda_sglang.profile import Profile, read_profile

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs


logger = logging.getLogger(__name__)

# ServerArgs has fixed fields, but pickles underscore attributes along to its child processes.
_ATTRIBUTE = "_coda"


def config_of(server_args: ServerArgs) -> CodaConfig:
    return msgspec.convert(getattr(server_args, _ATTRIBUTE, {}), CodaConfig)


def profile_of(server_args: ServerArgs) -> Profile | None:
    path = config_of(server_args).profile
    return None if path is None else read_profile(path, str(server_args.model_path))


def add_flags(_result: None, parser: argparse.ArgumentParser) -> None:
    # Some callers pass an argument group, which shares its parser's actions.
    for action in parser._actions:
        if action.dest in ("schedule_policy", "load_balance_method"):
            action.choices = [*(action.choices or ()), POLICY_NAME]
    for setting, description in HELP.items():
        policy = "any policy" if setting == "record" else f"--schedule-policy {POLICY_NAME}"
        parser.add_argument(
            flag_name(setting),
            help=f"With {policy}: {description} Default: {default_text(setting)}.",
            metavar="|".join(CHOICES.get(setting, ())) or None,
            # A switch that is named with no value is on.
            nargs="?" if setting in SWITCHES else None,
            const="true" if setting in SWITCHES else None,
        )


def read_flags(server_args: ServerArgs, _cls: type, namespace: argparse.Namespace) -> None:
    try:
        _attach(server_args, _coda_keywords(vars(namespace)))
    except StartupError as error:
        # Like any other bad flag: one line and no traceback.
        raise SystemExit(f"error: {error}") from None


def accept_engine_keywords(_result: None = None) -> None:
    """Let `Engine(coda_tau_ms=...)` through, without importing Engine where it is not used."""
    engine = getattr(sys.modules.get("sglang.srt.entrypoints.engine"), "Engine", None)
    if engine is not None and not isinstance(engine.server_args_class, _ServerArgsFactory):
        engine.server_args_class = _ServerArgsFactory(engine.server_args_class)


class _ServerArgsFactory:
    """Stands in for the ServerArgs class, whose constructor refuses unknown keywords."""

    def __init__(self, server_args_class: type) -> None:
        self._class = server_args_class

    def __call__(self, **keywords: object) -> ServerArgs:
        ours = _coda_keywords(keywords)
        server_args = self._class(**{k: v for k, v in keywords.items() if k not in ours})
        _attach(server_args, ours)
        return server_args

    def __getattr__(self, name: str) -> object:
        return getattr(self._class, name)


def _coda_keywords(keywords: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in keywords.items() if name.startswith(KEYWORD_PREFIX)}


def _attach(server_args: ServerArgs, keywords: Mapping[str, object]) -> None:
    config = CodaConfig.from_keywords(keywords)
    validation.check_routing(server_args)
    if config.record is not None:
        validation.check_recording(server_args, config.record)
    if validation.is_selected(server_args):
        validation.check_flags(server_args)
        setattr(server_args, _ATTRIBUTE, msgspec.to_builtins(config))
        # A damaged file is refused before the model loads.
        profile_of(server_args)
        return
    if config.record is not None:
        setattr(server_args, _ATTRIBUTE, {"record": config.record})
    if any(value is not None for name, value in keywords.items() if name != "coda_record"):
        # Not an error, so that one config file can serve both sides of a comparison.
        logger.warning("Coda's settings have no effect without --schedule-policy %s.", POLICY_NAME)
