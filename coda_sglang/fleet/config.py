"""The arguments of `build_app`, checked before anything is started."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

from coda_sglang.config import KEYWORD_PREFIX, POLICY_NAME, CodaConfig, StartupError

_Count = Annotated[int, msgspec.Meta(ge=1)]
_KEYS = "api_key", "admin_api_key"
_USE_HTTP_OPTIONS = "Ray Serve's http_options give the address"
# Engine keywords that a replica accepts only at these values, with the advice for the error.
_FIXED = {
    "schedule_policy": (POLICY_NAME, "every replica runs Coda"),
    "dp_size": (1, "raise replicas instead"),
    "attn_dp_size": (1, "a replica is one worker; raise replicas instead"),
    "nnodes": (1, "a replica lives on one machine"),
    "tokenizer_worker_num": (1, "raise replicas instead"),
    "host": (None, _USE_HTTP_OPTIONS),
    "port": (None, _USE_HTTP_OPTIONS),
    "ssl_certfile": (None, _USE_HTTP_OPTIONS),
    "coda_record": (None, "a replica sees only a part of the traffic"),
}


class GatewaySettings(NamedTuple):
    api_key: str | None
    admin_api_key: str | None
    user_header: str | None


class FleetConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    server: dict[str, Any]
    replicas: _Count = 1
    gateways: _Count = 2
    cpus_per_replica: Annotated[float, msgspec.Meta(ge=0)] = 1

    @classmethod
    def from_args(cls, args: Mapping[str, Any]) -> FleetConfig:
        """`serve run` passes every value as text, so `server` may be JSON."""
        try:
            values = msgspec.to_builtins(args, enc_hook=os.fspath)
            if isinstance(values, dict) and isinstance(values.get("server"), str):
                values["server"] = msgspec.json.decode(values["server"])
            config = msgspec.convert(values, cls, strict=False)
        except (msgspec.DecodeError, TypeError) as error:
            raise StartupError(
                f"build_app: {error}. It takes replicas, gateways, cpus_per_replica, and server "
                "with Engine keywords."
            ) from None
        config._check_server()
        return config

    def _check_server(self) -> None:
        server = self.server
        if not server.get("model_path"):
            raise StartupError("build_app: server needs a model_path.")
        for keyword, (value, advice) in _FIXED.items():
            if server.get(keyword, value) != value:
                raise StartupError(f"build_app: leave {keyword} out of server; {advice}.")
        if not isinstance(ranks := server.get("tp_size", 1), int) or ranks < 1:
            raise StartupError(f"build_app: tp_size must be a whole number above 0, not {ranks!r}.")
        for key in _KEYS:
            if not isinstance(server.get(key), str | None):
                raise StartupError(f"build_app: {key} must be text. In YAML, put it in quotes.")
        self.coda()

    def coda(self) -> CodaConfig:
        ours = {k: v for k, v in self.server.items() if k.startswith(KEYWORD_PREFIX)}
        return CodaConfig.from_keywords(ours)

    @property
    def gateway_settings(self) -> GatewaySettings:
        api_key, admin_api_key = map(self.server.get, _KEYS)
        return GatewaySettings(api_key, admin_api_key, self.coda().user_header)

    @property
    def replica_keywords(self) -> dict[str, Any]:
        keywords = {k: v for k, v in self.server.items() if k not in (*_KEYS, *_FIXED)}
        return keywords | {"schedule_policy": POLICY_NAME}

    @property
    def gpus_per_replica(self) -> int:
        return 0 if self.server.get("device") == "cpu" else int(self.server.get("tp_size", 1))
