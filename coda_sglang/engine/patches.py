"""Every change that Coda makes to SGLang, grouped by what SGLang would have to offer instead.

The comment above a patch is the failure that it answers. Its target is a path below `sglang.srt`,
with the parameters that Coda's hook takes; `...` means that the hook accepts any others too.
`coda check` compares these with the installed SGLang.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import sglang
from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

from coda_sglang.engine.versions import incompatible

BEFORE, AFTER, AROUND, REPLACE = HookType.BEFORE, HookType.AFTER, HookType.AROUND, HookType.REPLACE
_IS_OLD = sglang.__version__.startswith("0.")


class Patch(NamedTuple):
    signature: str
    # None where no hook will do, and Coda assigns to the target instead.
    kind: HookType | None
    needs_1_0: bool = False

    @property
    def target(self) -> str:
        return self.signature.partition("(")[0]


_ARGS = "server_args.ServerArgs"
_SCHEDULER = "managers.scheduler.Scheduler"
_PARTS = "managers.scheduler_components"
_RECEIVER = f"{_PARTS}.request_receiver.SchedulerRequestReceiver"
_UPDATER = f"{_PARTS}.weight_updater.SchedulerWeightUpdaterManager"
_CONTROLLER = "managers.data_parallel_controller.DataParallelController"
_TOKENIZER = "managers.tokenizer_manager.TokenizerManager"
_CHAT = "entrypoints.openai.serving_chat.OpenAIServingChat"
_RESPONSES = "entrypoints.openai.serving_responses.OpenAIServingResponses"
_GRAPHS = "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner"
_BOOTSTRAP = "disaggregation.common.conn.CommonKVBootstrapServer"
_PREALLOC = "disaggregation.decode.DecodePreallocQueue"
_EVICTOR = "lru_file_evictor.LRUFileEvictor.__init__(file_path, ...)"
_DRAFTS = "speculative.draft_utils.DraftBackendFactory"

# == Until a plugin can add server arguments, and is told of each process that starts.
# These are the only patches that run when Coda is not selected.
# The schedule policies are a fixed list of choices.
FLAGS = Patch(f"{_ARGS}.add_cli_args(parser)", AFTER)
# Flags that are not fields of ServerArgs are dropped.
SETTINGS = Patch(f"{_ARGS}.from_cli_args(args)", AFTER)
# Only the stock policies may be used with priorities.
MODES = Patch(f"{_ARGS}.check_server_args()", AROUND)
# A plugin is not told whether it runs in a scheduler, a tokenizer or a controller.
PROCESS = Patch("runtime_context.publish(server_args, role, ...)", AFTER)
# Engine refuses unknown keywords. startup/arguments.py wraps the class once plugins are loaded.
KEYWORDS = Patch("plugins.load_plugins()", AFTER)
ENGINE_ARGUMENTS = Patch("entrypoints.engine.Engine.server_args_class", None)

# == Until a plugin can register a policy that picks each prefill batch and sees each request.
# There is no registry of policies, and even fcfs matches and sorts the whole queue.
POLICY = Patch(f"{_SCHEDULER}.init_schedule_{'policy' if _IS_OLD else 'planner'}()", AROUND)
# Nothing says when start-up has ended, after which a fault must not stop the server.
SERVING = Patch(f"{_SCHEDULER}.run_event_loop()", BEFORE)
# A retraction resets a request's arrival time.
QUEUED = Patch(f"{_SCHEDULER}._add_request_to_queue(req, ...)", AFTER)
# A policy cannot time the steps, since only the last batch is kept.
STEP = Patch(f"{_SCHEDULER}.get_next_batch_to_run(...)", AROUND)
# After one request does not fit, admission stays shut until a running request ends.
PASS = Patch(f"{_SCHEDULER}.get_new_batch_prefill(running_batch)", AROUND)
# The admission loop stops at the first request that does not fit.
ADDER = Patch(f"{_SCHEDULER}.get_prefill_adder_class()", AFTER)
# A full queue refuses the next request of a task that is under way.
QUEUE_LIMIT = Patch(f"{_SCHEDULER}._abort_on_queued_limit(recv_req)", AROUND)
# KV is fetched from storage on arrival, and can be evicted again before the request starts.
FETCH = Patch(f"{_SCHEDULER}._prefetch_kvcache(req, ...)", AROUND)
# Coda's sessions would outlive their KV.
FLUSH = Patch(f"{_SCHEDULER}.flush_cache(...)", AFTER)

# == Until the ranks of a scheduler share a clock. With their own they would decide differently.
CLOCK = Patch(f"{_RECEIVER}._broadcast_reqs_across_ranks(recv_reqs, local_reqs)", AROUND)
RELAY = Patch(f"{_SCHEDULER}._pp_send_reqs_to_next_stage(recv_reqs)", AROUND, True)

# == Until a plugin can add routes, middleware, and messages to and from the scheduler.
# A scheduler's state and its live settings are closed sets.
STATUS = Patch(f"{_SCHEDULER}.get_internal_state(recv_req)", AFTER)
CHANGE = Patch(f"{_SCHEDULER}.set_internal_state(recv_req)", AROUND)
# Engine has no routes, so its server info carries Coda's status, and it is given two methods.
ENGINE_INFO = Patch("entrypoints.engine.Engine.get_server_info()", AFTER)
ENGINE_METHODS = Patch("entrypoints.engine.Engine", None)
# The app refuses new middleware once it runs. frontend/routes.py wraps its router's stack.
MIDDLEWARE = Patch("entrypoints.http_server.app.router.middleware_stack", None)
# Dynamo serves only methods of this class, which dynamo.py adds. It also exports only metrics that
# start with `sglang:`, so dynamo.py wraps its publisher until it takes other prefixes.
DYNAMO_ROUTES = Patch(_TOKENIZER, None)

# == Until a plugin can read each request in the tokenizer manager, and attach data to it.
# No session id, user id or header reaches a scheduler. --coda-record reads prompts here too.
SEND_ONE = Patch(f"{_TOKENIZER}._send_one_request(tokenized_obj)", BEFORE)
SEND_BATCH = Patch(f"{_TOKENIZER}._send_batch_request(tokenized_objs)", BEFORE)
LABEL = Patch(f"{_TOKENIZER}.generate_request(obj, request)", BEFORE)
# The routes hide a refusal's HTTP status, and one of them hides the request's id.
GENERATE = Patch(f"{_TOKENIZER}.generate_request(obj, ...)", AROUND)
# A scheduler's extra output must be a list with an item for each token.
META = Patch(
    f"{_TOKENIZER}.update_request_meta_info(meta_info, state, customized_info, index, ...)", AROUND
)
# For --coda-record. Only this process sees every request, and it frees tokens as soon as it can.
RECORDER = Patch(f"{_TOKENIZER}.__init__(...)", AFTER)
ENDINGS = Patch(f"{_TOKENIZER}._handle_batch_output(recv_obj)", AROUND)

# == Until a drain can have a time limit.
DRAIN = Patch(f"{_TOKENIZER}.sigterm_watchdog()", AROUND)

# == Until the chat routes can keep the start of a prompt stable, and warn where they cannot.
# Nothing says that a chat template rewrites earlier messages.
TEMPLATE = Patch(f"{_CHAT}.__init__(...)", AFTER)
# Claude Code's billing line changes with each request, and is kept at the top of the prompt.
MESSAGES = Patch(f"{_CHAT}._process_messages(request, ...)", BEFORE)
# tool_choice=none takes the tools out of the prompt.
TOOLS = Patch(f"{_CHAT}._apply_jinja_template(request, tools, ...)", AROUND)
# A late developer message is moved to the top of the prompt.
HOISTING = Patch(f"{_RESPONSES}._construct_input_messages(...)", AROUND)

# == Until a store's keys name the weights. Stored KV of other weights gives wrong replies.
WEIGHTS = Patch(f"{_UPDATER}.record_weight_version_after_update(...)", AFTER)
WEIGHTS_SENT = Patch(f"{_UPDATER}.end_weight_update(...)", AFTER)
WEIGHTS_READ = Patch(f"{_UPDATER}.update_weights_from_disk(recv_req)", AFTER)
# A request's key must be final before its KV events, and again after a wait in the queue.
NAMESPACE = Patch(f"{_SCHEDULER}._record_kv_event_lora_name(req, ...)", BEFORE)
QUEUEING = Patch(f"{_SCHEDULER}._add_request_to_queue(req, ...)", BEFORE)

# == Until a file store leaves some of its disk free by default.
FILE_STORE = Patch(f"mem_cache.storage.file.{_EVICTOR}", AROUND)
FAST_FILE_STORE = Patch(f"mem_cache.storage.fast_file.{_EVICTOR}", AROUND, True)

# == Until eviction under write_back waits for a slow store. Without this, it stops the server.
EVICTION = Patch("mem_cache.common.evict_from_tree_cache(tree_cache, num_tokens)", AROUND)

# == Until a plugin can extend an attention back end, and choose the graphs that it captures.
# SGLang treats back ends by name, so attention/registry.py replaces three factories in this table.
BACKENDS = Patch("layers.attention.attention_registry.ATTENTION_BACKENDS", None)
# Each attention path would be captured at every batch size.
GRAPH_SIZES = Patch(f"{_GRAPHS}._attention_varies_at(bs)", AFTER, True)

# == Until a prefill server's policy can tell the decode server when to reserve memory.
# Each side has a loop of its own.
PREFILL_STEP = Patch(f"{_SCHEDULER}.get_next_disagg_prefill_batch_to_run(...)", AROUND, True)
DECODE_STEP = Patch(f"{_SCHEDULER}.get_next_disagg_decode_batch_to_run(...)", AROUND, True)
# A decode server is not told that a request is parked.
ANNOUNCE = PREFILL_STEP._replace(kind=AFTER)
# A prefill server learns the decode server's address only after that has reserved memory.
BOARD = Patch(f"{_BOOTSTRAP}._setup_routes()", AFTER, True)
# A decode server has no prefill pass, gives memory to whatever fits, and reports no start.
DECODE_QUEUES = Patch(f"{_SCHEDULER}.process_decode_queue(...)", BEFORE, True)
HANDSHAKES = Patch(f"{_PREALLOC}._update_handshake_waiters(...)", AFTER, True)
RESERVED = Patch(f"{_PREALLOC}.move_preallocated(...)", AFTER, True)

# == Until a plugin can register a load-balance method, and add to each worker's load report.
# The methods are a closed set, and none of them sees the cache.
METHOD = Patch("managers.data_parallel_controller.LoadBalanceMethod.from_str(...)", AROUND)
ROUTER = Patch(f"{_CONTROLLER}.__init__(server_args, port_args, ...)", AFTER)
# Load reports have no context lengths or prefixes, and no event marks the end of every request.
REPORTER = Patch(f"{_SCHEDULER}.__init__(server_args, port_args, ...)", AFTER)
REPORT = Patch(f"{_SCHEDULER}.get_next_batch_to_run(...)", BEFORE)
# The scheduler rewrites a prompt's image tokens and keys, so they differ from the router's.
SENT = Patch(f"{_SCHEDULER}.handle_generate_request(recv_req, ...)", BEFORE)

# == Until the controller notices a dead worker. Without this, one hangs the whole server.
WATCH = Patch(f"{_CONTROLLER}.__init__(...)", AFTER)

# == Until SGLang can serve on a CPU without its compiled kernels. These run on Coda's CPU platform
# only, and cpu/ also assigns a PyTorch stand-in for each kernel that a mode calls.
# Each rank would need a NUMA node, and on Arm the threads are set up by sgl_kernel.
CORES = Patch("utils.numa_utils.init_threads_binding(numa_index, world_size)", REPLACE)
THREADS = Patch("distributed.bootstrap._init_cpu_threads_env(...)", REPLACE)
# Pinning host memory needs CUDA.
UNPIN = Patch("mem_cache.pool_host.base.HostKVCache.__init__(...)", AFTER)
# A draft model's back ends are a closed table.
DRAFT_EXTEND = Patch(f"{_DRAFTS}.create_draft_extend_backend()", REPLACE)
DRAFT_STEPS = Patch(f"{_DRAFTS}.create_decode_backend()", REPLACE)

ALL = [
    p for p in list(globals().values()) if isinstance(p, Patch) and not (p.needs_1_0 and _IS_OLD)
]

_SOURCE = HookSource(plugin_name="coda", dist_name="coda-sglang")
_installed: set[tuple[Patch, Callable[..., object]]] = set()


def install(functions: Mapping[Patch, Callable[..., object]]) -> None:
    for patch, function in functions.items():
        if (patch, function) in _installed:
            continue
        target = f"sglang.srt.{patch.target}"
        try:
            # `apply_hooks` would only log an error, and skip a target that another plugin patched.
            HookRegistry._apply_target(target, [(patch.kind, function, _SOURCE)])
        except (ImportError, AttributeError) as error:
            raise incompatible(f"cannot hook {target} ({error})") from error
        _installed.add((patch, function))
