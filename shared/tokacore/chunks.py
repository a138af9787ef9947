"""Cutting windows into chunks. A chunk is identified by its signal and its first sample."""

import math

import numpy as np
from pydantic import Field, PositiveInt

from tokacore.catalogue import Protocol, Signal
from tokacore.prepare import Indices, Timeline
from tokacore.records import Record
from tokacore.tasks import Role, Task
from tokacore.windows import TEST_STRIDE, Windows, length

TRAIN_GRID = 0.005  # seconds; divides every task's training stride and output length
_TIES = np.array([-1e-3, 1e-3])  # samples; a tie may fall either way


class Chunking(Record):
    length: float = Field(default=0.005, ge=1e-4)  # seconds
    stride: float = Field(default=0.005, ge=1e-4)  # seconds
    max_chunks: PositiveInt = 50  # for each role

    def count(self, task: Task, role: Role) -> int:
        """The chunks in one window."""
        return min(math.floor((duration(task, role) - self.length) / self.stride + 1e-9) + 1, self.max_chunks)

    @property
    def longest(self) -> float:
        """The seconds that a window's chunks can cover."""
        return self.length + (self.max_chunks - 1) * self.stride

    def lattice(self, test: bool) -> float:
        """The seconds between the chunks that tasks share."""
        return math.gcd(round(1e6 * self.stride), round(1e6 * (TEST_STRIDE if test else TRAIN_GRID))) / 1e6


def duration(task: Task, role: Role) -> float:
    return task.input_length + (task.delta + task.output_length if role == "actuator" else 0.0)


def chunk_starts(
    task: Task, role: Role, signal: Signal, timeline: Timeline, windows: Windows, chunking: Chunking
) -> Indices:
    """(window, position) first samples, laid back from the window's end: the newest chunk comes first."""
    step = chunking.stride / signal.dt
    back = np.arange(chunking.count(task, role)) * step
    if len(timeline.time) and not math.isclose(step, round(step)):
        # The stride is no whole number of samples (the STFT): end each chunk at the sample nearest its own time,
        # so that windows a stride apart still share chunks.
        ends = windows.cuts + duration(task, role) - task.input_length
        exact = (ends[:, None] - timeline.time[0]) / signal.dt
        back = np.rint(exact) - np.rint(exact - back)
    newest = windows.starts[role, signal.name] + length(task, role, signal) - signal.samples(chunking.length)
    return np.asarray(newest[:, None] - np.rint(back), np.int64)


def shared_starts(protocol: Protocol, signal: Signal, timeline: Timeline, chunking: Chunking, test: bool) -> Indices:
    """The chunks that any task is likely to need, less the empty ones, in order.

    They depend on the signal alone, so one token store serves every task, including those added later. This is only
    a saving: a task keeps in its own store whichever chunks it does not find here.
    """
    if not len(timeline.time):
        return np.empty(0, np.int64)
    key = protocol.sampling, chunking.length, chunking.stride, test
    if key in timeline.lattices:
        return timeline.lattices[key]
    first, last = timeline.time[0], timeline.time[-1] + chunking.length + signal.dt
    step = chunking.lattice(test)
    ends = np.arange(0.0 if test else -first % step, last - first, step) / signal.dt  # in samples
    ends += {"nearest": 0.5, "compare": 1.0}[protocol.sampling]
    count = signal.samples(chunking.length)
    starts = np.floor(ends[:, None] + _TIES).astype(np.int64).ravel() - count
    starts.sort()
    kept = timeline.holds("any", starts, count)
    kept[1:] &= starts[1:] != starts[:-1]
    return timeline.lattices.setdefault(key, starts[kept])
