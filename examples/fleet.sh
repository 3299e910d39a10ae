#!/usr/bin/env bash
# `serve run` with Ray's token authentication on. Copy ~/.ray/auth_token to every other node, and
# set RAY_AUTH_MODE there too, before `ray start`.
set -euo pipefail
export RAY_AUTH_MODE=token
ray get-auth-token --generate >/dev/null
exec serve run "$@"
