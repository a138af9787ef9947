"""The workers' jobs. A part holds one store's rows for a fixed group of shots, and is the unit of resuming."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_jsonable_python
from safetensors import safe_open
from safetensors.numpy import save

from mastprep.dataset import FaultyShot, Reader
from mastprep.plan import StorePlan
from mastprep.source import Entry
from tokacore.cache import Split
from tokacore.encode import Rows
from tokacore.files import atomic
from tokacore.store import is_complete, write_store


def groups(split: Split, entries: list[Entry]) -> list[list[Entry]]:
    """Groups small enough to hold in memory (a test shot is several times larger) and to keep workers busy."""
    size = min(4 if split == "test" else 16, 1 + len(entries) // 16)
    return [entries[i : i + size] for i in range(0, len(entries), size)]


def part_file(cache: Path, store: StorePlan, group: Sequence[Entry]) -> Path:
    return cache / "parts" / Path(store.path).stem / f"{group[0].id}-{group[-1].id}.safetensors"


@dataclass(frozen=True)
class Outcome:
    tally: Counter[str]
    failures: list[str]


def write_parts(cache: Path, reader: Reader, group: list[Entry], stores: list[StorePlan]) -> Outcome:
    """Read each shot once, and write the group's part of every store. One failed shot leaves them all unwritten."""
    names = sorted({name for store in stores for name in store.signals})
    results: list[list[Rows]] = [[] for _ in stores]
    outcome = Outcome(Counter(), [])
    for entry in group:
        try:
            shot, tally = reader.read(entry, names)
        except FaultyShot as error:
            outcome.failures.append(error.args[0])
            continue
        outcome.tally.update(tally)
        for store, rows in zip(stores, results, strict=True):
            rows.append(store.rows(shot))
    if not outcome.failures:
        for store, rows in zip(stores, results, strict=True):
            _write_part(part_file(cache, store, group), rows, outcome.tally["synthetic"])
    return outcome


def _write_part(path: Path, shots: list[Rows], synthetic: int) -> None:
    tables = {name: np.concatenate([shot.tables[name] for shot in shots]) for name in shots[0].tables}
    counts = np.array([[len(shot.tables[name]) for name in tables] for shot in shots], np.int64)
    tally = sum((shot.tally for shot in shots), Counter(synthetic=synthetic))
    with atomic(path) as scratch:
        scratch.write_bytes(save({**tables, "rows": counts}, {"about": json.dumps([list(tables), tally])}))


def join_parts(cache: Path, store: StorePlan, shots: list[list[Entry]]) -> None:
    """Join a store's parts in shot order, then delete them."""
    files = [part_file(cache, store, group) for group in shots]

    def pieces(table: str) -> Iterator[NDArray[Any]]:
        for file in files:
            with safe_open(file, "np") as part:
                yield part.get_tensor(table)

    if not is_complete(cache / store.path):  # Dask may run a task twice
        tally: Counter[str] = Counter()
        for file in files:
            with safe_open(file, "np") as part:
                tables, counts = json.loads(part.metadata()["about"])
            tally.update(counts)
        write_store(
            cache / store.path,
            [entry.id for group in shots for entry in group],
            np.concatenate(list(pieces("rows"))),
            {table: pieces(table) for table in tables},
            to_jsonable_python({**store.attributes, "tally": dict(sorted(tally.items()))}),
        )
    shutil.rmtree(files[0].parent, ignore_errors=True)
