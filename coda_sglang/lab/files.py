"""Writes output files atomically, and never over an input."""

import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from coda_sglang.errors import CommandError


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raises for a path that cannot be written, so that a long run does not fail at its end."""
    try:
        if path.exists() and not path.is_file():
            raise CommandError(f"cannot write {path}: it is not a regular file")
        if path.exists() and not os.access(path, os.W_OK):
            raise CommandError(f"cannot write {path}: it is read-only")
        draft = _draft_path(path)
        draft.touch(exist_ok=False)
        draft.unlink()
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
    for source in inputs:
        with suppress(OSError):  # An input that is missing is for its reader to report.
            if path.samefile(source):
                raise CommandError(f"cannot write {path}: it would overwrite the input {source}")


def write_file(path: Path, content: bytes) -> None:
    """Replaces the file in one step, so that a reader or a crash never finds half of it."""
    check_writable(path)
    draft = _draft_path(path)
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(os.path.realpath(path))
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def set_aside(path: Path) -> Path:
    """Copies the file to the first free name like results.1.json, and returns that path."""
    for number in count(1):
        kept = path.with_name(f"{path.stem}.{number}{path.suffix}")
        if not os.path.lexists(kept):
            break
    write_file(kept, path.read_bytes())
    return kept


def replace_file(path: Path, content: bytes) -> Path | None:
    """Writes the file. If it had other content, returns the path of a copy of that content."""
    check_writable(path)
    kept = set_aside(path) if path.exists() and path.read_bytes() not in (content, b"") else None
    write_file(path, content)
    return kept


def _draft_path(path: Path) -> Path:
    return Path(os.path.realpath(path)).with_name(f".coda-{secrets.token_hex(4)}.tmp")
