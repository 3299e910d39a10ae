"""Makes SGLang evict in the policy's order, by marking sessions as used in that order.

SGLang's Rust tree core takes no eviction strategy from Python, but it does evict least recently
used first, from both the device and the host tier. So nothing is pinned, and SGLang's rules for
shared, locked and not yet backed-up KV hold as they are.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from weakref import WeakKeyDictionary

from sglang.srt.mem_cache.radix_cache import RadixKey

from coda_sglang.engine import compat
from coda_sglang.engine.contract import Request
from coda_sglang.engine.scheduler.cache import CacheReader
from coda_sglang.engine.scheduler.ticket import Ticket
from coda_sglang.policy.admission.candidate import by_age
from coda_sglang.policy.admission.control import Overload
from coda_sglang.policy.admission.plan import RECHECK_MS
from coda_sglang.policy.sessions.reclaim import (
    EVICTION_CLASSES,
    eviction_class,
    reclaim_order,
    touches,
)
from coda_sglang.policy.sessions.session import Session
from coda_sglang.policy.sessions.table import ESTIMATE_MS, SessionTable

# A session's KV outlives its place in the eviction order if a longer session shares its tokens. So
# the search for evicted sessions goes on past this many intact sessions.
_MOST_INTACT = 2
# Touching a session reads all its tokens, so a long order is renewed less often.
_TOUCHES_EACH_RECHECK = 64


class NoReclaim:
    """Leaves the eviction order to SGLang."""

    def __init__(self, reason_off: str) -> None:
        self.reason_off, self.reclaims = reason_off, dict[str, int]()

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    def reorder(self, *_: object, **__: object) -> Sequence[Session]:
        return ()

    note_use = note_start = note_reply = touch = clear = _ignore


class ToolAwareReclaim:
    reason_off = None

    def __init__(self, sessions: SessionTable, cache: CacheReader) -> None:
        self._sessions = sessions
        self._cache = cache
        # The cache's LRU order as far as it is known, oldest first.
        self._recency: dict[Session, None] = {}
        self._is_stale = False
        self._ordered_ms = 0.0
        self.reclaims = dict.fromkeys(EVICTION_CLASSES, 0)
        self._keys: WeakKeyDictionary[Session, RadixKey] = WeakKeyDictionary()
        # The prompt tokens that each session left on the device. An eviction removes the entry.
        self._resident: WeakKeyDictionary[Session, int] = WeakKeyDictionary()
        # The sessions in the current eviction order, each with its label for `reclaims`.
        self._victims: dict[Session, str] = {}

    def note_start(self, session: Session) -> None:
        self._resident.pop(session, None)

    def note_reply(self, session: Session) -> None:
        """SGLang keeps only whole pages, and for a hybrid nothing past the last saved state."""
        whole_pages = session.prompt_len - session.prompt_len % self._cache.page_size
        if kept := min(whole_pages, self._cache.reusable_on_device(self._keys[session])):
            self._resident[session] = kept

    def clear(self) -> None:
        """Forgets the cache's contents, after a flush or while SGLang evicts in its own order."""
        self._resident.clear()
        self._recency, self._victims = {}, {}

    def note_use(self, session: Session, req: Request) -> None:
        """Records that SGLang has matched or inserted this session's tokens, for `req`."""
        self._keys[session] = compat.cache_key(req, session.tokens)
        self._recency.pop(session, None)
        self._recency[session] = None
        self._is_stale = True

    def touch(self, sessions: Iterable[Session]) -> None:
        for session in sessions:
            self._cache.touch(self._keys[session])

    def reorder(
        self,
        waiting: Iterable[Ticket],
        overload: Overload,
        now_ms: float,
        allocates: bool,
    ) -> Sequence[Session]:
        """Returns the sessions to mark as used, in order. A pass that `allocates` may evict KV."""
        interval_ms = len(self._victims) // _TOUCHES_EACH_RECHECK * RECHECK_MS
        if not (self._is_stale and allocates):
            interval_ms += ESTIMATE_MS
        if now_ms - self._ordered_ms < interval_ms:
            return ()
        self._count_reclaims()
        newest_first = sorted(waiting, key=by_age, reverse=True)
        held_back = [ticket for ticket in newest_first if not ticket.state.is_offered]
        parked = {ticket.session for ticket in newest_first if ticket.state.is_parked}
        densities = {t.session: d for t, d in overload.hit_densities(held_back).items()}
        offered = [ticket.session for ticket in newest_first if ticket.state.is_offered]
        wanted = reclaim_order(self._sessions.hit_densities(now_ms) | densities, offered)
        ordered = set(wanted)
        current = [s for s in self._recency if s in ordered or s in parked or not s.open_requests]
        self._recency = dict.fromkeys(wanted)
        self._is_stale, self._ordered_ms = False, now_ms
        self._victims = {session: eviction_class(session, session in parked) for session in wanted}
        return touches(current, wanted)

    def _count_reclaims(self) -> None:
        """SGLang reports no evictions, so this checks the first sessions of the eviction order."""
        intact = 0
        # Sessions that are not in the order are evicted before those that are.
        unordered = (
            (s, eviction_class(s, is_parked=True))
            for s in self._sessions
            if s not in self._victims and s not in self._recency
        )
        for session, reason in chain(unordered, self._victims.items()):
            if (kept := self._resident.get(session)) is not None:
                if self._cache.reusable_on_device(self._keys[session]) < kept:
                    del self._resident[session]
                    self.reclaims[reason] += 1
                elif (intact := intact + 1) > _MOST_INTACT:
                    return


Reclaim = ToolAwareReclaim | NoReclaim
