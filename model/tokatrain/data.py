"""Batches from mapped stores: a few gathers for each signal, and no Python for each window."""

import math
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokacore.codecs import Codec, Identity
from tokacore.encode import HALF_MAX
from tokacore.errors import UserError
from tokacore.layout import ABSENT, OWN, PARTIAL, Layout
from tokacore.store import Store
from tokacore.tasks import Role
from tokacore.windows import length
from tokatrain.coders import Coder, coder

Index = NDArray[np.int64]
Flags = NDArray[np.bool_]

BLOCK_VALUES = 1 << 22  # encoded at once


@dataclass(frozen=True)
class Inputs:
    tokens: list[Tensor]  # for each stream, (window, position, K) float16; anything at all where masked
    mask: Tensor  # (window, slot), True for a token
    longest: int  # the most tokens in any window, known here so that the model need not wait for the device


@dataclass(frozen=True)
class Target:
    """One output of a batch. Windows in which nothing of it was measured are in neither group."""

    whole: Tensor  # (n,) windows of the batch
    coefficients: Tensor  # (n, K)
    partial: Tensor  # (m,) windows of the batch
    values: Tensor  # (m, T, H, W), NaN where not measured


class Slices(NamedTuple):
    """Stretches of one signal's timelines."""

    shot: Index
    start: Index


class WindowSet:
    """One split of one task, as a model with the given `layout` sees it: perhaps fewer signals, or other codecs.

    Tables are copied to the device as they are first used, up to `resident_bytes`. `hidden` inputs and actuators read
    as unmeasured. With `baseline`, the windows are those that the CNN trains on, which have timelines and no tokens.
    """

    def __init__(
        self,
        cache: Path,
        path: str,
        device: torch.device,
        resident_bytes: int = 0,
        *,
        layout: Layout | None = None,
        hidden: Collection[str] = (),
        baseline: bool = False,
    ) -> None:
        self.store, self.device, self._hidden, self._baseline = Store(cache / path), device, hidden, baseline
        attributes = self.store.attributes
        self.stored = Layout.parse(attributes["layout"], self.store.path)
        self.layout = layout or self.stored
        self._tokens = {name: Store(cache / attributes["tokens"][name]) for name in self.layout.tokens}
        self._timelines = {name: Store(cache / attributes["timelines"][name]) for name in self.layout.signals}
        self._start = "baseline_start" if baseline else "start"
        self.shot = _shot_of_rows(self.store, self._start)  # of each window
        slots = {(role, name): range(at.start, at.stop) for role, name, at in self.stored.streams}
        self._slots = [slot for column in self.layout.task.given for slot in slots[column]]
        self._outputs = [self.stored.task.outputs.index(name) for name in self.layout.task.outputs]
        self._room = resident_bytes
        self._tables: dict[tuple[Path, str], NDArray[Any] | Tensor] = {}

    def __len__(self) -> int:
        return len(self.shot)

    @property
    def synthetic(self) -> bool:
        return bool(self.store.attributes["tally"].get("synthetic"))

    @property
    def absurd_targets(self) -> int:
        return sum(self._timelines[name].attributes["tally"].get("absurd", 0) for name in self.layout.targets)

    @cached_property
    def coders(self) -> list[Coder]:
        """Of the outputs."""
        return [coder(self.layout.targets[name], self.device) for name in self.layout.task.outputs]

    def inputs(self, windows: Index, keep: Flags | None = None) -> Inputs:
        """`keep` is (window, slot), False for a token to drop."""
        slots, shot = self.store["slots"][windows][:, self._slots], self.shot[windows, None]
        tokens = []
        for role, name, columns in self.layout.streams:
            if name in self._hidden:
                slots[:, columns] = ABSENT
            slot, shared, own = slots[:, columns], self._tokens[name], f"{role}.{name}"
            stream = self._take(shared, "tokens", shared.offsets("tokens")[shot] + slot, name)
            if (stray := slot <= OWN).any():
                rows = self.store.offsets(own)[shot] + OWN - slot
                stream[tuple(map(self.tensor, np.nonzero(stray)))] = self._take(self.store, own, rows[stray], name)
            tokens.append(stream)
        mask = slots != ABSENT if keep is None else (slots != ABSENT) & keep
        return Inputs(tokens, self.tensor(mask), int(mask.sum(axis=1).max()))

    def has_target(self, windows: Index) -> Flags:
        """(window, output)."""
        if self._baseline:
            return np.ones((len(windows), len(self._outputs)), bool)
        return np.asarray(self.store["targets"][windows][:, self._outputs] != ABSENT)

    def having(self, outputs: Collection[str]) -> Index:
        """The windows that have each of those outputs, as all test windows do."""
        columns = [self.layout.task.outputs.index(name) for name in outputs]
        return np.flatnonzero(self.has_target(np.arange(len(self)))[:, columns].all(axis=1))

    def targets(self, windows: Index, wanted: Flags | bool = True) -> list[Target]:
        """`wanted` is (window, output), False for a target to drop."""
        targets, table = [], np.where(wanted, self.store["targets"][windows][:, self._outputs], ABSENT)
        for name, row in zip(self.layout.task.outputs, table.T, strict=True):
            codec = self.layout.targets[name]
            if isinstance(codec, Identity) and codec != self.stored.targets[name]:  # the timeline is the target
                row = np.where(row == ABSENT, ABSENT, PARTIAL)
            whole, partial = np.flatnonzero(row >= 0), np.flatnonzero(row == PARTIAL)
            coefficients = torch.empty(0, codec.size, device=self.device)
            if len(whole):
                rows = self.store.offsets(f"output.{name}")[self.shot[windows[whole]]] + row[whole]
                coefficients = self._take(self.store, f"output.{name}", rows, name).float()
            values = self.values("output", name, windows[partial])
            targets.append(Target(self.tensor(whole), coefficients, self.tensor(partial), values))
        return targets

    def values(self, role: Role, name: str, windows: Index, last: int | None = None) -> Tensor:
        """(window, T, H, W) standardised float32 samples, or the `last` of them; NaN where unmeasured."""
        count = length(self.stored.task, role, self.stored.signals[name])
        shot, start = self.slices(role, name, windows)
        values = self.samples(name, Slices(shot, start + count - (last or count)), last or count)
        return values.fill_(torch.nan) if role != "output" and name in self._hidden else values

    def slices(self, role: Role, name: str, windows: Index) -> Slices:
        column = self.stored.task.columns.index((role, name))
        return Slices(self.shot[windows], self.store[self._start][windows, column])

    def chunks(self, name: str) -> Slices:
        """The chunks of a signal's token store."""
        return Slices(_shot_of_rows(self._tokens[name], "tokens"), self._tokens[name]["first_sample"])

    def samples(self, name: str, slices: Slices, count: int) -> Tensor:
        """(slice, count, H, W) float32, NaN where unmeasured or outside the shot."""
        store = self._timelines[name]
        if not len(slices.shot):  # a timeline that is never needed must not take room on the device
            return torch.empty(0, count, *self.layout.signals[name].shape, device=self.device)
        first, end = store.offsets("values")[slices.shot, None], store.offsets("values")[slices.shot + 1, None]
        rows = first + slices.start[:, None] + np.arange(count)
        values = self._take(store, "values", rows, name).float()
        if ((rows[:, :1] < first) | (rows[:, -1:] >= end)).any():
            values[self.tensor((rows < first) | (rows >= end))] = torch.nan
        return values

    def tensor(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def _take(self, store: Store, table: str, rows: Index, name: str) -> Tensor:
        """Rows that do not exist give arbitrary values, which callers mask."""
        if (store.path, table) not in self._tables:
            self._tables[store.path, table] = self._table(store, table, name)
        array = self._tables[store.path, table]
        if isinstance(array, Tensor):
            return array[self.tensor(rows.clip(0, len(array) - 1))]
        if not len(array):
            return self.tensor(np.zeros((*rows.shape, *array.shape[1:]), array.dtype))
        return self.tensor(array.take(rows, axis=0, mode="clip"))

    def _table(self, store: Store, table: str, name: str) -> NDArray[Any] | Tensor:
        array = store[table]
        if table.startswith("output."):
            if self.layout.targets[name] != self.stored.targets[name]:
                whole = np.flatnonzero(store["targets"][:, self.stored.task.outputs.index(name)] >= 0)
                array = self._encoded(name, self.layout.targets[name], self.slices("output", name, whole))
        elif table != "values" and self.layout.tokens[name] != self.stored.tokens[name]:
            starts = store["first_sample" if table == "tokens" else f"{table}.first_sample"]
            array = self._encoded(name, self.layout.tokens[name], Slices(_shot_of_rows(store, table), starts))
        if not 0 < array.nbytes <= self._room:
            return array
        self._room -= array.nbytes
        copy = torch.tensor(array[:1], device=self.device).new_empty(array.shape)
        block = max(1, (64 << 20) // array[0].nbytes)  # so that the host never holds a second copy of a large table
        for first in range(0, len(array), block):
            copy[first : first + block] = torch.tensor(array[first : first + block])
        return copy

    def _encoded(self, name: str, codec: Codec, slices: Slices) -> NDArray[np.float16]:
        """A table under another codec than the cache's, in a file that has no name and so outlives nothing."""
        count, block = len(slices.shot), max(1, BLOCK_VALUES // math.prod(codec.shape))
        if not count:
            return np.empty((0, codec.size), np.float16)
        encode = coder(codec, self.device).encode
        with tempfile.TemporaryFile() as file, torch.autocast(self.device.type, enabled=False):
            for first in range(0, count, block):
                some = Slices(*(column[first : first + block] for column in slices))
                tokens = encode(self.samples(name, some, codec.shape[2]).nan_to_num_(0))
                if not tokens.isfinite().all():
                    raise UserError(f"the codec {codec.kind} gave tokens of {name} that are not finite")
                file.write(tokens.clamp(-HALF_MAX, HALF_MAX).half().numpy(force=True).tobytes())
            file.flush()
            return np.asarray(np.memmap(file, np.float16, "r", shape=(count, codec.size)))


def _shot_of_rows(store: Store, table: str) -> Index:
    return np.repeat(np.arange(len(store["shot"])), np.diff(store.offsets(table)))
