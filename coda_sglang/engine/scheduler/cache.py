"""Reads SGLang's radix cache and HiCache. Nothing here starts a transfer.

Every value is one that SGLang changes in step on all ranks. Device events and the counters of
storage threads are rank-local, and must not be read here.
"""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sglang.srt.mem_cache.common import match_kv_cache
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import get_exec, get_memory

from coda_sglang.engine import compat
from coda_sglang.engine.contract import Cache, PathNode, Request, Scheduler, StorageLoad
from coda_sglang.policy.cost import Residency

# A shorter common prefix is cheaper to compute twice than to wait a step for.
_MIN_SHARED_TOKENS = 32


def tokens_of(req: Request) -> array[int]:
    # Only a retracted request has output, and joining copies the whole prompt.
    return req.origin_input_ids + req.output_ids if req.output_ids else req.origin_input_ids


def namespace_of(req: Request) -> tuple[str | None, str | None]:
    """SGLang has added the LoRA adapter to the extra key."""
    return req.extra_key, compat.user_salt(req)


class Fingerprint(NamedTuple):
    """Changes when KV is inserted, evicted, locked, released or loaded from storage."""

    evictable_tokens: int = 0
    locked_tokens: int = 0
    storage_loads: int = 0
    # A hybrid model's saved states.
    evictable_states: int = 0

    def is_only_eviction_since(self, earlier: Fingerprint) -> bool:
        return (
            self.evictable_tokens < earlier.evictable_tokens
            and self.evictable_states <= earlier.evictable_states
            and (self.locked_tokens, self.storage_loads)
            == (earlier.locked_tokens, earlier.storage_loads)
        )


class Outline(NamedTuple):
    """Sizes at the radix node where a match ends. A longer match needs a new child of that node."""

    tokens: int
    device_tokens: int
    children: int


_ROOT = Outline(0, 0, 0)


class Match(NamedTuple):
    residency: Residency
    # How many tokens were matched against the cache. `serial` rises with each match.
    length: int
    serial: int
    node: int
    outline: Outline | None


@dataclass(frozen=True)
class CacheReader:
    tree_cache: Cache
    page_size: int
    device_tokens: int
    eviction_policy: str
    has_tree: bool
    # Whether a hit depends on saved states or a sliding window, as well as on KV.
    is_hybrid: bool
    _serials: Iterator[int] = field(default_factory=itertools.count)

    @classmethod
    def of(cls, scheduler: Scheduler) -> CacheReader:
        cache = scheduler.tree_cache
        return cls(
            cache,
            # Under --dcp-size a page of the cache spans one on each rank.
            cache.page_size,
            scheduler.max_total_num_tokens,
            get_memory().radix_eviction_policy,
            has_tree=hasattr(cache, "tree_core") and not cache.disable,
            is_hybrid=scheduler.is_hybrid_ssm or scheduler.is_hybrid_swa,
        )

    @property
    def has_states(self) -> bool:
        """Whether a hit ends at a saved recurrent state, as for a Mamba or linear hybrid."""
        return bool(getattr(self.tree_cache, "is_mamba_enabled", False))

    @property
    def capacity_states(self) -> float:
        if not self.has_states:
            return math.inf
        host = self.tree_cache.components[ComponentType.MAMBA]._mamba_pool_host
        device_slots: int = self.tree_cache.req_to_token_pool.mamba_pool.size
        return self._with_host(device_slots, host.size if host else 0)

    @property
    def capacity_tokens(self) -> int:
        controller = getattr(self.tree_cache, "cache_controller", None)
        return self._with_host(
            self.device_tokens, controller.mem_pool_host.logical_size if controller else 0
        )

    def _with_host(self, device: int, host: int) -> int:
        """The tiers add up only under write-back. Otherwise the host has a copy of the device."""
        return (
            device + host
            if get_memory().hicache_write_policy == "write_back"
            else max(device, host)
        )

    @property
    def lru_limitation(self) -> str | None:
        """The reason, if any, why marking KV as used would not control the eviction order."""
        if self.tree_cache.disable:
            return "the radix cache is disabled"
        if self.eviction_policy != "lru":
            return f"it needs --radix-eviction-policy lru, not {self.eviction_policy}"
        if getattr(self.tree_cache, "enable_session_radix_cache", False):
            return "--enable-session-radix-cache evicts by its own references"
        return None

    def fingerprint(self) -> Fingerprint:
        cache = self.tree_cache
        return Fingerprint(
            cache.evictable_size(),
            cache.protected_size(),
            len(self.storage_loads),
            cache.mamba_evictable_size() if self.has_states else 0,
        )

    def match(self, req: Request) -> Match:
        """Finds a request's cached prefix and, like SGLang's own rankers, marks it as used."""
        # The whole prompt is matched: a limit would make SGLang split the cached leaf.
        match_kv_cache(req, self.tree_cache, tokens_of(req))
        length = len(req.origin_input_ids) + len(req.output_ids)
        staged = min(compat.staged_tokens(self.tree_cache, req), length - 1)
        cached = max(req.num_matched_prefix_tokens, staged)
        device, has_host_state = min(req.prefix_len, cached), req.mamba_host_hit_length > 0
        residency = Residency(device, cached - device, 0, length - cached, 0, has_host_state)
        outline = (
            self._outline(req.best_match_node) if self.has_tree and not self.is_hybrid else None
        )
        return Match(residency, length, next(self._serials), req.best_match_node, outline)

    def is_valid(self, match: Match, req: Request, is_cache_unchanged: bool) -> bool:
        """Checks an earlier match without reading the whole prompt again."""
        if match.length != len(req.origin_input_ids) + len(req.output_ids):
            return False
        if is_cache_unchanged:
            return True
        if match.outline is _ROOT:
            # The root's children are not counted, so the prompt's first page is looked for. A
            # speculative server's keys are pairs of tokens, and need one token more.
            first_page = req.origin_input_ids[: self.page_size + 1]
            return not self.reusable_on_device(compat.cache_key(req, first_page))
        return match.outline is not None and match.outline == self._outline(match.node)

    def path_to(self, node: int) -> Sequence[PathNode] | None:
        """Returns the radix nodes from the root down to `node`, or None if `node` was evicted."""
        try:
            (path,) = self.tree_cache.tree_core.collect_path_info([node])
        except KeyError:
            return None
        return path

    def _outline(self, node: int) -> Outline | None:
        if not (path := self.path_to(node)):
            return None if path is None else _ROOT
        device_tokens = sum([each.full_value_len or 0 for each in path])
        return Outline(path[-1].path_end, device_tokens, path[-1].num_children)

    def touch(self, key: RadixKey) -> None:
        """Makes this key's KV the most recently used, in whichever tier it is."""
        self.tree_cache.touch_prefix(key)

    def reusable_on_device(self, key: RadixKey) -> int:
        """Counts reusable tokens, leaving the LRU order alone. Without a tree, all are counted."""
        if not self.has_tree:
            return len(key)
        length, node, _ = self.tree_cache.tree_core.match_full_device_prefix(key)
        if not self.has_states:
            return int(length)
        ends = self.saved_states(self.path_to(node) or ())
        return max((end for end in ends if end <= length), default=0)

    def not_evicted(self, req: Request, repeated_tokens: int) -> int:
        """Counts a hybrid's prompt tokens whose KV is cached, even with no state to resume from."""
        if not (self.has_tree and self.is_hybrid):
            return 0
        key = compat.cache_key(req, req.origin_input_ids)
        held = max(req.cached_tokens, self.tree_cache.tree_core.match_full_device_prefix(key)[0])
        # States are saved at intervals, and the KV past the last one is never cached.
        interval = get_exec().mamba.mamba_track_interval if self.has_states else 0
        return repeated_tokens if held and held >= repeated_tokens - interval else held

    def saved_states(self, path: Sequence[PathNode], *, or_on_host: bool = False) -> list[int]:
        """Returns the token position of each saved state on a path of radix nodes."""
        tree, state = self.tree_cache.tree_core, ComponentType.MAMBA
        return [
            node.path_end
            for node in path
            if tree.get_component_device_value(node.node_id, state) is not None
            or (or_on_host and tree.component_has_host_value_only(node.node_id, state))
        ]

    def is_loading(self, req: Request) -> bool:
        return req.cache_request_handle in self.storage_loads

    def with_storage(self, req: Request, matched: Residency) -> Residency:
        """Adds the request's ongoing fetch from storage to `matched`."""
        load = self.storage_loads[req.cache_request_handle]
        if load.host_indices is None:
            # The store has not answered yet, so nothing is known to be in it.
            return matched
        storage = min(len(load.host_indices), matched.uncached - 1)
        return matched._replace(
            storage=storage,
            uncached=matched.uncached - storage,
            storage_outstanding=max(0, storage - load.operation.completed_tokens),
        )

    def queued_restore_tokens(self) -> int:
        """Counts the tokens of restores that are queued, or launched and not yet acknowledged."""
        controller = getattr(self.tree_cache, "cache_controller", None)
        if controller is None:
            return 0
        queued = sum(len(operation.host_indices) for operation in controller.load_queue)
        return queued + sum(int(ack.num_tokens) for ack in controller.ack_load_queue)

    def will_cache_prefix(self, leader: Request, req: Request) -> bool:
        """Whether `leader`'s prefill covers the next tokens that the matched `req` lacks."""
        start = req.prefix_len + req.host_hit_length
        end = start + max(_MIN_SHARED_TOKENS, self.page_size)
        ours, theirs = req.origin_input_ids, leader.origin_input_ids
        return bool(
            not self.tree_cache.disable
            # The leader saves no state where the two prompts diverge.
            and not self.has_states
            and end <= req._compute_max_prefix_len(len(ours))
            # The short slice comes first: it rules out most pairs without reading whole prompts.
            and ours[start:end] == theirs[start:end]
            and (req.extra_key, req.cache_salt) == (leader.extra_key, leader.cache_salt)
            and ours[:start] == theirs[:start]
        )

    @property
    def storage_loads(self) -> Mapping[object, StorageLoad]:
        return getattr(self.tree_cache, "ongoing_prefetch", {})
