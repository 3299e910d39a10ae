"""Writes a file made from other files, without harming them or leaving half of it."""

import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from coda_sglang.bench.errors import BenchError
from coda_sglang.bench.results import check_writable


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    check_writable(path)
    for source in inputs:
        with suppress(OSError):  # An input that is missing is for its reader to report.
            if path.samefile(source):
                raise BenchError(f"cannot write {path}: it would overwrite the input {source}")


def write_output(path: Path, content: bytes) -> None:
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".coda-{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
