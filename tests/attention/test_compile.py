"""The kernels compile for A100 and H100 with no GPU present, and fit the launch they assume."""

import re
import subprocess

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from coda_kernels import balanced

pytestmark = pytest.mark.slow

SHARED_BYTES_PER_SM = {80: 164 * 1024, 90: 228 * 1024}
TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.int32: "i32"}


class Compiler:
    """In a kernel's place, compiles it for the arguments that it is launched with."""

    def __init__(self, function, capability):
        self.function, self.capability = function, capability

    def __getitem__(self, _grid):
        return self.compile

    def compile(self, *args, num_warps=4, num_stages=3, **constants):
        signature, hints = dict.fromkeys(self.function.arg_names, "constexpr"), {}
        for index, (parameter, value) in enumerate(zip(self.function.params, args, strict=False)):
            if isinstance(value, torch.Tensor):
                signature[parameter.name], number = "*" + TYPES[value.dtype], value.data_ptr()
            else:
                signature[parameter.name], number = "i32" if type(value) is int else "fp32", value
            # The same alignment hints as a launch gives.
            if number % 16 == 0 and not parameter.do_not_specialize:
                hints[(index,)] = [["tt.divisibility", 16]]
        self.compiled = triton.compile(
            ASTSource(self.function, signature, constants, hints),
            GPUTarget("cuda", self.capability, 32),
            {"num_warps": num_warps, "num_stages": num_stages},
        )

    def usage(self, directory):
        cubin = directory / "kernel.cubin"
        cubin.write_bytes(self.compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        return {name: int(n) for name, n in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "size", "group"),
    [
        (torch.bfloat16, 128, 8),
        (torch.float16, 128, balanced.MAX_GROUP),
        (torch.bfloat16, 64, 1),
        (torch.float16, 64, 8),
    ],
)
def test_no_spills_and_every_program_is_resident(
    monkeypatch, tmp_path, capability, dtype, size, group
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    attend, merge = (
        Compiler(f, capability) for f in (balanced.attend_slices, balanced.merge_pieces)
    )
    monkeypatch.setattr(balanced, "attend_slices", attend)
    monkeypatch.setattr(balanced, "merge_pieces", merge)
    query, cache = (
        torch.empty(2, 4 * group, size, dtype=dtype),
        torch.empty(8, 4, size, dtype=dtype),
    )
    offsets = torch.zeros(3, dtype=torch.int32)

    balanced.balanced_decode(query, cache, cache, offsets, offsets, 0.1)

    for kernel in (attend, merge):
        assert kernel.usage(tmp_path).items() >= {"STACK": 0, "LOCAL": 0}.items()
    tuning, shared = balanced.Tuning(), attend.compiled.metadata.shared
    registers = attend.usage(tmp_path)["REG"] * 32 * tuning.num_warps
    assert tuning.programs_per_sm * registers <= 65_536
    assert tuning.programs_per_sm * (shared + 1024) <= SHARED_BYTES_PER_SM[capability]
    # Room for two tiles each of K and V: the next is read while this one is used.
    assert shared >= 4 * tuning.tile_tokens * size * dtype.itemsize
