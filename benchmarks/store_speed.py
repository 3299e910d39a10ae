"""Times SGLang's two storage back ends for a local disk, with its own host pool and transfer code.

    python benchmarks/store_speed.py [--folder FOLDER]

One rank writes a prompt's KV and reads it back. The files are then in the operating system's
cache, so this is the most that the back end can do, whatever the disk. The baseline is one
sequential read of as many bytes.
"""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import typer

import coda_sglang.lab.simulate.preload  # noqa: F401  It sets SGLang up for a machine with no GPU.

PROMPT_TOKENS, BATCH_PAGES, ROUNDS = 8192, 128, 3
# One rank's layers, KV heads and bytes for each number.
MODELS = {"Qwen3-30B-A3B, 1 GPU": (48, 4, 2), "MiniMax-M2.7, 1 of 4 GPUs, FP8": (62, 2, 1)}


def controller_for(backend: str, shape: tuple[int, int, int], page: int, folder: str) -> Any:
    """As much of HiCache's controller as its transfer functions read."""
    import torch
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
    from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory

    layers, heads, width = shape
    dtype = torch.bfloat16 if width == 2 else torch.float8_e4m3fn
    device = MHATokenToKVPool(page, page, dtype, heads, 128, layers, "cpu", False)
    host = MHATokenToKVPoolHost(
        *(device.get_device_pool_infos()[0].buffer_info, PROMPT_TOKENS / page),
        *(0, page, "page_first", False),
        device_capacity_tokens=page,
        start_layer=0,
        end_layer=layers,
    )
    options = {"file_storage_path": folder}
    config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, True, "m", extra_config=options)
    store = StorageBackendFactory.create_backend(backend, config, host)
    store.register_mem_pool_host(host)
    return SimpleNamespace(storage_backend=store, storage_host_pool=host, page_size=page)


def gb_per_s(size_bytes: int, work: Callable[[], object]) -> float:
    began_s = time.perf_counter()
    work()
    return size_bytes / (time.perf_counter() - began_s) / 1e9


def rates(backend: str, shape: tuple[int, int, int], page: int, folder: str) -> list[float]:
    """Of writing, of reading, and of the baseline."""
    import torch
    from sglang.srt.managers.cache_controller import HiCacheController as Controller

    controller = controller_for(backend, shape, page, folder)
    write, read = Controller._page_set_zero_copy, Controller._page_get_zero_copy
    if backend == "file":
        write, read = Controller._generic_page_set, Controller._generic_page_get
    keys = [f"{number:064x}" for number in range(PROMPT_TOKENS // page)]
    batches = [
        (
            keys[at : at + BATCH_PAGES],
            torch.arange(PROMPT_TOKENS)[at * page :][: BATCH_PAGES * page],
        )
        for at in range(0, len(keys), BATCH_PAGES)
    ]
    size = PROMPT_TOKENS * controller.storage_host_pool.size_per_token
    fetch = SimpleNamespace(request_id="", is_terminated=lambda: False)

    def read_all() -> None:
        assert sum(read(controller, fetch, *batch) for batch in batches) == len(keys)

    written = gb_per_s(size, lambda: [write(controller, *batch) for batch in batches])
    plain, buffer = Path(folder, "plain"), bytearray(size)
    plain.write_bytes(buffer)
    with plain.open("rb", buffering=0) as file:
        return [
            written,
            max(gb_per_s(size, read_all) for _ in range(ROUNDS)),
            max(
                gb_per_s(size, lambda: os.preadv(file.fileno(), [buffer], 0)) for _ in range(ROUNDS)
            ),
        ]


def main(folder: Path | None = None) -> None:
    from coda_sglang.lab.simulate.engine.embedded import EmbeddedScheduler

    # SGLang's pools read the settings of a running scheduler.
    EmbeddedScheduler(lambda _: [], context_length=1024, max_total_tokens=1024)
    print("| Model | Back end | Page, tokens | Write, GB/s | Read, GB/s | Against one read |")
    print("|---|---|---|---|---|---|")
    for model, shape in MODELS.items():
        for backend, page in (("file", 1), ("file", 64), ("fast_file", 1), ("fast_file", 64)):
            with tempfile.TemporaryDirectory(dir=folder) as store:
                write, read, plain = rates(backend, shape, page, store)
            cells = (
                model,
                f"`{backend}`",
                page,
                f"{write:.1f}",
                f"{read:.1f}",
                f"{read / plain:.2f}",
            )
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
