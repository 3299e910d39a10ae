"""Implements calibration's `Rig` on one of SGLang's ranks."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import torch
from sglang.srt.managers.cache_controller import PrefetchOperation
from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE, HiCacheStorageExtraInfo
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_parallel

from coda_calibration.measurements import Deployment
from coda_calibration.rig import Prefills, Rig
from coda_sglang.engine.attention.selector import selector_of
from coda_sglang.engine.startup import deployment
from coda_sglang.lab.rig.attention import AttentionProbe, work_slots
from coda_sglang.lab.rig.driver import Driver, skip

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from torch import Tensor


_SPECULATION = "Coda's attention paths do not support speculative decoding"


class Operations(Rig):
    def __init__(self, driver: Driver, *, speculates: bool) -> None:
        """`speculates` says whether the server has a draft model. The rig runs without it."""
        self._driver, self._speculates = driver, speculates
        self._scheduler = driver.scheduler

    def describe(self) -> Deployment:
        selector = selector_of(self._scheduler)
        paths = [] if self._speculates else selector.supported
        return Deployment(
            binding=deployment.binding_of(self._scheduler),
            worker=deployment.worker_of(self._scheduler),
            paths=msgspec.convert(paths, list[Literal["cohort", "balanced"]]),
            why_no_paths=_SPECULATION if self._speculates else selector.reason_off,
            slots=work_slots(self._driver.runner) if paths else 1,
            unmeasured=self._unmeasured(),
        )

    def _unmeasured(self) -> list[str]:
        scheduler, has_host = self._scheduler, self._scheduler.enable_hierarchical_cache
        share = deployment.timed_share(scheduler)
        parts = {
            "drafting and verifying (the server learns its time per token as it runs)": (
                self._speculates
            ),
            "the encoders of images and other media": scheduler.model_config.is_multimodal,
            "LoRA adapters": scheduler.enable_lora,
            "the transfers of this kind of cache (estimated from its bytes)": (
                has_host and not share
            ),
            "the transfer of a request's state or window (taken to be as fast as the KV's)": (
                share and (scheduler.is_hybrid_ssm or scheduler.is_hybrid_swa)
            ),
            "attention groups with unequal batches": get_parallel().attn_dp_size > 1,
        }
        return [part for part, is_present in parts.items() if is_present]

    def prefill(self, new: int, prefix: int, runs: int) -> Prefills:
        driver, times, sizes = self._driver, list[float](), list[int]()

        def time_last_chunk(batch: ScheduleBatch, forward: Callable[[], object]) -> object:
            if self._scheduler.chunked_req is not None:
                return None
            ms, result = driver.timed(forward)
            times.append(ms)
            sizes[:] = int(batch.extend_lens[0]), int(batch.prefix_lens[0])
            return result

        cached = driver.tokens(prefix - prefix % self._scheduler.page_size)
        if cached:
            driver.run([cached + driver.tokens(1)], 1, skip)
        for _ in range(runs):
            driver.run([cached + driver.tokens(new)], 1, time_last_chunk)
        return Prefills(sizes[0], sizes[1], times)

    def decode(self, lengths: Sequence[int], runs: int) -> list[float]:
        times = []

        def time_step(_batch: ScheduleBatch, forward: Callable[[], object]) -> object:
            ms, result = self._driver.timed(forward)
            times.append(ms)
            return result

        self._decode_steps(lengths, runs, time_step)
        return times

    def attention(
        self, lengths: Sequence[int], cuts: Sequence[int], paths: Sequence[str], runs: int
    ) -> list[dict[str, list[float]]]:
        return self._probe(lengths, lambda probe: probe.time_paths(cuts, paths, runs))

    def disagreement(self, lengths: Sequence[int], cut: int) -> dict[str, float]:
        return dict(self._probe(lengths, lambda probe: [*probe.disagreement(cut).items()]))

    def restore(self, tokens: int, runs: int) -> list[float]:
        controller, times = self._scheduler.tree_cache.cache_controller, []
        with self._on_host(tokens) as host_slots:
            for _ in range(runs):
                device_slots = controller.load(host_slots)
                times.append(self._transfer_ms(controller.start_loading))
                controller.ack_load_queue.pop()
                self._allocator.free(device_slots)
        return times

    def load(self, tokens: int, runs: int) -> list[float]:
        controller, page = self._scheduler.tree_cache.cache_controller, self._scheduler.page_size
        # No prompt hashes to these keys, and the next calibration writes the same ones.
        name = f"coda calibrate {deployment.binding_of(self._scheduler)}"
        keys = [hashlib.sha256(f"{name} {n}".encode()).hexdigest() for n in range(tokens // page)]
        operation, extra = PrefetchOperation("calibrate", []), HiCacheStorageExtraInfo()
        with self._on_host(tokens) as slots:
            batches = [
                (keys[at : at + STORAGE_BATCH_SIZE], batch_slots, extra)
                for at, batch_slots in zip(
                    range(0, len(keys), STORAGE_BATCH_SIZE),
                    slots.split(STORAGE_BATCH_SIZE * page),
                    strict=True,
                )
            ]
            for batch in batches:
                controller.page_set_func(*batch)

            def read() -> None:
                pages = sum(controller.page_get_func(operation, *batch) for batch in batches)
                if pages != len(keys):
                    raise RuntimeError(f"the store returned {pages} of {len(keys)} pages written")

            return [self._transfer_ms(read) for _ in range(runs)]

    def _transfer_ms(self, transfer: Callable[[], object]) -> float:
        return self._driver.timed(transfer)[0] / deployment.timed_share(self._scheduler)

    @property
    def _allocator(self) -> Any:
        """The allocator of full-attention KV. Sliding-window KV has a separate one."""
        allocator = self._scheduler.tree_cache.cache_controller.mem_pool_device_allocator
        return getattr(allocator, "full_attn_allocator", allocator)

    @contextlib.contextmanager
    def _on_host(self, tokens: int) -> Iterator[Tensor]:
        controller = self._scheduler.tree_cache.cache_controller
        if self._allocator.available_size() < tokens:
            self._scheduler.flush_cache()
        device_slots = self._allocator.alloc(tokens)
        host_slots = controller.write(device_slots)
        controller.start_writing()
        controller.ack_write_queue.pop().finish_event.synchronize()
        self._allocator.free(device_slots)
        yield host_slots
        controller.mem_pool_host.free(host_slots)

    def _decode_steps(self, lengths: Sequence[int], steps: int, visit: Any) -> None:
        seen = []

        def on_decode(batch: ScheduleBatch, forward: Callable[[], object]) -> object:
            if not batch.forward_mode.is_decode():
                return None
            seen.append(batch.seq_lens_cpu.tolist())
            return visit(batch, forward)

        # A step's length counts the token that it adds.
        self._driver.run([self._driver.tokens(n - 1) for n in lengths], steps + 1, on_decode)
        if seen[:1] != [list(lengths)] or len(seen) != steps:
            raise RuntimeError(f"SGLang did not decode these {len(lengths)} requests as one batch")

    def _probe(self, lengths: Sequence[int], use: Callable[[Any], list[Any]]) -> list[Any]:
        answer = []

        @torch.no_grad()  # type: ignore[untyped-decorator]
        def visit(batch: ScheduleBatch, _forward: object) -> None:
            runner = self._driver.runner
            step = ForwardBatch.init_new(batch, runner, return_hidden_states_before_norm=False)
            answer.extend(use(AttentionProbe(runner, step, self._driver.timed)))

        self._decode_steps(lengths, 1, visit)
        return answer
