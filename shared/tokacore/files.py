"""Reading users' text files, and writing files that are whole or absent."""

import json
import tomllib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tokacore.errors import UserError
from tokacore.terminal import note

CONFIGS = Path(str(resources.files("tokacore.configs")))
LOCK = ".lock"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None


def read_versioned(path: Path, newest: int, remedy: str) -> dict[str, Any]:
    """One of our own JSON files, unless a later release wrote it."""
    try:
        data = dict(json.loads(path.read_bytes()))
        version = int(data["format"])
    except (ValueError, TypeError, KeyError):
        raise UserError(f"{path} is damaged: {remedy}") from None
    if version > newest:
        raise UserError(f"{path} has format {version}: upgrade tokakit to read it")
    return data


def scratch_path(folder: Path) -> Path:
    """A name that no other writer has. A killed command leaves it behind, for the next to delete."""
    return folder / f".{uuid.uuid4().hex}.tmp"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch file that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_path(path.parent)
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write atomically, and leave a file alone if it already says this."""
    data = text.encode()
    if not path.exists() or path.read_bytes() != data:
        with atomic(path) as scratch:
            scratch.write_bytes(data)


@contextmanager
def exclusive(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Keep other commands from writing to `folder` meanwhile."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        if not wait:
            raise UserError(f"another command is writing to {folder}: run this one when it has finished") from None
        note(f"Waiting for another command that is writing to {folder}.")
        held = lock.acquire()
    with held:
        yield
