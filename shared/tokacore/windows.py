"""Where a task's windows fall in a shot, and which of them are usable."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokacore.catalogue import Protocol, Signal
from tokacore.prepare import Floats, Indices, Timeline
from tokacore.tasks import Role, Task

TEST_STRIDE = 0.001


def length(task: Task, role: Role, signal: Signal) -> int:
    """The samples in one window of a signal."""
    n_in, n_delta, n_out = map(signal.samples, (task.input_length, task.delta, task.output_length))
    return {"input": n_in, "actuator": n_in + n_delta + n_out, "output": n_out}[role]


def leads(task: Task, protocol: Protocol, signal: Signal) -> Floats:
    """Seconds from the cut to each sample of an output, to within half a sample."""
    steps = np.arange(length(task, "output", signal)) + (protocol.sampling == "compare") / 2
    return np.round(task.delta + signal.dt * steps, 9)


@dataclass(frozen=True)
class Windows:
    """Every candidate window of a shot."""

    cuts: Floats  # seconds
    starts: dict[tuple[Role, str], Indices]  # first sample in each timeline; may lie outside it
    has_input: NDArray[np.bool_]
    has_target: NDArray[np.bool_]

    def table(self, windows: Indices) -> NDArray[np.int32]:
        """(window, column) first samples, in the order of the task's columns."""
        return np.stack([start[windows] for start in self.starts.values()], axis=1).astype(np.int32)


def find_windows(
    task: Task,
    protocol: Protocol,
    signals: Mapping[str, Signal],
    shot: Mapping[str, Timeline],
    stride: float | None,
    *,
    test_filter: bool = False,
    cuts: Floats | None = None,
) -> Windows:
    """The protocol's test windows or, given a `stride`, training windows, which `test_filter` holds to its rules.

    Training cuts are multiples of the stride, whatever the task, so that tasks share chunks. Shots start at arbitrary
    times, so over many shots these cuts meet every phase of the 200 Hz signals, as test cuts do.
    Windows at given `cuts` are for predicting, and need no target.
    """
    origin, first, last = _span(task, protocol, shot)
    predicting = cuts is not None
    cuts = _cuts(first, last, stride) if cuts is None else cuts
    strict = test_filter or stride is None
    needs = protocol.needs if strict else "any"
    starts, given, targets = {}, [], []
    for role, name in task.columns:
        signal, timeline = signals[name], shot[name]
        count = length(task, role, signal)
        if role == "output":
            start = _locate(protocol, signal, timeline, origin, cuts + task.delta)
            targets.append(timeline.holds(needs, start, count))
        else:
            start = _locate(protocol, signal, timeline, origin, cuts) - signal.samples(task.input_length)
            whole_history = strict and protocol.sampling == "nearest" and not task.markovian
            since = np.minimum(start, 0) if whole_history else start
            given.append(timeline.holds(needs, since, start + count - since))
        starts[role, name] = start
    has_target = np.all(targets, axis=0) if strict else np.any(targets, axis=0)
    return Windows(cuts, starts, np.any(given, axis=0), has_target | predicting)


def every_cut(task: Task, shot: Mapping[str, Timeline], stride: float) -> Floats:
    """From the first whole input window to the last input, whatever the outputs. Some input must have a value."""
    axes = [time for _, name in task.given if len(time := shot[name].valid_times)]
    return np.arange(min(t[0] for t in axes) + task.input_length, max(t[-1] for t in axes) + TEST_STRIDE, stride)


def _cuts(first: float, last: float, stride: float | None) -> Floats:
    if stride is None:
        return np.arange(first, last, TEST_STRIDE)
    return np.arange(math.ceil(first / stride), math.ceil(last / stride), dtype=float) * stride


def _span(task: Task, protocol: Protocol, shot: Mapping[str, Timeline]) -> tuple[float, float, float]:
    """The earliest time that counts, the first cut, and the bound on cuts, which leaves none without outputs."""
    if protocol.sampling == "compare":
        axes = [time for name in task.outputs if len(time := shot[name].time)]
        first, last = min((time[0] for time in axes), default=0.0), max((time[-1] for time in axes), default=0.0)
        return first, first, last
    begins = [time[0] for _, name in task.given if len(time := shot[name].valid_times)]
    ends = [time[-1] for name in task.outputs if len(time := shot[name].valid_times)]
    origin = min(begins, default=0.0)
    last = max(ends) - task.delta - task.output_length if begins and ends else origin
    return origin, origin + task.input_length, last


def _locate(protocol: Protocol, signal: Signal, timeline: Timeline, origin: float, times: Floats) -> Indices:
    """The first sample that falls on the far side of each time."""
    if protocol.sampling == "compare" or not len(timeline.time):
        return np.searchsorted(timeline.time, times, side="right")
    # The benchmark pads a late signal before it rounds, and ties depend on doing the same arithmetic.
    first, dt = timeline.time[0], signal.dt
    padding = math.ceil((first - origin) / dt) + 1 if first > origin else 0
    return np.asarray(np.rint((times - (first - dt * padding)) / dt) - padding, np.int64)
