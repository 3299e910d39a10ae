"""Every patch that Coda makes to SGLang, with the failure that it answers.

They go through SGLang's hook registry, but fail loudly where SGLang only logs. `coda check`
verifies each target. The CPU platform's stand-ins for kernels are in `cpu/`, with their reasons.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import sglang
from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

from coda_sglang.engine.versions import incompatible

_SOURCE = HookSource(plugin_name="coda", dist_name="coda-sglang")
_BEFORE, _AFTER, _AROUND = HookType.BEFORE, HookType.AFTER, HookType.AROUND
_REPLACE = HookType.REPLACE
_IS_OLD = sglang.__version__.startswith("0.")


class Patch(NamedTuple):
    # A dotted path below `sglang.srt`.
    target: str
    kind: HookType
    failure: str
    needs_1_0: bool = False


_ARGS = "server_args.ServerArgs"
_SCHEDULER = "managers.scheduler.Scheduler"
_RECEIVER = "managers.scheduler_components.request_receiver.SchedulerRequestReceiver"
_CONTROLLER = "managers.data_parallel_controller"
_TOKENIZER = "managers.tokenizer_manager.TokenizerManager"
_CHAT = "entrypoints.openai.serving_chat.OpenAIServingChat"
_UPDATER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_GRAPHS = "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner"
_PREFILL_STEP = f"{_SCHEDULER}.get_next_disagg_prefill_batch_to_run"
_PREALLOC = "disaggregation.decode.DecodePreallocQueue"
_DRAFTS = "speculative.draft_utils.DraftBackendFactory"

# In every process, whether or not Coda is selected.
FLAGS = Patch(f"{_ARGS}.add_cli_args", _AFTER, "The policies are a fixed list of choices.")
SETTINGS = Patch(f"{_ARGS}.from_cli_args", _AFTER, "Unknown flags are dropped.")
MODES = Patch(f"{_ARGS}.check_server_args", _AROUND, "Only stock policies may have priorities.")
PROCESS = Patch("runtime_context.publish", _AFTER, "A plugin is not told which process it is in.")
KEYWORDS = Patch("plugins.load_plugins", _AFTER, "Engine refuses unknown keywords.")

# In a scheduler that runs Coda.
POLICY = Patch(
    f"{_SCHEDULER}.init_schedule_{'policy' if _IS_OLD else 'planner'}",
    _AROUND,
    "There is no registry of policies, and even fcfs matches and ranks the queue.",
)
SERVING = Patch(f"{_SCHEDULER}.run_event_loop", _BEFORE, "Only a server may outlive a fault.")
QUEUED = Patch(f"{_SCHEDULER}._add_request_to_queue", _AFTER, "A retraction resets the ready time.")
CLOCK = Patch(f"{_RECEIVER}._broadcast_reqs_across_ranks", _AROUND, "Ranks' clocks differ.")
STEP = Patch(f"{_SCHEDULER}.get_next_batch_to_run", _AROUND, "Only the last batch is remembered.")
PASS = Patch(f"{_SCHEDULER}.get_new_batch_prefill", _AROUND, "One refusal shuts admission.")
ADDER = Patch(f"{_SCHEDULER}.get_prefill_adder_class", _AFTER, "The loop stops at a refusal.")
QUEUE_LIMIT = Patch(
    f"{_SCHEDULER}._abort_on_queued_limit", _AROUND, "It would refuse those being served."
)
FETCH = Patch(f"{_SCHEDULER}._prefetch_kvcache", _AROUND, "KV is fetched long before its use.")
FLUSH = Patch(f"{_SCHEDULER}.flush_cache", _AFTER, "Sessions would outlive their KV.")
STATUS = Patch(f"{_SCHEDULER}.get_internal_state", _AFTER, "Status needs a way to the HTTP server.")
CHANGE = Patch(f"{_SCHEDULER}.set_internal_state", _AROUND, "The settings are a closed set.")
WEIGHTS = Patch(
    f"{_UPDATER}.record_weight_version_after_update", _AFTER, "A store's keys ignore the weights."
)
WEIGHTS_SENT = Patch(f"{_UPDATER}.end_weight_update", _AFTER, "A direct transfer is not recorded.")
WEIGHTS_READ = WEIGHTS._replace(target=f"{_UPDATER}.update_weights_from_disk")
NAMESPACE = Patch(
    f"{_SCHEDULER}._record_kv_event_lora_name", _BEFORE, "KV events need the final namespace."
)
QUEUEING = Patch(f"{_SCHEDULER}._add_request_to_queue", _BEFORE, "Weights may change as it waits.")
FILE_STORE = Patch(
    "mem_cache.storage.file.lru_file_evictor.LRUFileEvictor.__init__", _AROUND, "It fills its disk."
)
FAST_FILE_STORE = FILE_STORE._replace(
    target="mem_cache.storage.fast_file.lru_file_evictor.LRUFileEvictor.__init__", needs_1_0=True
)
EVICTION = Patch(
    "mem_cache.common.evict_from_tree_cache", _AROUND, "A slow store stops a write_back server."
)
ENGINE_INFO = Patch("entrypoints.engine.Engine.get_server_info", _AFTER, "Engine has no routes.")
GRAPH_SIZES = Patch(
    f"{_GRAPHS}._attention_varies_at", _AFTER, "Each path would be captured at every size.", True
)

IDS_ONE = Patch(f"{_TOKENIZER}._send_one_request", _BEFORE, "No client id reaches a scheduler.")
IDS_BATCH = Patch(f"{_TOKENIZER}._send_batch_request", _BEFORE, "No client id reaches a scheduler.")
GENERATE = Patch(
    f"{_TOKENIZER}.generate_request", _AROUND, "Routes hide a refusal's status, and one the rid."
)
META = Patch(f"{_TOKENIZER}.update_request_meta_info", _AROUND, "Extra output is a list by token.")
TEMPLATE = Patch(f"{_CHAT}.__init__", _AFTER, "Nothing says that a template breaks the cache.")
MESSAGES = Patch(f"{_CHAT}._process_messages", _BEFORE, "A changing first line is kept.")
TOOLS = Patch(f"{_CHAT}._apply_jinja_template", _AROUND, "tool_choice=none drops the tools.")
HOISTING = Patch(
    "entrypoints.openai.serving_responses.OpenAIServingResponses._construct_input_messages",
    _AROUND,
    "A late developer message is moved to the top.",
)
DRAIN = Patch(f"{_TOKENIZER}.sigterm_watchdog", _AROUND, "A drain has no time limit.")

# For a pipeline, and for split servers.
RELAY = Patch(f"{_SCHEDULER}._pp_send_reqs_to_next_stage", _AROUND, "Stages' clocks differ.", True)
PREFILL_STEP = STEP._replace(target=_PREFILL_STEP, needs_1_0=True)
DECODE_STEP = STEP._replace(
    target=f"{_SCHEDULER}.get_next_disagg_decode_batch_to_run", needs_1_0=True
)
ANNOUNCE = Patch(_PREFILL_STEP, _AFTER, "A decode server is told of no wait.", True)
BOARD = Patch(
    "disaggregation.common.conn.CommonKVBootstrapServer._setup_routes",
    _AFTER,
    "A prefill server learns a decode server's address only once that has reserved memory.",
    True,
)
DECODE_QUEUES = Patch(
    f"{_SCHEDULER}.process_decode_queue", _BEFORE, "It has no prefill pass.", True
)
HANDSHAKES = Patch(
    f"{_PREALLOC}._update_handshake_waiters", _AFTER, "Whoever fits gets memory.", True
)
RESERVED = Patch(f"{_PREALLOC}.move_preallocated", _AFTER, "No batch marks a start.", True)

# For routing.
METHOD = Patch(
    f"{_CONTROLLER}.LoadBalanceMethod.from_str", _AROUND, "The methods are a closed set."
)
ROUTER = Patch(
    f"{_CONTROLLER}.DataParallelController.__init__", _AFTER, "No method sees the cache."
)
WATCH = Patch(f"{_CONTROLLER}.DataParallelController.__init__", _AFTER, "A dead worker hangs all.")
REPORTER = Patch(f"{_SCHEDULER}.__init__", _AFTER, "Load snapshots have no lengths or prefixes.")
SENT = Patch(f"{_SCHEDULER}.handle_generate_request", _BEFORE, "Images and keys are rewritten.")
REPORT = Patch(f"{_SCHEDULER}.get_next_batch_to_run", _BEFORE, "No event marks every end.")
LABEL = Patch(f"{_TOKENIZER}.generate_request", _BEFORE, "No header reaches a scheduler.")

# For --coda-record.
RECORDER = Patch(f"{_TOKENIZER}.__init__", _AFTER, "No other process sees all workers' requests.")
SEND_ONE = Patch(f"{_TOKENIZER}._send_one_request", _BEFORE, "Tokens are let go once sent.")
SEND_BATCH = Patch(f"{_TOKENIZER}._send_batch_request", _BEFORE, "Tokens are let go once sent.")
ENDINGS = Patch(f"{_TOKENIZER}._handle_batch_output", _AROUND, "A reply is let go as it ends.")

# For simulating and calibrating.
RECEIVE = Patch(f"{_RECEIVER}._pull_raw_reqs", _REPLACE, "There is no tokenizer to hear from.")
SEND = Patch(
    "managers.scheduler_components.output_sender.SenderWrapper.send_output",
    _REPLACE,
    "There is no detokenizer to write to.",
)
OVERRIDES = Patch(f"{_ARGS}.from_cli_args", _BEFORE, "A server's flags would blur the timings.")
ORDERS = Patch(f"{_SCHEDULER}.event_loop_normal", _AROUND, "The loop serves requests only.")
CAPTURED = Patch(
    f"{_GRAPHS}._init_capture_attn_metadata", _AFTER, "Only a graph has its size's metadata.", True
)

# On the CPU platform.
CORES = Patch(
    "utils.numa_utils.init_threads_binding", _REPLACE, "Each rank would need a NUMA node."
)
THREADS = Patch("distributed.bootstrap._init_cpu_threads_env", _REPLACE, "Arm calls sgl_kernel.")
UNPIN = Patch("mem_cache.pool_host.base.HostKVCache.__init__", _AFTER, "Pinning needs CUDA.")
DRAFT_EXTEND = Patch(f"{_DRAFTS}.create_draft_extend_backend", _REPLACE, "The table is closed.")
DRAFT_STEPS = Patch(f"{_DRAFTS}.create_decode_backend", _REPLACE, "The table is closed.")

ALL = [
    p for p in list(globals().values()) if isinstance(p, Patch) and not (p.needs_1_0 and _IS_OLD)
]

_installed: set[tuple[Patch, Callable[..., object]]] = set()


def install(functions: Mapping[Patch, Callable[..., object]]) -> None:
    for patch, function in functions.items():
        if (patch, function) in _installed:
            continue
        target = f"sglang.srt.{patch.target}"
        try:
            # Not `apply_hooks`: it swallows errors, and skips a target that another
            # plugin has already patched.
            HookRegistry._apply_target(target, [(patch.kind, function, _SOURCE)])
        except (ImportError, AttributeError) as error:
            raise incompatible(f"cannot hook {target} ({error})") from error
        _installed.add((patch, function))
