"""Whose history a prompt has rewritten, and in what way. No scheduler can reuse what follows."""

from __future__ import annotations

from array import array
from typing import NamedTuple

from coda_sglang.policy.sessions.continuation import CLOSING_TOKENS
from coda_sglang.policy.sessions.passages import moved_into
from coda_sglang.policy.sessions.session import Session, common_length, same_start
from coda_sglang.policy.sessions.tool_calls import PERSON, UNKNOWN

KINDS = "top", "middle", "last_loop", "end", "compacted"
TOP, MIDDLE, LAST_LOOP, END, COMPACTED = KINDS

# A shorter prompt is cheap to compute again.
_LONG_PROMPT_TOKENS = 1024
# A system prompt is taken to be at least one part in this many of a first prompt.
_SYSTEM_PROMPT_SHARE = 8


class Rewrite(NamedTuple):
    kind: str
    # The tokens before the change, and the old prompt's tokens after it that the new one replaces.
    at_token: int
    lost_tokens: int


def rewrite_of(session: Session, prompt: array[int], *, is_near_end: bool) -> Rewrite | None:
    """None if it repeats the session's last prompt, but for the tokens that open a reply."""
    shared = common_length(session.tokens, prompt)
    if shared >= session.prompt_len - CLOSING_TOKENS:
        return None
    has_person_spoken = session.waits_on in (PERSON, UNKNOWN)
    if has_person_spoken and abs(shared - session.task_prompt_len) <= CLOSING_TOKENS:
        kind = LAST_LOOP
    elif 2 * len(prompt) < session.prompt_len + shared:
        kind = COMPACTED
    elif is_near_end:
        kind = END
    else:
        kind = TOP if shared < session.first_prompt_len else MIDDLE
    return Rewrite(kind, shared, min(session.prompt_len, len(prompt)) - shared)


def rewritten_by(
    prompt: array[int], live: list[Session], client_id: int | None, fork_tokens: int
) -> Session | None:
    """`live` are the sessions that it may belong to, least recently active first."""
    own = [s for s in live if client_id is not None and s.client_id == client_id]
    by_start = (
        _replaced(prompt, own, fork_tokens) if own else _alone_in_sharing(prompt, live, fork_tokens)
    )
    if by_start or len(prompt) < _LONG_PROMPT_TOKENS:
        return by_start
    idle = [s for s in own or live if not s.open_requests and s.prompt_len >= _LONG_PROMPT_TOKENS]
    return max(
        moved_into(prompt, idle), key=lambda s: common_length(s.tokens, prompt), default=None
    )


def _has_same_task(session: Session, shared: int) -> bool:
    """Whether all of its first prompt is repeated, and so more than any preamble."""
    return session.has_continued and shared >= session.first_prompt_len - CLOSING_TOKENS


def _replaced(prompt: array[int], own: list[Session], fork_tokens: int) -> Session | None:
    """Of one client's conversations, the one that was edited or compacted into `prompt`."""
    shares = {session: common_length(session.tokens, prompt) for session in reversed(own)}
    best = max(shares, key=shares.__getitem__)
    # A title request has another system prompt, and a sub-agent's parent waits on a tool.
    is_compacted = (
        shares[best] >= min(fork_tokens, best.first_prompt_len / _SYSTEM_PROMPT_SHARE)
        and best.waits_on in (PERSON, UNKNOWN)
        and len(prompt) < best.prompt_len
    )
    is_edited = _has_same_task(best, shares[best]) and shares[best] < min(
        best.prompt_len, len(prompt)
    )
    return best if (is_compacted or is_edited) and not best.open_requests else None


def _alone_in_sharing(prompt: array[int], live: list[Session], fork_tokens: int) -> Session | None:
    """The idle session that alone shares more with `prompt` than a preamble."""
    best, longest, preamble = None, 0, 0
    for session in live:
        if preamble + fork_tokens >= len(prompt):
            return None
        tokens = session.tokens
        has_next = preamble < len(tokens) and tokens[preamble] == prompt[preamble]
        if has_next and same_start(tokens, prompt, preamble):
            shared = common_length(tokens, prompt)
            preamble = min(shared, longest)
            if shared > longest:
                best, longest = session, shared
    if best is None or best.open_requests or longest == preamble:
        return None
    # With one session, nothing shows how long the preamble is. A prompt that adds nothing of its
    # own starts the same task anew.
    is_past_preamble = len(live) > 1 and preamble + fork_tokens < longest
    is_past_preamble &= longest < len(prompt) - CLOSING_TOKENS
    # Beside other agents' sessions alone, part of a first prompt may be just this agent's preamble.
    if best.has_continued and preamble < fork_tokens:
        is_past_preamble &= _has_same_task(best, longest)
    # Another run of the same task starts with that first prompt, and nothing more.
    goes_on = _has_same_task(best, longest) and len(prompt) > best.first_prompt_len + fork_tokens
    return best if is_past_preamble or goes_on else None
