"""What Coda reads of SGLang's objects. `coda check` verifies each name on the class in `SOURCES`.

The scheduler's code knows these objects only by these types, so mypy finds a name that is missing.
Names that start with `coda` are Coda's own, kept on SGLang's objects.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Protocol

# A value that Coda only passes back to SGLang, or reads in a single place.
Opaque = Any


class Request(Protocol):
    rid: str
    origin_input_ids: array[int]
    output_ids: array[int]
    output_ids_through_stop: array[int]
    full_untruncated_fill_ids: array[int]
    extra_key: str | None
    cache_salt: str | None
    lora_id: str | None
    priority: int
    sampling_params: Opaque
    kv_hints: Opaque
    customized_info: dict[str, list[Opaque]] | None
    finished_reason: Opaque
    to_finish: Opaque
    cache_request_handle: Opaque
    storage_prefetch_last_match_len: int | None
    beam_group: Opaque
    # The request's last match against the cache, and where its KV came from at admission.
    prefix_len: int
    host_hit_length: int
    mamba_host_hit_length: int
    num_matched_prefix_tokens: int
    cached_tokens: int
    cached_tokens_device: int
    cached_tokens_host: int
    cached_tokens_storage: int
    best_match_node: int
    is_retracted: bool
    resumable_by_reprefill: bool
    inflight_steps: int
    inflight_middle_chunks: int
    extend_end: int
    _user_cache_salt: str | None
    storage_prefetch_retry_attempts: int
    # The SGLang queue or batch that holds the request, until it ends.
    owner_list: Opaque
    # On split servers: the prefill server's address, and the id that both servers use.
    bootstrap_host: str
    bootstrap_port: int
    bootstrap_room: int
    disagg_kv_sender: Sender
    # When the request was first queued, and its sequence number among all arrivals.
    coda_arrival: tuple[float, int]
    # The suffix of `extra_key` that identifies the weights.
    coda_mark: str

    def finished(self) -> bool: ...
    def set_finish_with_abort(self, message: str, /) -> None: ...
    def _compute_max_prefix_len(self, length: int, /) -> int: ...


class Queue(Protocol):
    def __iter__(self) -> Iterator[Request]: ...
    def __len__(self) -> int: ...
    def __contains__(self, req: object, /) -> bool: ...
    def __getitem__(self, position: int, /) -> Request: ...
    def reorder(self, reqs: list[Request], /) -> None: ...


class Ranker(Protocol):
    calc_priority: Callable[..., object]


class Retirer(Protocol):
    def retract(self, req: Request, /, *, evict_for_req_count: int, offload_kv: bool) -> None: ...


class Batch(Protocol):
    reqs: list[Request]
    forward_mode: Opaque
    batch_is_full: bool
    is_extend_in_batch: bool
    # These describe a prefill batch. In a mixed batch, the decoding requests come last.
    extend_lens: list[int]
    prefix_lens: list[int]
    decoding_reqs: list[Request] | None

    def filter_batch(self, *, keep_indices: list[int]) -> None: ...
    def release_req(self, index: int, remaining: int, /) -> None: ...


class BatchPlan(Protocol):
    batch_to_run: Batch | None


class Adder(Protocol):
    running_batch: Batch
    can_run_list: list[Request]
    new_chunked_req: Request | None
    chunked_req_limit: int | None
    rem_chunk_tokens: int | None
    rem_total_tokens: float
    cur_rem_tokens: float

    def budget_state(self) -> Opaque: ...
    def add_chunked_req(self, req: Request, /) -> Request | None: ...
    def add_one_req(self, req: Request, has_chunked_req: bool, align: Opaque, /) -> Opaque: ...
    def preempt_to_schedule(self, req: Request, /, *more: Opaque) -> bool: ...
    def ceil_paged_tokens(self, tokens: int, /) -> int: ...


class PathNode(Protocol):
    node_id: int
    # The tokens from the root to the node's end, and the node's own tokens on the device.
    path_end: int
    full_value_len: int | None
    num_children: int


class Tree(Protocol):
    def collect_path_info(self, ends: list[int], /) -> Sequence[Sequence[PathNode]]: ...
    def match_full_device_prefix(self, key: Opaque, /) -> tuple[int, int, Opaque]: ...
    def get_component_device_value(self, node: int, component: Opaque, /) -> Opaque: ...
    def component_has_host_value_only(self, node: int, component: Opaque, /) -> bool: ...


class StorageLoad(Protocol):
    # None until the store has reported how much of the prompt it holds.
    host_indices: Sized | None
    operation: Opaque


class CacheController(Protocol):
    mem_pool_host: Opaque
    load_queue: list[Opaque]
    ack_load_queue: list[Opaque]

    def prefetch_rate_limited(self) -> bool: ...
    def terminate_prefetch(self, operation: Opaque, /) -> Opaque: ...


class Cache(Protocol):
    disable: bool
    page_size: int
    is_mamba_enabled: bool
    tree_core: Tree
    components: Opaque
    cache_controller: CacheController
    req_to_token_pool: Opaque
    prefetch_threshold: int
    ongoing_prefetch: dict[object, StorageLoad]
    ongoing_backup: Iterable[int]
    enable_storage: bool
    token_to_kv_pool_allocator: Opaque

    def check_hicache_events(self) -> None: ...
    def evictable_size(self) -> int: ...
    def protected_size(self) -> int: ...
    def mamba_evictable_size(self) -> int: ...
    def check_prefetch_progress(self, handle: Opaque, /) -> bool: ...
    def staged_storage_prefix_end(self, handle: Opaque, /) -> int: ...
    def touch_prefix(self, key: Opaque, /) -> None: ...


class Sender(Protocol):
    # The transfer's time-out runs from this time.
    init_time: float | None

    def abort(self) -> None: ...


class Transfers(Protocol):
    dist_init_addr: str | None
    bootstrap_host: str
    bootstrap_port: int


class Arrivals(Protocol):
    """A prefill server's requests, until the decode server has memory for them."""

    queue: Queue
    room_waiters: Queue
    kv_manager: Transfers


class Wrapped(Protocol):
    """A request on a decode server, until its KV has arrived."""

    req: Request
    kv_receiver: Opaque
    waiting_for_input: bool
    is_rebootstrap: bool


class WrappedQueue(Protocol):
    def __contains__(self, req: object, /) -> bool: ...
    def items(self) -> Iterable[Wrapped]: ...


class Reservations(Protocol):
    """A decode server's requests that wait for memory."""

    queue: WrappedQueue
    scheduler: Scheduler


class Receipts(Protocol):
    """A decode server's requests that have memory, and wait for their KV."""

    queue: WrappedQueue


class Scheduler(Protocol):
    server_args: Opaque
    model_config: Opaque
    tokenizer: Opaque
    tp_worker: Opaque
    device: str
    schedule_policy: str
    tree_cache: Cache
    schedule_planner: Ranker
    policy: Ranker
    request_retirer: Retirer
    inflight_steps: Sized
    result_queue: Sized
    req_to_token_pool: Opaque
    hisparse_coordinator: Opaque
    token_to_kv_pool_allocator: Opaque
    new_token_ratio_tracker: Opaque
    waiting_queue: Queue
    running_batch: Batch
    last_batch: Batch | None
    tp_cpu_group: Opaque
    attn_tp_cpu_group: Opaque
    chunked_req: Request | None
    page_size: int
    max_total_num_tokens: int
    max_req_input_len: int
    max_running_requests: int
    max_queued_requests: int | None
    max_prefill_tokens: int
    chunked_prefill_size: int | None
    is_mixed_chunk: bool
    is_hybrid_ssm: bool
    is_hybrid_swa: bool
    enable_lora: bool
    enable_lmcache: bool
    enable_priority_scheduling: bool
    enable_priority_preemption: bool
    priority_scheduling_preemption_threshold: int
    schedule_low_priority_values_first: bool
    enable_hierarchical_cache: bool
    enable_hicache_storage: bool
    # Each is None except on a split server of that side.
    disagg_prefill_bootstrap_queue: Arrivals
    disagg_decode_prealloc_queue: Reservations
    disagg_decode_transfer_queue: Receipts
    coda: Opaque
    coda_announcer: Opaque
    coda_calls: Opaque
    coda_reporter: Opaque
    coda_rankers: Opaque
    # The fingerprint of the weights, which is part of a store's keys.
    coda_weights: str

    def _prefetch_kvcache(self, req: Request, /) -> Opaque: ...
    def _drop_unadmitted_match(self, req: Request, /) -> None: ...
    def _abort_unavailable(self, req: Request, /, *, message: str) -> None: ...
    def _release_aborted_request(self, req: Request, /) -> None: ...
    def send_abort_output(self, output: Opaque, req: Request, /) -> None: ...
    def _add_request_to_queue(self, req: Request, /, *, is_retracted: bool) -> None: ...
    def get_num_allocatable_reqs(self, running: int, /, *, running_batch: Batch) -> int: ...


class Chat(Protocol):
    tokenizer_manager: Opaque
    # Whether the template takes a system message after the first.
    supports_inline_system: bool

    def _process_messages(self, request: Opaque, is_multimodal: bool, /) -> Opaque: ...


class WeightUpdater(Protocol):
    scheduler: Scheduler


# Paths are below `sglang.srt`. Each module in `compat/` lists what its SGLang release lacks.
SOURCES: dict[type, str] = {
    Request: "managers.scheduler.Req",
    Queue: "managers.scheduler_components.request_list.IndexedReqList",
    Ranker: "managers.schedule_policies.planner.SchedulePlanner",
    Retirer: "managers.scheduler_components.request_retirer.RequestRetirer",
    Batch: "managers.scheduler.ScheduleBatch",
    BatchPlan: "managers.scheduler.NextBatchPlan",
    Adder: "managers.scheduler.PrefillAdder",
    PathNode: "mem_cache.unified_cache.unified_tree_core_interface.TreePathNodeInfo",
    Tree: "mem_cache.unified_cache.unified_tree_core_interface.UnifiedTreeCoreInterface",
    StorageLoad: "mem_cache.unified_radix_cache._OngoingPrefetch",
    CacheController: "managers.cache_controller.HiCacheController",
    Cache: "mem_cache.unified_radix_cache.UnifiedRadixCache",
    Sender: "disaggregation.common.conn.CommonKVSender",
    Transfers: "disaggregation.common.conn.CommonKVManager",
    Arrivals: "disaggregation.prefill.PrefillBootstrapQueue",
    Wrapped: "disaggregation.decode.DecodeRequest",
    Reservations: "disaggregation.decode.DecodePreallocQueue",
    Receipts: "disaggregation.decode.DecodeTransferQueue",
    Scheduler: "managers.scheduler.Scheduler",
    Chat: "entrypoints.openai.serving_chat.OpenAIServingChat",
    WeightUpdater: "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager",
}
