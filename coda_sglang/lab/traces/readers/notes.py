"""Collects what the readers left out or estimated, and reports it to the user."""

import logging
import re
from array import array
from collections import Counter, deque
from collections.abc import Iterator

logger = logging.getLogger(__name__)

# A token count is a positive number in or below a field with such a name.
_COUNT_FIELD = re.compile(r"(?!.*(max|limit|budget|window)).*(tokens|token_?count|usage)", re.I)
# An unread record may precede the record that it copies by this many unread records.
_MAX_UNREAD = 20_000


class Notes:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._firsts: dict[tuple[str, str], str] = {}
        self._read_hashes = array("q")
        self._unread: deque[tuple[list[int], str, str]] = deque()

    def add(self, what: str, why: str, where: object, count: int = 1) -> None:
        """`what` is a heading such as "Files left out"."""
        if count:
            self._counts[what, why] += count
            self._firsts.setdefault((what, why), str(where))

    def add_read(self, record: object) -> None:
        # A single number could match another record's by chance.
        self._read_hashes.extend(hash(each) for _, each in _token_counts(record) if len(each) > 1)

    def add_unread(self, record: object, kind: str, where: str) -> None:
        """Reports a record's token counts, unless a record that is read has the same counts."""
        if found := list(_token_counts(record)):
            why = f"in {found[0][0][:40]!r} of {kind}"
            self._unread.append(([hash(counts) for _, counts in found], why, where))
        if len(self._unread) > 2 * _MAX_UNREAD:
            self._settle_unread(keep=_MAX_UNREAD)

    def report(self) -> None:
        self._settle_unread(keep=0)
        for key, count in sorted(self._counts.items()):
            first = self._firsts[key]
            logger.warning("coda: %s: %d, %s. The first is %s", key[0], count, key[1], first)

    def _settle_unread(self, keep: int) -> None:
        read = {h for hashes, _, _ in self._unread for h in hashes}.intersection(self._read_hashes)
        while len(self._unread) > keep:
            hashes, why, where = self._unread.popleft()
            if read.isdisjoint(hashes):
                self.add("Token counts that were not read", why, where)


def _token_counts(value: object, field: str = "") -> Iterator[tuple[str, frozenset[float]]]:
    """Yields a field's name and the token counts, for each JSON object in `value` that has any."""
    counts = {}
    for key, item in value.items() if isinstance(value, dict) else ():
        name = field or (key if _COUNT_FIELD.match(key) else "")
        if name and type(item) in (int, float) and item > 0:
            counts[item] = name
        elif isinstance(item, dict | list):
            yield from _token_counts(item, name)
    for item in value if isinstance(value, list) else ():
        yield from _token_counts(item, field)
    if counts:
        yield next(iter(counts.values())), frozenset(counts)
