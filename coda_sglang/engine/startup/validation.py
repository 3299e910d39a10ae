"""Checks a server's flags, and says why a decision steps aside."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import force_setattr

from coda_sglang.config import FLEET_DIRECTORY_VARIABLE, POLICY_NAME, StartupError
from coda_sglang.engine.startup import modes
from coda_sglang.engine.startup.hardware import check_driver
from coda_sglang.engine.versions import supported_version, unsupported

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs


def is_selected(server_args: ServerArgs) -> bool:
    return getattr(server_args, "schedule_policy", None) == POLICY_NAME


def _resolved(server_args: ServerArgs) -> Any:
    from sglang.srt.arg_groups.model_override_base import resolving_view

    return resolving_view(server_args)


def why_not_admitting(server_args: ServerArgs) -> str | None:
    args = _resolved(server_args)
    return next(
        (
            f"Coda cannot handle {mode.name} ({mode.flags}), so requests start in SGLang's order"
            for mode in modes.IN_STOCK_ORDER
            if mode.is_on(args)
        ),
        None,
    )


def admitting_side(server_args: ServerArgs) -> str | None:
    """Returns `prefill` or `decode` on a split server whose admission Coda handles."""
    return None if why_not_admitting(server_args) else modes.side_of(server_args)


def fleet_directory() -> str | None:
    return os.environ.get(FLEET_DIRECTORY_VARIABLE)


def why_not_routing(server_args: ServerArgs) -> str | None:
    if fleet_directory():
        return None
    # What the user gave, since SGLang resolves `auto` to round robin.
    method = server_args._raw_input["load_balance_method"]
    args = _resolved(server_args)
    if args.dp_size * (args.attn_dp_size or 1) == 1:
        return "there is one worker (--dp-size is 1)"
    if modes.side_of(args):
        return "the router in front of split servers chooses the worker"
    if args.nnodes > 1:
        return "workers on other machines cannot report to the router (--nnodes is above 1)"
    return None if method in ("auto", POLICY_NAME) else f"--load-balance-method is {method}"


def check_routing(args: ServerArgs) -> None:
    if args.load_balance_method == POLICY_NAME and not is_selected(args):
        raise StartupError(
            f"--load-balance-method {POLICY_NAME} needs --schedule-policy {POLICY_NAME}. "
            "Add that, or name another method."
        )


def check_recording(args: ServerArgs, path: str) -> None:
    from coda_sglang.recording.rounds import RoundFile

    supported_version()
    if args.tokenizer_worker_num > 1:
        raise StartupError(
            "--coda-record needs one process that sees every request. Leave out "
            "--tokenizer-worker-num while recording."
        )
    RoundFile(path).close()


def check_flags(args: ServerArgs) -> None:
    """These checks need no model, so they run before SGLang downloads one."""
    is_old = supported_version().major < 1
    for mode in modes.REFUSED:
        if mode.is_on(args):
            raise unsupported(mode.name, f"Leave out {mode.flags}")
    for mode in modes.REFUSED_ON_0_5 if is_old else ():
        if mode.is_on(args):
            way_out = f"Upgrade to SGLang 1.0, leave out {mode.flags}"
            raise unsupported(f"{mode.name} on SGLang 0.5", way_out)
    check_driver()


def check(check_stock: Callable[[ServerArgs], None], server_args: ServerArgs) -> None:
    """Check resolved server arguments, and the model that they name."""
    if not is_selected(server_args):
        return check_stock(server_args)
    from sglang.srt.arg_groups.model_override_base import model_config_of

    check_flags(_resolved(server_args))
    if supported_version().major < 1 and model_config_of(server_args).is_multimodal:
        way_out = "Upgrade to SGLang 1.0, serve this model as text only with --language-model-only"
        raise unsupported("multimodal input on SGLang 0.5", way_out)
    # SGLang allows priorities only with the policies that it lists, so it is shown fcfs.
    force_setattr(server_args, "schedule_policy", "fcfs")
    try:
        check_stock(server_args)
    finally:
        force_setattr(server_args, "schedule_policy", POLICY_NAME)
