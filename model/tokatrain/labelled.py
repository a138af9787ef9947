"""Predicting's two ends: a shot from a file, xarray or plain arrays, and predictions as labelled data."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from tokacore.arrays import xarray_tree
from tokacore.catalogue import Signal, stored_signals
from tokacore.errors import UserError, unknown
from tokacore.files import scratch_path
from tokacore.layout import Layout
from tokacore.prepare import Floats, Recording, Timeline, prepare
from tokacore.shots import SUFFIXES, Shot, array_paths, check_shape, open_shot
from tokacore.windows import leads

AnyShot = str | os.PathLike[str] | xr.DataTree | xr.Dataset | Mapping[str, tuple[ArrayLike, ArrayLike]]


def timelines(shot: AnyShot, layout: Layout) -> dict[str, Timeline]:
    """Only inputs and actuators are read."""
    given = [layout.signals[name] for name in layout.tokens]
    if isinstance(shot, xr.DataTree | xr.Dataset):
        nodes = shot.subtree if isinstance(shot, xr.DataTree) else [xr.DataTree(shot)]
        tree = xarray_tree({node.path: node.to_dataset() for node in nodes}, array_paths(given))
        recordings = _read(Shot(replace(tree, zarr2=True), given), given)  # no format hints at the layout
    elif isinstance(shot, Mapping):
        for name in shot.keys() - layout.signals.keys() - stored_signals().keys():
            raise unknown("signal", str(name), layout.tokens)
        recordings = {signal.name: _recording(signal, shot[signal.name]) for signal in given if signal.name in shot}
    else:
        path = Path(shot)
        if not path.exists() or not (path.is_dir() or path.name.endswith(SUFFIXES)):
            raise UserError(f"{path} is no shot: name a {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}")
        with _about(path), open_shot(path, path.name, given) as opened:
            recordings = _read(opened, given)
    prepared = {}
    for name, signal in layout.signals.items():
        with _about(name):
            prepared[name] = prepare(signal, recordings.get(name))
    return prepared


@contextmanager
def _about(what: object) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{what}: {error}") from None
    except Exception as error:  # damaged files fail in zipfile, h5py and numpy in too many ways to list
        raise UserError(f"{what} cannot be read ({type(error).__name__}: {error})") from error


def _read(shot: Shot, signals: Sequence[Signal]) -> dict[str, Recording | None]:
    recordings = {}
    for signal in signals:
        with _about(signal.name):
            recordings[signal.name] = shot.read(signal)
    return recordings


def _recording(signal: Signal, pair: object) -> Recording:
    with _about(signal.name):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UserError("give a pair: its times in seconds, and its values")
        arrays: list[Floats] = [np.ma.filled(np.ma.asarray(array, float), np.nan) for array in pair]
        time, values = arrays
        if time.ndim != 1 or values.shape[-1:] != time.shape:
            raise UserError(f"it has {values.shape} values for {time.shape} times: give (times, values), time last")
        check_shape(signal, values)
    return Recording(values, time, np.ones(len(time)))


def labelled(layout: Layout, cuts: Floats, predictions: Sequence[NDArray[np.float32]]) -> xr.Dataset:
    """From each output's standardised (cut, T, H, W) values. Outputs that disagree on an axis get a suffix on it."""
    signals = [layout.signals[name] for name in layout.task.outputs]
    axes = [{"lead": leads(layout.task, layout.protocol, signal), **signal.axes} for signal in signals]
    coordinates: dict[str, Any] = {"cut": ("cut", cuts, {"units": "s"})}
    variables = {}
    for signal, own, values in zip(signals, axes, predictions, strict=True):
        units = {"lead": "s", **dict.fromkeys(signal.stored.grid, "m")} | (
            {"frequency": "Hz"} if signal.steps.frame else {}
        )
        dims = []
        for dim, labels in own.items():
            shared = all(np.array_equal(labels, other.get(dim, labels)) for other in axes)
            suffix = (
                "" if shared else f"_{1 / signal.dt:.6g}Hz".replace(".", "_") if dim == "lead" else f"_{signal.name}"
            )
            dims.append(dim + suffix)
            if dim in units or signal.stored.channels:  # mere positions would pass for the user's own coordinate
                coordinates[dims[-1]] = (dims[-1], labels, {"units": units[dim]} if dim in units else {})
            if dim == "lead":
                coordinates[f"time{suffix}"] = (("cut", dims[0]), cuts[:, None] + labels, {"units": "s"})
        values *= signal.std
        values += signal.mean
        shape = (len(cuts), *map(len, own.values()))
        variables[signal.name] = (("cut", *dims), values.reshape(shape), {"units": signal.units})
    if taken := sorted(variables.keys() & coordinates.keys()):
        raise UserError(f"the output {taken[0]} has the name of an axis: rename it in its [signals] table")
    return xr.Dataset(variables, coordinates)


def check_target(out: Path) -> None:
    if out.suffix not in (".nc", ".zarr"):
        raise UserError(f"--out {out} must end in .nc or .zarr")
    if out.exists():
        raise UserError(f"{out} exists: delete it, or pass another --out")


def save(predictions: xr.Dataset, out: Path) -> None:
    """Whole or not at all."""
    (folder := scratch_path(out.parent)).mkdir(parents=True)
    try:
        if out.suffix == ".nc":
            predictions.to_netcdf(folder / out.name, engine="h5netcdf")
        else:
            predictions.to_zarr(folder / out.name, zarr_format=2)
        (folder / out.name).rename(out)
    finally:
        shutil.rmtree(folder)
