"""The profile that `coda calibrate` writes and `--coda-profile` reads. Times are milliseconds.

These classes are the file format. Every later release must open a version-1 file, so a change
to them needs a new version and a reader for the old one.
"""

from __future__ import annotations

import json
import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from coda_sglang.attention import cost as attention_cost
from coda_sglang.config import StartupError
from coda_sglang.policy.cost import CostModel, Curve, DecodeCost

FORMAT_VERSION = 1
_MOST_BYTES = 1 << 20
_LARGEST = 10**12

# The upper bounds also refuse NaN and infinity.
Count = Annotated[int, Meta(ge=1, le=_LARGEST)]
Rate = Annotated[float, Meta(ge=0, le=_LARGEST)]
Positive = Annotated[float, Meta(ge=1e-9, le=_LARGEST)]


class ProfileError(StartupError):
    def __init__(self, path: Path | str, fault: str, model_path: str = "MODEL") -> None:
        command = f"--model-path {shlex.quote(model_path)} [the server's other flags]"
        super().__init__(
            f"The profile {path} {fault}. To make a new one, run: "
            f"coda calibrate {command} --out {shlex.quote(str(path))}"
        )


class _Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Binding(_Section, frozen=True, kw_only=True):
    """The deployment that was measured. The model is named by its shape, so a fine-tune fits."""

    model: str
    device: str
    kv_dtype: str
    page_size: Count
    parallelism: str
    attention_backend: str
    sglang_version: str
    host_tier: str | None
    storage_tier: str | None

    def differences(self, server: Binding) -> list[str]:
        """Describes each mismatch. A server may lack a tier that the profile measured."""
        return [
            f"{name} is {getattr(self, name)!r} in the profile and {value!r} on this server"
            for name, value in msgspec.structs.asdict(server).items()
            if value is not None and value != getattr(self, name)
        ]


class Worker(_Section, frozen=True, kw_only=True):
    """The sizes of the measured worker. The simulator defaults to them, and a server may differ."""

    model_path: str
    kv_bytes_per_token: Positive
    # A restore overlaps with a prefill in this many stages. It is 1 if they do not overlap.
    restore_stages: Count
    device_tokens: Count
    host_tokens: Annotated[int, Meta(ge=0, le=_LARGEST)]
    chunk_tokens: Count
    longest_request_tokens: Count
    max_running_requests: Count


class Points(_Section, frozen=True, kw_only=True):
    sizes: tuple[Count, ...]
    ms: tuple[Positive, ...]

    def __post_init__(self) -> None:
        self.curve()

    def curve(self, weight: int = 1) -> Curve:
        """Returns the curve over simulated tokens, each of which stands for `weight` real ones."""
        return Curve(tuple(size / weight for size in self.sizes), self.ms)


class Prefill(_Section, frozen=True, kw_only=True):
    by_new_tokens: Points
    ms_per_token_pair: Rate
    ms_per_prefix_token: Rate


class Decode(_Section, frozen=True, kw_only=True):
    by_requests: Points
    ms_per_context_token: Rate


class Fit(_Section, frozen=True, kw_only=True):
    """A model of `attention/cost.py`. A feature that is left out has a weight of 0."""

    weights: dict[str, float]
    error: Annotated[float, Meta(ge=0, lt=1)]

    def __post_init__(self) -> None:
        for name, weight in self.weights.items():
            if not abs(weight) <= _LARGEST:
                raise ValueError(f"the weight {name} must be a finite number, not {weight}")


class Attention(_Section, frozen=True, kw_only=True):
    requests: tuple[Count, Count]
    total_tokens: tuple[Count, Count]
    longest_tokens: tuple[Count, Count]
    slots: Count
    split_from_requests: Count
    single: Fit
    cohort: Fit | None
    paired: Fit | None
    balanced: Fit | None

    def __post_init__(self) -> None:
        self.costs()

    def costs(self) -> attention_cost.AttentionCosts:
        whole = attention_cost.Domain(self.requests, self.total_tokens, self.longest_tokens)
        # The planner checks the whole batch against `single`'s domain. A cohort may be smaller.
        parts = attention_cost.Domain(
            (1, self.requests[1]), (1, self.total_tokens[1]), (1, self.longest_tokens[1])
        )
        duration = attention_cost.DurationModel, attention_cost.DurationWeights
        gain = attention_cost.GainModel, attention_cost.GainWeights
        return attention_cost.AttentionCosts(
            single=self._model("single", *duration, whole),
            cohort=self._model("cohort", *duration, parts),
            paired=self._model("paired", *gain, whole),
            balanced=self._model("balanced", *duration, whole),
            split_from_requests=self.split_from_requests,
        )

    def _model(self, name: str, model: Any, weights: Any, domain: attention_cost.Domain) -> Any:
        if (fit := getattr(self, name)) is None:
            return None
        if unknown := fit.weights.keys() - weights._fields:
            raise ValueError(f"{name} has a weight for an unknown feature, {min(unknown)}")
        return model(weights(**fit.weights), domain, fit.error, self.slots)


class Profile(_Section, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    binding: Binding
    worker: Worker
    prefill: Prefill
    decode: Decode
    restore: Points | None
    load: Points | None
    attention: Attention | None

    def __post_init__(self) -> None:
        for curve, tier in (("restore", "host_tier"), ("load", "storage_tier")):
            if getattr(self.binding, tier) is not None and getattr(self, curve) is None:
                raise ValueError(f"{curve} is missing, though binding.{tier} is set")

    def cost_model(self, weight: int = 1) -> CostModel:
        # A server cannot have a tier that the profile lacks, so this curve is never used.
        absent = Curve.linear(0.0, 0.0)
        return CostModel(
            restore=self.restore.curve(weight) if self.restore else absent,
            load=self.load.curve(weight) if self.load else absent,
            prefill=self.prefill.by_new_tokens.curve(weight),
            ms_per_token_pair=self.prefill.ms_per_token_pair * weight**2,
            ms_per_prefix_token=self.prefill.ms_per_prefix_token * weight,
        )

    def decode_cost(self, weight: int = 1) -> DecodeCost:
        return DecodeCost(
            fixed_ms=0.0,
            ms_per_context_token=self.decode.ms_per_context_token * weight,
            by_requests=self.decode.by_requests.curve(),
        )

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def read_profile(path: Path | str, model_path: str = "MODEL") -> Profile:
    """`model_path` only completes the command that an error suggests."""
    try:
        return _parse(Path(path))
    except OSError as error:
        raise ProfileError(path, f"cannot be read: {error.strerror}", model_path) from None
    except (ValueError, RecursionError) as error:
        raise ProfileError(path, f"cannot be used: {error}", model_path) from None


def _parse(path: Path) -> Profile:
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError("it is over 1 MiB, and a profile is a few KiB")
    try:
        # Not msgspec's parser: this one takes what editors save (a BOM, UTF-16), and it reads
        # NaN, so that the check below can name the field.
        document = json.loads(
            path.read_bytes(), object_pairs_hook=_without_repeats, parse_float=_number
        )
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    match document:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise ValueError(
                f"its format_version is {version}, and this Coda reads up to {FORMAT_VERSION} "
                "(a newer coda-sglang opens it)"
            )
        case {"format_version": 1}:
            return msgspec.convert(document, Profile)
    raise ValueError("it has no format_version that a profile can have")


def _number(text: str) -> float:
    """Reads 4.0 as an integer, since some tools write every number with a decimal point."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) <= _LARGEST else number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key} is given twice")
    return dict(pairs)
