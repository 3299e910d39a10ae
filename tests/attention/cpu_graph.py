"""A CUDA graph's semantics on the CPU.

Capture records each operation with the very tensors and scalars that it was given. Replay runs
those operations again and no other Python, so whatever a plan keeps on the host goes stale, as it
would on a GPU.
"""

import functools
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

_capturing = []


def kernel(function):
    """Makes `function` one node of a graph, as a compiled kernel's launch is."""

    @functools.wraps(function)
    def launch(*args, **kwargs):
        if _capturing:
            _capturing[-1].nodes.append((function, args, kwargs, None))
            return None
        return function(*args, **kwargs)

    return launch


class CpuGraph(TorchDispatchMode):
    def __enter__(self):
        self.nodes = []
        self._triton = patch.object(GridExecutor, "__call__", kernel(GridExecutor.__call__))
        self._triton.start()
        _capturing.append(self)
        return super().__enter__()

    def __exit__(self, *error):
        _capturing.pop()
        self._triton.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        assert operation != torch.ops.aten._local_scalar_dense.default, "a sync during capture"
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.nodes.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        with _disable_current_modes(), torch.no_grad():
            for function, args, kwargs, recorded in self.nodes:
                fresh = function(*args, **kwargs)
                for old, new in zip(tree_leaves(recorded), tree_leaves(fresh), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        is_blank = "empty" in str(function) and old.is_floating_point()
                        old.fill_(torch.nan) if is_blank else old.copy_(new)
