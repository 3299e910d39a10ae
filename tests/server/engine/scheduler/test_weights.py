"""A store that outlives its servers, which serve different weights under one name."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from tests.support.server import ALL_TIERS, Server, cached_by_tier, tokens, wait_until

pytestmark = pytest.mark.slow


def test_stored_kv_is_shared_by_equal_weights_and_by_no_others(tmp_path, tiny_model):
    tuned, copy = (shutil.copytree(tiny_model, tmp_path / name) for name in ("tuned", "copy"))
    weights = load_file(tuned / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"] *= -1
    save_file(weights, tuned / "model.safetensors")
    prompt, store = tokens(641), tmp_path / "store"

    def serve(name, model):
        (directory := tmp_path / name).mkdir()
        flags = *ALL_TIERS, "--schedule-policy", "coda", "--served-model-name", "coder"
        environment = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(store)}
        return Server(directory, model, *flags, env=environment)

    with serve("first", tiny_model) as first, serve("second", tuned) as second:
        reply = first.ready().generate(prompt, 8)["output_ids"]
        first.flush()
        wait_until(lambda: len(list(store.rglob("*.bin"))) >= 640 // 16, "it is stored")

        other = second.ready().generate(prompt, 8)
        assert (cached_by_tier(other), other["output_ids"] == reply) == ({}, False)

        second.post("/update_weight_version", new_version="only a label")
        assert cached_by_tier(second.generate(prompt)) == {"device": 640}

        second.flush()
        second.post("/update_weights_from_disk", model_path=str(copy))
        same = second.generate(prompt, 8)
        assert (cached_by_tier(same), same["output_ids"]) == ({"storage": 640}, reply)
