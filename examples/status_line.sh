#!/bin/sh
# A status line for Claude Code and Qwen Code: this session's place in a Coda server's queue.
# It prints nothing unless the session waits. docs/waiting.md has the settings.

url=${CODA_URL:-$ANTHROPIC_BASE_URL}
url=${url%/}
session=$(jq -r '.session_id // empty | @uri')
[ -n "$session" ] || exit 0

# The key goes through a pipe, so that it does not show in ps.
printf 'Authorization: Bearer %s\n' "${CODA_API_KEY:-$ANTHROPIC_AUTH_TOKEN}" |
    curl --silent --fail --max-time 3 --header @- "${url%/v1}/coda/sessions/$session" |
    jq -r '
        def duration: if . < 90000 then "\(. / 1000 | round) s" else "\(. / 60000 | round) min" end;
        select(.state == "waiting" and .waited_ms >= 1000)
        | "Waiting for the server: \(.ahead) ahead"
          + if .expected_wait_ms then ", about \(.expected_wait_ms | duration)" else "" end
    ' 2>/dev/null
exit 0
