"""Batches from mapped stores: a few gathers for each signal, and no Python for each window."""

import copy
import math
import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokacore.codecs import Codec, Identity
from tokacore.errors import UserError
from tokacore.halves import HALF_MAX
from tokacore.layout import ABSENT, OWN, PARTIAL, Layout
from tokacore.prepare import Floats
from tokacore.store import Store
from tokacore.tasks import Role
from tokacore.windows import length
from tokatrain.blind import Blind
from tokatrain.clocks import Clocks
from tokatrain.coders import Coder, coder
from tokatrain.tables import Numbers, sent, stretches, table_on, take, within

Index = NDArray[np.int64]
Flags = NDArray[np.bool_]

BLOCK_VALUES = 1 << 22  # encoded at once


@dataclass(frozen=True)
class Inputs:
    tokens: list[Tensor]  # for each stream, (window, position, K) float16; anything at all where masked
    mask: Tensor  # (window, slot), True for a token


@dataclass(frozen=True)
class Target:
    """One output of a batch."""

    whole: Tensor  # (window,), True where all of it was measured
    coefficients: Tensor  # (window, K) float16; finite but arbitrary where it is not whole
    partial: Tensor | None = None  # (m,) windows of the batch, among them all in which it has gaps
    values: Tensor | None = None  # (m, T, H, W), NaN where not measured and in those other windows


class Slices(NamedTuple):
    """Stretches of one signal's timelines."""

    shot: Numbers
    start: Numbers


class WindowSet:
    """One split of one task, as a model with the given `layout` sees it: perhaps fewer signals, or other codecs.

    If its tables fit in `room` bytes they are `resident`: each is copied to the device when first used. A batch's
    shapes then follow from its size alone, and reading it never waits for the device, as a CUDA graph requires.

    A `raw` model reads timelines in place of tokens. With `baseline`, the windows are those that the CNN trains on.
    """

    def __init__(
        self,
        cache: Path | Mapping[str, Store],
        path: str,
        device: torch.device,
        room: int = 0,
        *,
        layout: Layout | None = None,
        raw: bool = False,
        baseline: bool = False,
    ) -> None:
        def opened(path: str) -> Store:
            return Store(cache / path) if isinstance(cache, Path) else cache[path]

        self.store, self.device, self.blind, self._baseline = opened(path), device, Blind(), baseline
        attributes = self.store.attributes
        self.stored = Layout.parse(attributes["layout"], self.store.path)
        self.layout = layout or self.stored
        self._tokens = {name: opened(attributes["tokens"][name]) for name in self.layout.tokens}
        self._timelines = {name: opened(attributes["timelines"][name]) for name in self.layout.signals}
        self._start = "baseline_start" if baseline else "start"
        self.shot = _shot_of_rows(self.store, self._start)  # of each window
        self._streams = self.layout.streams
        self._outputs = [self.stored.task.outputs.index(name) for name in self.layout.task.outputs]
        self._tables: dict[object, Tensor] = {}
        self._blinded: dict[object, Tensor] = {}  # tokens that lack channels
        needed = self._bytes(raw or baseline) if room else math.inf
        self.resident = int(needed) if needed <= room else 0  # bytes
        self.home = device if self.resident else torch.device("cpu")  # of the tables

    def __len__(self) -> int:
        return len(self.shot)

    def without(self, blind: Blind) -> Self:
        """The same windows and tables, in which those inputs and actuators read as unmeasured."""
        view = copy.copy(self)
        view.blind, view._blinded = blind.within(self.layout), {}
        vars(view).pop("_slot_facts", None)
        return view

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

    def inputs(self, windows: Numbers, keep: Numbers | None = None) -> Inputs:
        """`keep` is (window, slot), False for a token to drop."""
        if self.blind.tokens:
            keep = self.blind.kept(np.asarray(windows), self.layout.slot_count)
        windows, shot = self._locate(windows)
        slots = self._table(self.store, "slots").index_select(0, windows).index_select(1, self._slot_facts[0])
        rows = self._token_offsets.index_select(0, shot).index_select(1, self._slot_facts[1]) + slots
        tokens = []
        for role, name, columns in self._streams:
            stream, own = take(self._table(self._tokens[name], "tokens", name), rows[:, columns]), f"{role}.{name}"
            if self.store.offsets(own)[-1] and (at := self._among((slots[:, columns] <= OWN).any(dim=1))) is not None:
                slot, first = slots[at, columns], self._offsets(self.store, own)[shot[at], None]
                strays = take(self._table(self.store, own, name), first + OWN - slot)
                stream[at] = torch.where(slot[..., None] <= OWN, strays, stream[at])
            tokens.append(self.tensor(stream))
        mask = (slots != ABSENT) & (self._slot_facts[2] > 0)
        return Inputs(tokens, self.tensor(mask if keep is None else mask & self.index(keep)))

    def has_target(self, windows: Index) -> Flags:
        """(window, output)."""
        if self._baseline:
            return np.ones((len(windows), len(self._outputs)), bool)
        return np.asarray(self.store["targets"][windows][:, self._outputs] != ABSENT)

    def having(self, outputs: Collection[str]) -> Index:
        """The windows that have each of those outputs, as all test windows do."""
        columns = [self.layout.task.outputs.index(name) for name in outputs]
        return np.flatnonzero(self.has_target(np.arange(len(self)))[:, columns].all(axis=1))

    def targets(self, windows: Numbers, wanted: Numbers | None = None) -> list[Target]:
        """`wanted` is (window, output), False for a target to drop."""
        windows, shot = self._locate(windows)
        kinds = self._kept("targets", self._target_kinds).index_select(0, windows)
        kinds = kinds if wanted is None else torch.where(self.index(wanted), kinds, ABSENT)
        rows, gaps = self._target_offsets.index_select(0, shot) + kinds, kinds == PARTIAL
        any_gaps = self._ever_gaps if self.resident else gaps.any(dim=0).tolist()
        targets = []
        for column, (name, whole, row) in enumerate(
            zip(self.layout.task.outputs, self.tensor(kinds >= 0).T, rows.T, strict=True)
        ):
            coefficients = self.tensor(take(self._table(self.store, f"output.{name}", name), row))
            if not any_gaps[column] or (at := self._among(gaps[:, column])) is None:
                targets.append(Target(whole, coefficients))
                continue
            shot_of, start = self.slices("output", name, windows[at])
            nowhere = torch.iinfo(torch.int32).min  # outside every shot, and so unmeasured
            slices = Slices(shot_of, torch.where(gaps[at, column], self.index(start), nowhere))
            values = self.samples(name, slices, self.layout.targets[name].shape[2])
            targets.append(Target(whole, coefficients, self.tensor(at), values))
        return targets

    def values(self, role: Role, name: str, windows: Numbers, last: int | None = None) -> Tensor:
        """(window, T, H, W) standardised float32 samples, or the `last` of them; NaN where unmeasured."""
        count = length(self.stored.task, role, self.stored.signals[name])
        shot, start = self.slices(role, name, windows)
        values = self.samples(name, Slices(shot, start + count - (last or count)), last or count)
        return values if role == "output" else self._shown(name, values)

    def times(self, name: str, windows: Index) -> Floats:
        """(window, T) seconds of an output's samples."""
        signal, start = self.stored.signals[name], self.index(self.slices("output", name, windows).start)
        samples = start.numpy(force=True)[:, None] + np.arange(length(self.stored.task, "output", signal))
        return np.asarray(self._timelines[name]["first_time"][self.shot[windows], None] + signal.dt * samples)

    def slices(self, role: Role, name: str, windows: Numbers) -> Slices:
        windows, shot = self._locate(windows)
        return Slices(shot, self._table(self.store, self._start)[windows, self.stored.task.columns.index((role, name))])

    def chunks(self, name: str) -> Slices:
        """The chunks of a signal's token store."""
        return _chunks(self._tokens[name], "tokens")

    def samples(self, name: str, slices: Slices, count: int) -> Tensor:
        """(slice, count, H, W) float32, NaN where unmeasured or outside the shot."""
        (table, *bounds), every = self._bounds(name, slices), torch.arange(count, device=self.home)
        if self.resident or len(table) < count:
            return self.tensor(within(table, every, *bounds)).float()
        start, first, end = bounds
        values = stretches(table, start, count)
        if (at := self._among((start < first) | (start + count > end))) is not None:
            values[at] = within(table, every, start[at], first[at], end[at])
        return self.tensor(values).float()

    def picked(self, role: Role, name: str, windows: Numbers, samples: Tensor) -> Tensor:
        """As `values`, but (window, *samples, H, W). Samples count from the window's start, and may lie before it."""
        table, *bounds = self._bounds(name, self.slices(role, name, windows))
        values = self.tensor(within(table, self.index(samples).view(-1), *bounds)).float()
        return (values if role == "output" else self._shown(name, values)).view(-1, *samples.shape, *table.shape[1:])

    def shots(self, windows: Numbers) -> Tensor:
        """Of the windows, as rows of the store's `shot`."""
        return self.tensor(self._locate(windows)[1])

    def clock(self, windows: Numbers) -> tuple[Tensor, Tensor]:
        """The cuts in seconds, and the (window, column) offsets of each signal's samples from them."""
        windows, shot = self._locate(windows)
        cuts, starts = (self._table(self.store, table).index_select(0, windows) for table in ("cut", "start"))
        offsets = self._clocks.offsets(cuts, shot, starts.index_select(1, self._columns))
        return self.tensor(cuts.float()), self.tensor(offsets)

    def shift(self, rng: np.random.Generator) -> None:
        """Move each cut by up to half the stride from where it was stored. Only timelines follow; tokens do not."""
        cuts = self.index(self.store["cut"] + self.stored.task.train_stride * rng.uniform(-0.5, 0.5, len(self)))
        moved = self._clocks.starts(cuts, self.index(self.shot))
        starts = moved.new_zeros(self.store["start"].shape).index_copy_(1, self._columns, moved)
        for table, values in (("cut", cuts), ("start", starts)):
            # In the same memory each time, which a CUDA graph has recorded.
            self._tables[self.store, table] = self._tables.setdefault(("shifted", table), values).copy_(values)

    def tensor(self, numbers: Numbers) -> Tensor:
        """Where the model is."""
        return sent(self.device, numbers)

    def index(self, numbers: Numbers) -> Tensor:
        """Where the tables are."""
        return sent(self.home, numbers)

    def _bounds(self, name: str, slices: Slices) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A signal's timelines, and the rows at which each slice starts and its shot begins and ends."""
        store, (shot, start) = self._timelines[name], map(self.index, slices)
        offsets = self._offsets(store, "values")
        return self._table(store, "values"), start + (first := offsets[shot]), first, offsets[shot + 1]

    def _shown(self, name: str, values: Tensor) -> Tensor:
        if name in self.blind.channels:
            values[:, :, list(self.blind.channels[name])] = torch.nan
        return values.fill_(torch.nan) if name in self.blind.signals else values

    def _locate(self, windows: Numbers) -> tuple[Tensor, Tensor]:
        """The windows and their shots."""
        windows = self.index(windows)
        return windows, self._kept("shot", lambda: self.shot).index_select(0, windows)

    def _among(self, flags: Tensor) -> Tensor | None:
        """The rows that are flagged, if any; or all rows, where shapes must not depend on values."""
        if self.resident:
            return torch.arange(len(flags), device=self.home)
        return rows if len(rows := flags.nonzero()[:, 0]) else None

    @cached_property
    def _clocks(self) -> Clocks:
        return Clocks(self.layout, self._timelines, self.home)

    @cached_property
    def _columns(self) -> Tensor:
        """Those of the store that the layout keeps."""
        return self.index(np.array([self.stored.task.columns.index(column) for column in self.layout.task.columns]))

    @cached_property
    def _slot_facts(self) -> Tensor:
        """(3, slot): its column in the store, its stream, and whether it is shown."""
        stored = {(role, name): range(at.start, at.stop) for role, name, at in self.stored.streams}
        facts = [
            (column, number, name not in self.blind.signals)
            for number, (role, name, _) in enumerate(self._streams)
            for column in stored[role, name]
        ]
        return self.index(np.array(facts).T.copy())

    @cached_property
    def _token_offsets(self) -> Tensor:
        """(shot, stream)."""
        return self.index(np.stack([self._tokens[name].offsets("tokens") for _, name, _ in self._streams], axis=1))

    @cached_property
    def _target_offsets(self) -> Tensor:
        """(shot, output)."""
        return self.index(np.stack([self.store.offsets(f"output.{name}") for name in self.layout.task.outputs], axis=1))

    def _target_kinds(self) -> NDArray[np.int32]:
        """(window, output) rows of coefficients, or ABSENT or PARTIAL."""
        kinds = np.ascontiguousarray(self.store["targets"][:, self._outputs])
        for column, name in zip(kinds.T, self.layout.task.outputs, strict=True):
            if self._is_timeline(name):
                column[column >= 0] = PARTIAL
        return kinds

    @cached_property
    def _ever_gaps(self) -> list[bool]:
        return list((self._target_kinds() == PARTIAL).any(axis=0))

    def _is_timeline(self, output: str) -> bool:
        """Whether a recipe has made an output's own values its target."""
        codec = self.layout.targets[output]
        return isinstance(codec, Identity) and codec != self.stored.targets[output]

    def _bytes(self, raw: bool) -> int:
        """Of the tables that a model reads."""
        layout, recoded = self.layout, self.layout != self.stored.only(self.layout.tokens, self.layout.targets)
        total = sum(
            self._timelines[name].bytes_of("values") for name in (layout.signals if raw or recoded else layout.targets)
        )
        total += sum(map(self.store.bytes_of, self.store.attributes["tables"]))
        rows = {name: int(store.offsets("tokens")[-1]) for name, store in self._tokens.items() if not raw}
        return total + sum(2 * count * layout.tokens[name].size for name, count in rows.items())

    def _kept(self, key: object, make: Callable[[], NDArray[Any]]) -> Tensor:
        if key not in self._tables:
            self._tables[key] = table_on(self.home, make())
        return self._tables[key]

    def _offsets(self, store: Store, table: str) -> Tensor:
        return self._kept((store, table, "offsets"), lambda: store.offsets(table))

    def _table(self, store: Store, table: str, encoding: str = "") -> Tensor:
        """One that holds coefficients names the signal that it is `encoding`."""
        if encoding in self.blind.channels and not table.startswith("output."):
            if (store, table) not in self._blinded:
                tokens = self._encoded(encoding, self.layout.tokens[encoding], _chunks(store, table), blinded=True)
                self._blinded[store, table] = table_on(self.home, tokens)
            return self._blinded[store, table]
        return self._kept(
            (store, table), lambda: self._coefficients(store, table, encoding) if encoding else store[table]
        )

    def _coefficients(self, store: Store, table: str, name: str) -> NDArray[np.float16]:
        is_target = table.startswith("output.")
        codec, stored = ((of.targets if is_target else of.tokens)[name] for of in (self.layout, self.stored))
        if codec == stored:
            return store[table]
        if is_target:
            whole = np.flatnonzero(self._target_kinds()[:, self.layout.task.outputs.index(name)] >= 0)
            return self._encoded(name, codec, self.slices("output", name, whole))
        return self._encoded(name, codec, _chunks(store, table))

    def _encoded(self, name: str, codec: Codec, slices: Slices, *, blinded: bool = False) -> NDArray[np.float16]:
        """A table that the cache does not have, in a file that has no name and so outlives nothing."""
        count, block = len(slices.shot), max(1, BLOCK_VALUES // math.prod(codec.shape))
        if not count:
            return np.empty((0, codec.size), np.float16)
        encode = coder(codec, self.device).encode
        with tempfile.TemporaryFile() as file, torch.autocast(self.device.type, enabled=False):
            for first in range(0, count, block):
                some = Slices(*(column[first : first + block] for column in slices))
                values = self.samples(name, some, codec.shape[2])
                tokens = encode((self._shown(name, values) if blinded else values).nan_to_num_(0))
                if not tokens.isfinite().all():
                    raise UserError(f"the codec {codec.kind} gave tokens of {name} that are not finite")
                file.write(tokens.clamp(-HALF_MAX, HALF_MAX).half().numpy(force=True).tobytes())
            file.flush()
            return np.asarray(np.memmap(file, np.float16, "r", shape=(count, codec.size)))


def _chunks(store: Store, table: str) -> Slices:
    starts = store["first_sample" if table == "tokens" else f"{table}.first_sample"]
    return Slices(_shot_of_rows(store, table), starts.copy())


def _shot_of_rows(store: Store, table: str) -> Index:
    return np.repeat(np.arange(len(store["shot"])), np.diff(store.offsets(table)))
