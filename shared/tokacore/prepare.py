"""From a recorded signal to a standardised timeline, as a protocol prescribes."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from tokacore.catalogue import Signal
from tokacore.errors import UserError

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

MAX_VALUES = 30_000_000  # in one array of one shot; the archive's largest has about a quarter of this
MAX_SECONDS = 20.0  # from zero; MAST's shots last under one


@dataclass(frozen=True)
class Recording:
    values: Floats  # (..., T) in physical units
    time: Floats  # (T,) seconds
    rating: Floats | None = None  # (T,)
    absent_chunks: int = 0  # read as the array's fill value


@dataclass(frozen=True)
class Timeline:
    """A prepared signal of one shot, evenly sampled. An absent signal has no samples."""

    values: NDArray[np.float32]  # (H, W, T) standardised, NaN where unmeasured
    time: Floats  # (T,) seconds
    absurd: int = 0  # samples discarded as absurd
    absent_chunks: int = 0  # of its array
    lattices: dict[object, Indices] = field(default_factory=dict, init=False, compare=False)  # every task asks again

    @cached_property
    def measured(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.values)

    @cached_property
    def has_gaps(self) -> bool:
        return bool(np.isnan(self.values.max(initial=0)))

    @cached_property
    def filled(self) -> NDArray[np.float32]:
        """The values, with the signal's mean in the gaps."""
        if not self.has_gaps:
            return self.values
        filled = self.values.copy()
        np.copyto(filled, 0, where=~self.measured)
        return filled

    @cached_property
    def valid_times(self) -> Floats:
        return self.time[self.measured.any(axis=(0, 1))] if self.has_gaps else self.time

    @cached_property
    def _totals(self) -> dict[str, Indices]:
        """How many samples of each kind come before each."""
        if not self.has_gaps:
            return dict.fromkeys(("any", "all"), np.arange(len(self.time) + 1))
        flags = np.zeros((2, len(self.time) + 1), np.int64)
        flags[0, 1:], flags[1, 1:] = self.measured.any(axis=(0, 1)), self.measured.all(axis=(0, 1))
        return dict(zip(("any", "all"), flags.cumsum(axis=1), strict=True))

    def holds(self, kind: Literal["any", "all"], start: Indices, length: Indices | int) -> NDArray[np.bool_]:
        """Whether any or all of the values in each range of samples were measured. Ranges may overhang."""
        totals = self._totals[kind]
        before, after = totals.take(start, mode="clip"), totals.take(start + length, mode="clip")
        held: NDArray[np.bool_] = after > before if kind == "any" else after - before == length
        return held


def prepare(signal: Signal, recording: Recording | None) -> Timeline:
    steps = signal.steps
    absent = Timeline(np.empty((*signal.shape, 0), np.float32), np.empty(0))
    if recording is None or (steps.rating and recording.rating is None) or not recording.values.size:
        return absent
    values = recording.values
    with np.errstate(invalid="ignore", over="ignore"):  # infinities are counted below
        if steps.rating:
            values = np.where(recording.rating == 0, np.nan, values)
        values, time = on_grid(values, recording.time, signal.stored.dt)
        if steps.bound:
            values = np.where(np.abs(values) > steps.bound, np.nan, values)
        if steps.frame:
            values, time = stft_power(values, time, steps.frame)
        if not len(time):
            return absent
        if steps.points:
            values = resample_boundary(values, steps.points)
        standard = np.empty((*signal.shape, len(time)), np.float32)
        np.multiply((values - signal.mean).reshape(standard.shape), 1 / signal.std, out=standard)
    wild = np.abs(standard) > steps.absurd
    if absurd := int(np.count_nonzero(wild)):
        standard[wild] = np.nan
    if steps.fill:
        gaps = np.isnan(standard)
        standard[gaps & ~gaps.all(axis=(0, 1))] = 0
    return Timeline(standard, time, absurd, recording.absent_chunks)


def on_grid(values: Floats, time: Floats, dt: float) -> tuple[Floats, Floats]:
    """Bring another rate, or an uneven axis, to one sample every `dt` by holding the previous sample."""
    if _is_even(time, dt):
        return values, time
    known = np.flatnonzero(np.isfinite(time))
    time, first = np.unique(time[known], return_index=True)
    if _is_even(time, dt):
        return values[..., known[first]], time
    count = int((time[-1] - time[0]) / dt + 1e-3) + 1
    if max(-time[0], time[-1]) > MAX_SECONDS or count * values[..., 0].size > MAX_VALUES:
        raise UserError(f"its times run from {time[0]:.3g} to {time[-1]:.3g}, past the limit; are they seconds?")
    grid, step = time[0] + dt * np.arange(count), np.median(np.diff(time))
    previous = np.searchsorted(time, grid + step / 100, side="right") - 1
    # A sample is held until the next one is due, not across a gap in the recording.
    held = (np.diff(time, append=np.inf)[previous] < 1.5 * step) | (grid - time[previous] < 0.98 * step)
    return np.where(held, values[..., known[first[previous]]], np.nan), grid


def _is_even(time: Floats, dt: float) -> bool:
    """Also false for times that are NaN or out of bounds."""
    if not len(time):
        return True
    within = max(-time[0], time[-1]) <= MAX_SECONDS
    return bool(within and np.abs(time - time[0] - dt * np.arange(len(time))).max() < dt / 4)


def stft_power(values: Floats, time: Floats, frame: int) -> tuple[Floats, Floats]:
    """(C, T) waveforms to (C, frame/2, frames) power, each frame dated by its last sample."""
    count = len(time) // frame
    frames = values[:, : count * frame].reshape(len(values), count, frame)
    spectrum = fft.rfft(frames * np.hanning(frame))[..., : frame // 2]
    return (spectrum.real**2 + spectrum.imag**2).transpose(0, 2, 1), time[frame - 1 :: frame]


def resample_boundary(values: Floats, points: int) -> Floats:
    """(P, T) with NaN among the points to (points, T), interpolating by point index."""
    gaps = np.isnan(values)
    packed = np.take_along_axis(values, np.argsort(gaps, axis=0, kind="stable"), axis=0)
    last = np.maximum((~gaps).sum(axis=0) - 1, 0)
    position = np.linspace(0, 1, points)[:, None] * last
    below = position.astype(np.int64)
    low, high = (np.take_along_axis(packed, i, axis=0) for i in (below, np.minimum(below + 1, last)))
    return np.asarray(low + (position - below) * (high - low))
