"""An unfinished build's work. A part holds one store's rows for a few shots, and is the unit of resuming.

`parts/<recipe>/<group>.safetensors` is a part, and `parts/<group>.json` lists the group's shots. Neither name depends
on the rest of the split, so the work survives a failed shot, and leaving that shot out.
"""

import json
import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_jsonable_python
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mastprep.dataset import Reader
from mastprep.plan import StorePlan
from mastprep.sources.base import Entry, FaultyShot, blame
from tokacore.encode import Rows
from tokacore.errors import UserError
from tokacore.files import atomic, scratch_path, write_text
from tokacore.records import fingerprint
from tokacore.store import is_complete, write_store

PARTS = "parts"
_SUFFIX = ".safetensors"


class Run(NamedTuple):
    """Consecutive shots of one part."""

    group: str
    first: int
    shots: list[int]


class Ledger:
    """Which parts there are. `keys` tell whether a shot is still what it was when it was encoded."""

    def __init__(self, cache: Path, keys: Mapping[int, str]) -> None:
        self._folder, self._keys = cache / PARTS, keys
        self._groups: dict[str, list[tuple[int, str]]] = {}
        for path in self._folder.glob("*.json"):
            with suppress(ValueError):  # a power cut can leave a file empty
                self._groups[path.stem] = json.loads(path.read_bytes())

    def places(self, store: StorePlan) -> dict[int, tuple[str, int]]:
        """The group and row of each shot that has been encoded for a store."""
        return {
            shot: (group, row)
            for group in self._of(store)
            for row, (shot, key) in enumerate(self._groups.get(group, ()))
            if self._keys.get(shot) == key
        }

    def runs(self, store: StorePlan, shots: Sequence[int]) -> list[Run]:
        places, runs = self.places(store), list[Run]()
        for shot in shots:
            if shot not in places:
                raise UserError(f"the work on shot {shot} is not in {self._folder}: do the workers share that folder?")
            group, row = places[shot]
            if not runs or (runs[-1].group, runs[-1].first + len(runs[-1].shots)) != (group, row):
                runs.append(Run(group, row, []))
            runs[-1].shots.append(shot)
        return runs

    def discard(self, store: StorePlan, shots: Collection[int]) -> None:
        """Once a store is complete. Parts with other shots belong to a larger build, which may yet be continued."""
        for group in self._of(store):
            if all(shot in shots for shot, _ in self._groups.get(group, ())):
                (self._folder / store.recipe / f"{group}{_SUFFIX}").unlink()

    def _of(self, store: StorePlan) -> list[str]:
        folder = self._folder / store.recipe
        names = sorted(os.listdir(folder)) if folder.exists() else []
        return [name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX)]


def sweep(cache: Path) -> None:
    """Delete what killed writers left, and the lists and folders of parts that are gone."""
    folder = cache / PARTS
    for scratch in [path for at in ("", "codecs/", f"{PARTS}/", f"{PARTS}/*/") for path in cache.glob(f"{at}.*.tmp")]:
        with suppress(FileNotFoundError):
            if scratch.is_dir():  # moved first, lest a worker that outlived its command publish half of it
                shutil.rmtree(scratch.rename(scratch_path(folder)))
            scratch.unlink()
    live = {path.stem for path in folder.glob(f"*/*{_SUFFIX}")}
    for path in folder.glob("*.json"):
        if path.stem not in live:
            path.unlink()
    for path in [*folder.glob("*/"), folder]:
        with suppress(OSError):  # not empty
            path.rmdir()


def write_parts(
    cache: Path, reader: Reader, group: list[tuple[Entry, str]], stores: list[StorePlan]
) -> tuple[int, list[FaultyShot]]:
    """Read each shot once, and write a part of every store. Returns the bytes read, and the shots that failed."""
    names = sorted({name for store in stores for name in store.signals})
    results: list[list[Rows]] = [[] for _ in stores]
    total, done, failures = 0, [], []
    for entry, key in group:
        try:
            shot, kind, size = reader.read(entry, names)
            with blame(entry.id):
                encoded = [store.rows(shot) for store in stores]
        except FaultyShot as error:
            failures.append(FaultyShot(*error.args))  # without the traceback, which holds the shot's data
            continue
        total += size
        done.append((entry.id, key))
        for own, rows in zip(encoded, results, strict=True):
            own.tally.update(kind)
            rows.append(own)
    if done:
        name = fingerprint(done)
        write_text(cache / PARTS / f"{name}.json", json.dumps(done))
        for store in stores:
            _write_part(cache / PARTS / store.recipe / f"{name}{_SUFFIX}", results.pop(0))
    return total, failures


def _write_part(path: Path, shots: list[Rows]) -> None:
    tables = {name: np.concatenate([shot.tables[name] for shot in shots]) for name in shots[0].tables}
    counts = np.array([[len(shot.tables[name]) for name in tables] for shot in shots], np.int64)
    about = json.dumps([list(tables), [+shot.tally for shot in shots]])
    with atomic(path) as scratch:
        scratch.write_bytes(save({**tables, "rows": counts}, {"about": about}))


def join_parts(cache: Path, store: StorePlan, runs: list[Run]) -> None:
    """Write a store aside and rename it, so that it is whole or absent even if Dask runs this twice at once."""
    attributes, tally = to_jsonable_python(store.attributes), Counter[str]()

    def pieces() -> Iterator[tuple[NDArray[np.int64], dict[str, NDArray[Any]]]]:
        for group, first, shots in runs:
            file, end = cache / PARTS / store.recipe / f"{group}{_SUFFIX}", first + len(shots)
            try:
                with safe_open(file, "np") as part:
                    (names, tallies), counts = json.loads(part.metadata()["about"]), part.get_tensor("rows")
                    bounds = zip(names, counts[:first].sum(axis=0), counts[:end].sum(axis=0), strict=True)
                    tables = {name: part.get_tensor(name)[start:stop] for name, start, stop in bounds}
            except SafetensorError:
                file.unlink()
                raise UserError(f"{file} was damaged, and is deleted: repeat the command") from None
            for counted in tallies[first:end]:
                tally.update(counted)
            yield counts[first:end], tables
        attributes["tally"] = dict(sorted(tally.items()))

    target, scratch = cache / store.path, scratch_path(cache / PARTS)
    try:
        write_store(scratch, [shot for run in runs for shot in run.shots], pieces(), attributes)
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch.rename(target)
    except OSError:
        if not is_complete(target):
            raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
