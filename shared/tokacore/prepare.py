"""From a recorded signal to a standardised timeline, as a protocol prescribes."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from tokacore.catalogue import Signal, Stored
from tokacore.errors import UserError

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

MAX_VALUES = 30_000_000  # in one array of one shot; the archive's largest has about a quarter of this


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


@np.errstate(invalid="ignore", over="ignore")  # infinities are absurd, and are left out later
def physical(signal: Signal, recording: Recording | None) -> tuple[Floats, Floats]:
    """The values and times after every step but standardising. An absent signal has none."""
    steps = signal.steps
    if recording is None or (steps.rating and recording.rating is None) or not recording.values.size:
        return np.empty(0), np.empty(0)
    values = np.where(recording.rating == 0, np.nan, recording.values) if steps.rating else recording.values
    values, time = on_grid(values, recording.time, signal.stored)
    if steps.bound:
        values = np.where(np.abs(values) > steps.bound, np.nan, values)
    if steps.frame:
        values, time = stft_power(values, time, steps.frame)
    return resample_boundary(values, steps.points) if steps.points and len(time) else values, time


def prepare(signal: Signal, recording: Recording | None) -> Timeline:
    steps, (values, time) = signal.steps, physical(signal, recording)
    standard = np.empty((*signal.shape, len(time)), np.float32)
    if not recording or not len(time):
        return Timeline(standard, time)
    with np.errstate(over="ignore"):
        np.multiply((values - signal.mean).reshape(standard.shape), 1 / signal.std, out=standard)
    wild = np.abs(standard) > steps.absurd
    if absurd := int(np.count_nonzero(wild)):
        standard[wild] = np.nan
    if steps.fill:
        gaps = np.isnan(standard)
        standard[gaps & ~gaps.all(axis=(0, 1))] = 0
    return Timeline(standard, time, absurd, recording.absent_chunks)


def on_grid(values: Floats, time: Floats, stored: Stored) -> tuple[Floats, Floats]:
    """Bring another rate, or an uneven axis, to the catalogue's rate by holding the previous sample."""
    dt = stored.dt
    if _is_even(time, stored):
        return values, time
    known = np.flatnonzero(np.isfinite(time))
    time, first = np.unique(time[known], return_index=True)
    if _is_even(time, stored):
        return values[..., known[first]], time
    count = int((time[-1] - time[0]) / dt + 1e-3) + 1
    if max(-time[0], time[-1]) > stored.longest or count * values[..., 0].size > MAX_VALUES:
        remedy = " If not, give `time_unit`; if so, raise `longest`." * bool(stored.array)
        raise UserError(
            f"its times run from {time[0]:.3g} to {time[-1]:.3g}, past the limit; are they seconds?{remedy}"
        )
    grid, step = time[0] + dt * np.arange(count), np.median(np.diff(time))
    previous = np.searchsorted(time, grid + step / 100, side="right") - 1
    # A sample is held until the next one is due, not across a gap in the recording.
    held = (np.diff(time, append=np.inf)[previous] < 1.5 * step) | (grid - time[previous] < 0.98 * step)
    return np.where(held, values[..., known[first[previous]]], np.nan), grid


def _is_even(time: Floats, stored: Stored) -> bool:
    """Also false for times that are NaN or out of bounds."""
    if not len(time):
        return True
    dt, within = stored.dt, max(-time[0], time[-1]) <= stored.longest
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
