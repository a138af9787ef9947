"""One shot's rows for each kind of store. Nothing here loops over windows or chunks."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokacore.catalogue import Protocol, Signal
from tokacore.chunks import Chunking, chunk_starts, shared_starts
from tokacore.codecs import Codec
from tokacore.errors import UserError
from tokacore.halves import HALF_MAX, to_half
from tokacore.layout import ABSENT, OWN, PARTIAL, Layout
from tokacore.prepare import Floats, Indices, Timeline
from tokacore.windows import find_windows


@dataclass
class Rows:
    tables: dict[str, NDArray[Any]] = field(default_factory=dict)
    tally: Counter[str] = field(default_factory=Counter)

    def encode(self, table: str, codec: Codec, timeline: Timeline, starts: Indices) -> None:
        """Add a float16 table. A coefficient sums many samples, so it may saturate although no sample is absurd."""
        if not len(starts):
            self.tables[table] = np.empty((0, codec.size), np.float16)
            return
        tokens = codec.encode_slices(timeline.filled, starts)
        if not (largest := np.abs(tokens).max()) <= HALF_MAX:
            if np.isnan(largest):
                raise UserError(f"the codec {codec.kind} gave NaN")
            self.tally["saturated"] += int(np.count_nonzero(np.abs(tokens) > HALF_MAX))
            tokens = tokens.clip(-HALF_MAX, HALF_MAX)
        self.tables[table] = to_half(tokens)


def timeline_rows(timeline: Timeline, test: bool) -> Rows:
    values: NDArray[Any] = timeline.values
    if not test:
        values = to_half(timeline.filled)
        if timeline.has_gaps:
            values[~timeline.measured] = np.nan
    first = timeline.time[:1] if len(timeline.time) else np.full(1, np.nan)
    extremes = [bound.reduce(timeline.values, axis=None, initial=np.nan) for bound in (np.fmin, np.fmax)]
    tables = {
        "values": np.ascontiguousarray(values.transpose(2, 0, 1)),
        "first_time": first,
        "measured": np.array([np.count_nonzero(timeline.measured)], np.int64),
        "extremes": np.array([extremes], np.float32),
    }
    return Rows(tables, Counter(absurd=timeline.absurd, absent_chunks=timeline.absent_chunks))


def token_rows(
    protocol: Protocol, signal: Signal, chunking: Chunking, codec: Codec, timeline: Timeline, test: bool
) -> Rows:
    starts = shared_starts(protocol, signal, timeline, chunking, test)
    rows = Rows({"first_sample": starts.astype(np.int32)})
    rows.encode("tokens", codec, timeline, starts)
    return rows


def window_rows(layout: Layout, shot: Mapping[str, Timeline], test: bool, cuts: Floats | None = None) -> Rows:
    task, rows = layout.task, Rows()
    windows = find_windows(task, layout.protocol, layout.signals, shot, None if test else task.train_stride, cuts=cuts)
    chunks = [
        chunk_starts(task, role, layout.signals[name], shot[name], windows, layout.chunking)
        for role, name in task.given
    ]
    valid = [
        shot[name].holds("any", starts, layout.tokens[name].shape[2])
        for (_, name), starts in zip(task.given, chunks, strict=True)
    ]
    has_input = windows.has_input if test and cuts is None else np.hstack(valid).any(axis=1)
    kept = np.flatnonzero(has_input & windows.has_target)
    rows.tally.update(
        kept=len(kept),
        no_target=int((~windows.has_target).sum()),
        no_input=int((windows.has_target & ~has_input).sum()),
        shots_without_windows=int(not len(kept)),
    )

    slots = []
    for (role, name), every, usable in zip(task.given, chunks, valid, strict=True):
        shared = shared_starts(layout.protocol, layout.signals[name], shot[name], layout.chunking, test)
        starts, usable = every[kept], usable[kept]
        slot = np.where(usable, shared.searchsorted(starts), ABSENT)
        stray = usable & (shared.take(slot, mode="clip") != starts) if len(shared) else usable
        if len(own := starts[stray]):
            own, row = np.unique(own, return_inverse=True)
            slot[stray] = OWN - row
        slots.append(slot)
        rows.encode(f"{role}.{name}", layout.tokens[name], shot[name], own)
        rows.tables[f"{role}.{name}.first_sample"] = own.astype(np.int32)

    targets = np.empty((len(kept), len(task.outputs)), np.int32)
    for column, name in enumerate(task.outputs):
        codec, starts = layout.targets[name], windows.starts["output", name][kept]
        # Coefficients would mix measured values with fill, so only whole targets get them; scores need none.
        whole = shot[name].holds("all", starts, codec.shape[2]) & (not test)
        others = np.where(shot[name].holds("any", starts, codec.shape[2]), PARTIAL, ABSENT)
        targets[:, column] = np.where(whole, whole.cumsum() - 1, others)
        rows.encode(f"output.{name}", codec, shot[name], starts[whole])

    rows.tables.update(
        window_index=kept.astype(np.int32),
        cut=windows.cuts[kept],
        start=windows.table(kept),
        slots=np.hstack(slots).astype(np.int32),
        targets=targets,
    )
    if task.baseline_stride and not test:
        windows = find_windows(task, layout.protocol, layout.signals, shot, task.baseline_stride, test_filter=True)
        rows.tables["baseline_start"] = windows.table(np.flatnonzero(windows.has_input & windows.has_target))
    return rows
