"""An SGLang plugin for the test servers: logs what is queued and prefilled, and injects faults."""

import errno
import json
import os
import sys
import threading
import time
from importlib.metadata import version
from pathlib import Path

DIRECTORY_VARIABLE = "CODA_TEST_PROBE_DIR"
SKEW_VARIABLE = "CODA_TEST_SKEW_CLOCKS"
DCP_VARIABLE = "CODA_TEST_ALLOW_DCP"

_true_time = time.monotonic


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    scheduler = "sglang.srt.managers.scheduler.Scheduler"
    HookRegistry.register(f"{scheduler}._add_request_to_queue", _log_queued, HookType.BEFORE)
    HookRegistry.register(f"{scheduler}.run_batch", _log_batch, HookType.BEFORE)
    HookRegistry.register(f"{scheduler}.run_event_loop", _skew_clocks, HookType.BEFORE)
    HookRegistry.register(f"{scheduler}.run_event_loop", _watch_coda, HookType.BEFORE)
    HookRegistry.register(f"{scheduler}.get_next_batch_to_run", _age_requests, HookType.BEFORE)
    HookRegistry.register(f"{scheduler}.process_batch_result", _stall, HookType.AFTER)
    manager = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
    HookRegistry.register(f"{manager}.__init__", _fill_disk, HookType.AFTER)
    controller = "sglang.srt.managers.data_parallel_controller.DataParallelController"
    HookRegistry.register(f"{controller}.event_loop", _watch_router, HookType.BEFORE)
    store = "sglang.srt.mem_cache.hicache_storage.HiCacheFile"
    HookRegistry.register(f"{store}.get", _hold_store, HookType.BEFORE)
    HookRegistry.register(f"{store}.batch_set", _slow_writes, HookType.BEFORE)
    if not version("sglang").startswith("0."):
        retries = "sglang.srt.mem_cache.storage_prefetch.StoragePrefetchRetries"
        HookRegistry.register(f"{retries}.poll_miss", _skip_retry, HookType.AROUND)
    if os.environ.get(DCP_VARIABLE):
        from sglang.srt.distributed import parallel_state

        # SGLang refuses --dcp-size on a CPU for want of kernels. Its scheduler needs none.
        parallel_state.is_cuda = lambda: (
            sys._getframe(1).f_code.co_name == "initialize_model_parallel"
        )


def _directory():
    return Path(os.environ[DIRECTORY_VARIABLE])


def _rank():
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    return parallel.pp_rank * parallel.tp_size + parallel.tp_rank


def _log(**event):
    with open(_directory() / f"rank{_rank()}.jsonl", "a") as file:
        file.write(json.dumps({"time": _true_time(), "pid": os.getpid(), **event}) + "\n")


def _log_queued(_scheduler, req, *_, **__):
    _log(queued=req.rid)


def _log_batch(_scheduler, batch, *_, **__):
    _log(stops_replies=batch.forward_mode.is_extend() and not batch.forward_mode.is_mixed())
    if batch.forward_mode.is_extend():
        _log(prefill=dict(zip((req.rid for req in batch.reqs), batch.extend_lens, strict=True)))


def _hold_store(*_, **__):
    while (_directory() / "hold-store").exists():
        (_directory() / "store-is-held").touch()
        time.sleep(0.02)


def _skip_retry(poll_miss, *args, **kwargs):
    """SGLang repeats a missed storage lookup, and others pass the request while that runs.

    That would make the start order depend on the step at which a test frees a slot.
    """
    if not (_directory() / "skip-retries").exists():
        poll_miss(*args, **kwargs)


def _slow_writes(*_, **__):
    if (_directory() / "slow-writes").exists():
        time.sleep(0.3)


def _age_requests(scheduler, *_, **__):
    """On SGLang's own clock, these have waited since the machine started."""
    for req in scheduler.waiting_queue:
        if req.rid.startswith("stale") and (_directory() / "age-requests").exists():
            req.time_stats.wait_queue_entry_time = 1e-6


def _stall(*_, **__):
    """As on a busy machine, a client answers a reply before the scheduler's next step."""
    if (_directory() / "stall-after-replies").exists():
        time.sleep(0.3)


def _fill_disk(*_, **__):
    """A full disk takes the first bytes of a write, and refuses the rest."""
    write = os.pwrite

    def write_if_room(file, data, offset):
        if not (_directory() / "disk-is-full").exists():
            return write(file, data, offset)
        if len(data) > 20:
            return write(file, data[:-20], offset)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.pwrite = write_if_room


def _breakable(function, name="break-decisions", rank=None):
    def call(*args, **kwargs):
        if (_directory() / name).exists() and (rank is None or rank == _rank()):
            raise ZeroDivisionError("injected")
        return function(*args, **kwargs)

    return call


def _skew_clocks(_scheduler):
    """The second rank's clocks start an hour ahead and run 50 times as fast."""
    if not os.environ.get(SKEW_VARIABLE) or _rank() == 0:
        return
    from coda_sglang.engine.scheduler.clock import CLOCK

    start = _true_time()

    def skewed():
        return start + 3600 + 50 * (_true_time() - start)

    time.monotonic = time.perf_counter = CLOCK.read_seconds = skewed


def _watch_coda(scheduler):
    """Lets a test move Coda's clock on, see which requests it matches, and break its decision."""
    if getattr(scheduler, "coda", None) is None:
        return
    from coda_sglang.engine.compat import Adder
    from coda_sglang.engine.scheduler.cache import CacheReader
    from coda_sglang.engine.scheduler.clock import CLOCK
    from coda_sglang.engine.scheduler.ledger import Ledger
    from coda_sglang.engine.scheduler.worker import Worker
    from coda_sglang.policy.admission.order import TieredAging

    clock, match = CLOCK, CacheReader.match
    read_seconds, skipped = clock.read_seconds, _directory() / "skipped-seconds"
    skipped.touch()
    clock.read_seconds = lambda: read_seconds() + skipped.stat().st_size

    def logged_match(cache, req):
        if req.rid.startswith("watched"):
            _log(matched=req.rid)
        return match(cache, req)

    add = Adder.add_one_req

    def logged_add(adder, req, *args, **kwargs):
        if req.rid.startswith("watched"):
            _log(asked=req.rid)
        return add(adder, req, *args, **kwargs)

    CacheReader.match, Adder.add_one_req = logged_match, logged_add
    TieredAging.order = _breakable(TieredAging.order)
    TieredAging.order = _breakable(TieredAging.order, "break-second-ranks-decisions", rank=1)
    Ledger.enqueue = _breakable(Ledger.enqueue, "break-second-ranks-ledger", rank=1)
    Worker.apply = _breakable(Worker.apply, "break-second-ranks-actions", rank=1)
    order = TieredAging.order

    def maybe_reversed(*args, **kwargs):
        is_reversed = (_directory() / "reverse-second-ranks-order").exists() and _rank() == 1
        return order(*args, **kwargs)[:: -1 if is_reversed else 1]

    TieredAging.order = maybe_reversed


def _watch_router(controller):
    """Keeps a file up to date with what Coda's router believes."""
    dispatcher = controller.dispatching
    dispatcher.router.route = _breakable(dispatcher.router.route)

    def publish():
        while True:
            with dispatcher._lock:
                router = dispatcher.router
                loads = [worker.load for _, worker in sorted(router.workers.items())]
                overloaded = [worker.is_overloaded for worker in router.workers.values()]
                view = {"loads": loads, "marks": len(router.index), "overloaded": overloaded}
            (_directory() / "router.new").write_text(json.dumps(view))
            (_directory() / "router.new").replace(_directory() / "router.json")
            time.sleep(0.05)

    threading.Thread(target=publish, daemon=True).start()
