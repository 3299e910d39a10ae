"""A fingerprint of a model's files, which is the same on every rank and under any parallelism."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import blake2b
from pathlib import Path

_WEIGHT_SUFFIXES = ".safetensors", ".bin", ".pt", ".gguf"
# A sample of 64 MB at even offsets is enough, since training changes nearly every block.
_BLOCKS, _BLOCK_BYTES = 16_384, 4_096


def fingerprint(path: Path) -> str | None:
    """`path` is a checkpoint's folder or its only file. Returns None if it holds no weights."""
    found = sorted(path.iterdir()) if path.is_dir() else [path]
    files = [file for file in found if file.suffix in _WEIGHT_SUFFIXES and os.access(file, os.R_OK)]
    if not files:
        return None
    step = max(_BLOCK_BYTES, sum(file.stat().st_size for file in files) // _BLOCKS)
    # The configuration has the position encoding, which is part of the KV.
    parts = [file.read_bytes() for file in found if file.name == "config.json"]
    with ThreadPoolExecutor() as threads:
        parts += threads.map(partial(_sample, step=step), files)
    return blake2b(b"".join(parts), digest_size=16).hexdigest()


def _sample(path: Path, step: int) -> bytes:
    digest = blake2b()
    with path.open("rb", buffering=0) as file:
        for offset in range(0, path.stat().st_size, step):
            digest.update(os.pread(file.fileno(), _BLOCK_BYTES, offset))
    return digest.digest()
