"""Has SGLang build every tier of the cache for a launch command, in small and with no GPU."""

import shlex
import tempfile
from types import SimpleNamespace

# The sizes are cut to what a test machine has. No flag is taken out.
_SMALL = {"--hicache-size": "1", "--context-length": "4096"}
_SMALLER = "--max-total-tokens 16384 --max-running-requests 2 --max-mamba-cache-size 12"


def build_pools(deployment_and_command):
    """Returns SGLang's error, or None. It needs a process of its own."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            return _build(*deployment_and_command, folder)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _build(deployment, command, folder):
    import torch
    from sglang.srt.mem_cache import kv_cache_builder
    from sglang.srt.runtime_context import get_parallel, get_schedule

    from coda_sglang.engine.cpu import host_tier
    from coda_sglang.lab.simulate.engine import sizing

    words = shlex.split(command)[5:]
    small = _SMALL | {"--file-storage-path": folder}
    flags = [small.get(before, word) for before, word in zip(["", *words], words, strict=False)]
    deployment = deployment._replace(flags=(*flags, *_SMALLER.split()))
    sizing._pretend_to_have_the_gpu(deployment)
    args, model = sizing._resolve(deployment)
    configurator = sizing._configurator(args, model)
    object.__setattr__(configurator, "device", "cpu")
    host_tier.stand_in()
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=0, world_size=1)
    # It is the first rank, and hears from no other.
    groups = {
        f"{name}_group": SimpleNamespace(
            cpu_group=torch.distributed.group.WORLD,
            world_size=get_parallel().tp_size if name.endswith("tp") else 1,
            rank_in_group=0,
        )
        for name in ("world", "tp", "pp", "attn_tp", "attn_cp")
    }
    kv_cache_builder.get_dp_tp_group = lambda: groups["tp_group"]
    kv_cache_builder.get_resolved_model_impl = lambda _: None
    with get_parallel().override(**groups):
        pools = configurator.configure(pre_model_load_memory=deployment.free_bytes / 2**30)
        runner = SimpleNamespace(
            token_to_kv_pool=pools.token_to_kv_pool,
            model_config=model,
            mtp_draft_device_pools=(),
            mtp_draft_mamba_pools=(),
        )
        worker = SimpleNamespace(
            model_runner=runner,
            is_hybrid_swa=model.is_hybrid_swa,
            register_hicache_layer_transfer_counter=lambda _: None,
            sliding_window_size=model.sliding_window_size or model.attention_chunk_size,
            get_tokens_per_layer_info=lambda: (
                pools.full_max_total_num_tokens,
                pools.swa_max_total_num_tokens,
            ),
            get_memory_pool=lambda: (
                pools.req_to_token_pool,
                pools.token_to_kv_pool_allocator,
                pools.sampling_params_pool,
            ),
        )
        built = kv_cache_builder.build_kv_cache(
            server_args=args,
            model_config=model,
            tp_worker=worker,
            page_size=get_schedule().page_size,
            spec_algorithm=configurator.spec_algorithm,
            enable_metrics=False,
            enable_kv_cache_events=False,
            enable_hierarchical_cache=True,
        )
    assert built.tree_cache.cache_controller.mem_pool_host.size
