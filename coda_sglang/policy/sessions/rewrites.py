"""Classifies how a prompt has rewritten its history. No scheduler can reuse KV after the change."""

from __future__ import annotations

from array import array
from typing import NamedTuple

from coda_sglang.policy.sessions.continuation import CLOSING_TOKENS
from coda_sglang.policy.sessions.matching import Match, Relation
from coda_sglang.policy.sessions.passages import moved_tokens
from coda_sglang.policy.sessions.tool_calls import PERSON, UNKNOWN

TOP, MIDDLE, LAST_LOOP, END, COMPACTED = "top", "middle", "last_loop", "end", "compacted"


class Rewrite(NamedTuple):
    kind: str
    # Where the change is, and how many tokens after it the session had already computed.
    at_token: int
    lost_tokens: int


def rewrite_of(found: Match, prompt: array[int]) -> Rewrite | None:
    """Returns None if nothing is computed twice, or only the tokens that open a reply changed."""
    session, relation, shared = found
    if shared >= session.prompt_len - CLOSING_TOKENS:
        return None
    has_person_spoken = session.waits_on in (PERSON, UNKNOWN)
    if has_person_spoken and abs(shared - session.task_prompt_len) <= CLOSING_TOKENS:
        kind = LAST_LOOP
    elif 2 * len(prompt) < session.prompt_len + shared:
        kind = COMPACTED
    elif relation is Relation.APPENDS:
        kind = END
    else:
        kind = TOP if shared < session.first_prompt_len else MIDDLE
    lost_tokens = moved_tokens(session, prompt, shared)
    return Rewrite(kind, shared, lost_tokens) if lost_tokens else None
