"""Batches from mapped stores: a few gathers for each signal, and no Python for each window."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokacore.layout import ABSENT, OWN, PARTIAL, Layout
from tokacore.store import Store
from tokacore.tasks import Role
from tokacore.windows import length

Index = NDArray[np.int64]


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
    values: Tensor  # (m, T, H, W); anything at all where not measured
    measured: Tensor  # (m, T, H, W)


class WindowSet:
    """One split of one task. Tables are copied to the device as they are first used, up to `resident_bytes`."""

    def __init__(self, cache: Path, path: str, device: torch.device, resident_bytes: int = 0) -> None:
        self.store, self.device = Store(cache / path), device
        attributes = self.store.attributes
        self.layout = Layout.parse(attributes["layout"], self.store.path)
        self._tokens = {name: Store(cache / path) for name, path in attributes["tokens"].items()}
        self._timelines = {name: Store(cache / attributes["timelines"][name]) for name in self.layout.task.outputs}
        self.shot = np.repeat(np.arange(len(self.store["shot"])), np.diff(self.store.offsets("cut")))  # of each window
        self._room = resident_bytes
        self._resident: dict[tuple[Path, str], Tensor] = {}

    def __len__(self) -> int:
        return len(self.shot)

    @property
    def synthetic(self) -> bool:
        return bool(self.store.attributes["tally"].get("synthetic"))

    @property
    def absurd_targets(self) -> int:
        return sum(store.attributes["tally"].get("absurd", 0) for store in self._timelines.values())

    def inputs(self, windows: Index, keep: NDArray[np.bool_] | None = None) -> Inputs:
        """`keep` is (window, slot), False for a token to drop."""
        slots, shot = self.store["slots"][windows], self.shot[windows, None]
        tokens = []
        for role, name, columns in self.layout.streams:
            slot, shared, own = slots[:, columns], self._tokens[name], f"{role}.{name}"
            stream = self._take(shared, "tokens", shared.offsets("tokens")[shot] + slot)
            if (stray := slot <= OWN).any():
                rows = self.store.offsets(own)[shot] + OWN - slot
                stream[tuple(map(self._tensor, np.nonzero(stray)))] = self._take(self.store, own, rows[stray])
            tokens.append(stream)
        mask = slots != ABSENT if keep is None else (slots != ABSENT) & keep
        return Inputs(tokens, self._tensor(mask), int(mask.sum(axis=1).max()))

    def has_target(self, windows: Index) -> NDArray[np.bool_]:
        """(window, output)."""
        return np.asarray(self.store["targets"][windows] != ABSENT)

    def targets(self, windows: Index) -> list[Target]:
        targets = []
        for name, row in zip(self.layout.task.outputs, self.store["targets"][windows].T, strict=True):
            whole, partial, table = np.flatnonzero(row >= 0), np.flatnonzero(row == PARTIAL), f"output.{name}"
            rows = self.store.offsets(table)[self.shot[windows[whole]]] + row[whole]
            coefficients = self._take(self.store, table, rows).float()
            values = self.values("output", name, windows[partial])
            targets.append(Target(self._tensor(whole), coefficients, self._tensor(partial), values, ~values.isnan()))
        return targets

    def values(self, role: Role, name: str, windows: Index) -> Tensor:
        """(window, T, H, W) standardised float32 samples of an output signal, NaN where unmeasured."""
        task, store, shot = self.layout.task, self._timelines[name], self.shot[windows, None]
        first, end = store.offsets("values")[shot], store.offsets("values")[shot + 1]
        start = first + self.store["start"][windows, task.columns.index((role, name)), None]
        rows = start + np.arange(length(task, role, self.layout.signals[name]))
        values = self._take(store, "values", rows).float()
        if ((start < first) | (rows[:, -1:] >= end)).any():
            values.masked_fill_(self._tensor((rows < first) | (rows >= end))[..., None, None], torch.nan)
        return values

    def _take(self, store: Store, table: str, rows: Index) -> Tensor:
        """Rows that do not exist give arbitrary values, which callers mask."""
        array, key = store[table], (store.path, table)
        if not len(array) or not rows.size:
            return self._tensor(np.zeros((*rows.shape, *array.shape[1:]), array.dtype))
        if key not in self._resident and array.nbytes <= self._room:
            self._room -= array.nbytes
            self._resident[key] = self._copy(array)
        if key in self._resident:
            return self._resident[key][self._tensor(rows.clip(0, len(array) - 1))]
        return self._tensor(array.take(rows, axis=0, mode="clip"))

    def _copy(self, array: NDArray[np.floating]) -> Tensor:
        """In blocks, so that the host never holds a second copy of a large table."""
        copy = torch.tensor(array[:1], device=self.device).new_empty(array.shape)
        block = max(1, (64 << 20) // array[0].nbytes)
        for first in range(0, len(array), block):
            copy[first : first + block] = torch.tensor(array[first : first + block])
        return copy

    def _tensor(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)


def draw_dropout(layout: Layout, count: int, token: float, chunk: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    """(window, slot), False for input tokens dropped singly or with every other input at their position."""
    signals, positions = len(layout.task.inputs), layout.chunking.count(layout.task, "input")
    kept = (rng.random((count, signals, positions)) >= token) & (rng.random((count, 1, positions)) >= chunk)
    keep = np.ones((count, layout.slot_count), bool)
    keep[:, : signals * positions] = kept.reshape(count, -1)
    return keep
