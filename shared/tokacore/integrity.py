"""Checking stores against their checksums."""

import json
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tokacore.files import write_text
from tokacore.store import Damaged, Store
from tokacore.terminal import progress

LARGE_BYTES = 1 << 30  # less is read in a second, and so is checked every time


def with_sources(cache: Path, windows: Iterable[str]) -> list[str]:
    """Window stores, and the token and timeline stores that they name."""
    paths = set(windows)
    for attributes in [Store(cache / path).attributes for path in paths]:
        paths |= {*attributes["tokens"].values(), *attributes["timelines"].values()}
    return sorted(paths)


def damage(stores: Collection[Store], memo: Path | None = None) -> list[Damaged]:
    """The first fault of each store that has one.

    The file `memo` lists large stores that were found whole, which are read again only if a file has changed.
    """
    known: dict[str, list[int]] = {}
    if memo:
        with suppress(OSError, ValueError):
            known = json.loads(memo.read_bytes())
    faults: dict[Path, Damaged] = {}
    todo = []
    for store in stores:
        try:
            for table in store.attributes["checksums"]:
                file = store.file(table).resolve()
                status = file.stat()
                state = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
                if known.get(str(file)) != state:
                    known[str(file)] = state
                    todo.append((store, table, status.st_size))
        except Damaged as fault:
            faults[store.path] = fault

    total, pool = sum(size for *_, size in todo), ThreadPoolExecutor(8)
    try:
        checks = [(pool.submit(store.check, table), store, size) for store, table, size in todo]
        with progress("Checking stores", total, "B", unit_scale=True, delay=2, leave=False) as bar:
            for check, store, size in checks:
                try:
                    check.result()
                except Damaged as fault:
                    faults.setdefault(store.path, fault)
                bar.update(size)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if memo and total > LARGE_BYTES and not faults:
        write_text(memo, json.dumps(known))
    return list(faults.values())
