"""The benchmark's windows and tokens, one at a time, written to be obviously right and sharing no code with them."""

import math

import numpy as np
from scipy.fft import dctn


def windows(task, protocol, signals, shot):
    """Yield each kept test window: its index, its cut, and {(role, signal): (H, W, T)}."""
    yield from (_revised if protocol == "revised" else _paper)(task, signals, shot)


def _counts(task, signal):
    return [round(seconds / signal.dt) for seconds in (task.input_length, task.delta, task.output_length)]


def _nan(signal, count):
    return np.full((*signal.shape, count), np.nan, np.float32)


def _revised(task, signals, shot):
    valid = {name: line.time[np.isfinite(line.values).any(axis=(0, 1))] for name, line in shot.items()}
    begins = [valid[name][0] for name in task.inputs + task.actuators if len(valid[name])]
    if not begins or any(len(valid[name]) == 0 for name in task.outputs):
        return
    t0, t1 = min(begins), max(valid[name][-1] for name in task.outputs)
    padded = {}
    for name, line in shot.items():
        if len(line.time):
            a, dt = line.time[0], signals[name].dt
            front = math.ceil((a - t0) / dt) + 1 if a > t0 else 0
            back = math.ceil((t1 - line.time[-1]) / dt) + 1 if line.time[-1] < t1 else 0
            pieces = [_nan(signals[name], front), line.values, _nan(signals[name], back)]
            padded[name] = a - dt * front, np.concatenate(pieces, axis=-1)
    cuts = np.arange(t0 + task.input_length, t1 - task.delta - task.output_length, 0.001)
    for index, cut in enumerate(cuts):
        window, seen = {}, False
        for role, name in task.columns:
            n_in, n_d, n_out = _counts(task, signals[name])
            a, values = padded.get(name, (0.0, _nan(signals[name], 1)))
            origin, k, k_out = (round((t - a) / signals[name].dt) for t in (t0, cut, cut + task.delta))
            ranges = {"input": (k - n_in, k), "actuator": (k - n_in, k + n_d + n_out), "output": (k_out, k_out + n_out)}
            first, end = ranges[role]
            window[role, name] = values.take(np.arange(first, end), axis=-1, mode="clip")
            if role != "output" and not seen:
                history = np.arange(first if task.markovian else origin, end)
                seen = np.isfinite(values.take(history, axis=-1, mode="clip")).any()
        if seen and all(np.isfinite(window["output", name]).any() for name in task.outputs):
            yield index, cut, window


def _paper(task, signals, shot):
    axes = [shot[name].time for name in task.outputs if len(shot[name].time)]
    for index, cut in enumerate(np.arange(min(t[0] for t in axes), max(t[-1] for t in axes), 0.001) if axes else ()):
        window = {}
        for role, name in task.columns:
            signal, line = signals[name], shot[name]
            n_in, n_d, n_out = _counts(task, signal)
            past = line.values[..., np.flatnonzero(line.time <= cut)[-n_in:]]
            past = np.concatenate([_nan(signal, n_in - past.shape[-1]), past], axis=-1)
            count = n_out if role == "output" else n_d + n_out
            future = line.values[..., np.flatnonzero(line.time > cut + task.delta)[:count]]
            future = np.concatenate([future, _nan(signal, max(count - future.shape[-1], 0))], axis=-1)
            window[role, name] = {"input": past, "actuator": np.concatenate([past, future], -1), "output": future}[role]
        whole = {key: not np.isnan(values).any() for key, values in window.items()}
        if any(whole[key] for key in task.given) and all(whole["output", name] for name in task.outputs):
            yield index, cut, window


def encode(values, codec):
    """One (H, W, T) chunk or target; None if nothing in it was measured."""
    if np.isnan(values).all():
        return None
    filled = np.nan_to_num(values).astype(float)
    if codec.kind == "identity":
        return filled.ravel()
    h, w, t = codec.box
    kept = dctn(filled, norm="ortho")[:h, :w, :t].ravel()
    return kept[list(codec.ranked)] if codec.ranked else kept


def chunks(values, length, stride, count):
    """Newest first."""
    ends = range(values.shape[-1], length - 1, -stride)
    return [values[..., end - length : end] for end in ends][:count]
