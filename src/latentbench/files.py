"""Writing files so that a crash, a full disk or a second run never leaves half of one."""

import contextlib
import hashlib
import importlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock
import platformdirs

from latentbench.errors import UsageError


def cache_folder() -> Path:
    return platformdirs.user_cache_path("latentbench")


def package_folder(package: str) -> Path:
    return Path(str(importlib.import_module(package).__file__)).parent


def safe_name(name: str) -> str:
    """A file name for any text, distinct for distinct texts even where case is ignored."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_+-]{0,79}", name):
        return name
    readable = re.sub(r"[^a-z0-9_=+-]+", "-", name.lower()).strip("-")[:60]
    return f"{readable}~{hashlib.sha256(name.encode()).hexdigest()[:10]}"


@contextlib.contextmanager
def writing(place: Path) -> Iterator[None]:
    """Turn a full disk or a read-only folder into a message."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot write {place}: {error.strerror or error}. Finished records are kept: "
            "make room or choose another folder, and run the same command again"
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def check_writable(folder: Path) -> None:
    """Fail now, rather than after the first fit."""
    probe = folder / f".{uuid.uuid4().hex}.partial"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder whose files must be written together."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".lock"):
            yield
