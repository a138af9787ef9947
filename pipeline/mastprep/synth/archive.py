"""Writing synthetic shots in the tokamark/v1 layout, with the archive's share of absent signals and dead channels."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr

from mastprep.cluster import Cluster
from mastprep.sources.base import SPLIT_FILE
from mastprep.splits import random_split
from mastprep.synth.diagnostics import RADII, clock, measure
from mastprep.synth.fields import R, Z
from mastprep.synth.plasma import simulate
from tokacore.catalogue import stored_signals
from tokacore.errors import UserError
from tokacore.files import write_text
from tokacore.prepare import Floats

FIRST_SHOT = 100001  # far from any real shot's number
_MARK = "synthetic.json"
_COORDINATES = {"equilibrium": {"major_radius": R, "z": Z}, "thomson_scattering": {"major_radius": RADII}}


def _frailty(channels: int, share: float) -> Floats:
    """Each channel's chance of being dead, averaging `share`. As on a real machine, it is mostly the same few."""
    return np.asarray(((np.random.default_rng(0).permutation(channels) + 0.5) / channels) ** (1 / share - 1))


def make_shot(shot: int, seed: int) -> xr.DataTree:
    """A shot depends on its number and the seed alone."""
    rng = np.random.default_rng([seed, shot])
    discharge = simulate(rng)
    values = measure(discharge, rng)
    groups: dict[str, dict[str, xr.Variable]] = {}
    luck: dict[tuple[str, float], float] = {}  # signals of one instrument go missing together
    for name, stored in stored_signals().items():
        group, array = name.split("-", 1)
        if luck.setdefault((group, stored.absent_share), rng.random()) < stored.absent_share:
            continue
        if stored.dead_share:
            values[name][rng.random(stored.shape) < _frailty(len(stored.channels), stored.dead_share)] = np.nan
        arrays = groups.setdefault(group, {})
        arrays[array] = xr.Variable(stored.dims, values[name], {"units": stored.units})
        arrays[stored.dims[-1]] = xr.Variable(stored.dims[-1], clock(discharge, stored.dt), {"units": "s"})
        if stored.channels:
            arrays[stored.dims[0]] = xr.Variable(stored.dims[0], np.array(stored.channels))
        arrays |= {dim: xr.Variable(dim, at, {"units": "m"}) for dim, at in _COORDINATES.get(group, {}).items()}
    if "equilibrium" in groups:
        groups["equilibrium"]["ip_rating"] = xr.Variable("time", values["equilibrium-ip_rating"])
    datasets = {group: xr.Dataset(arrays) for group, arrays in groups.items()}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs={"synthetic": True}), **datasets})


def _write_shot(folder: Path, shot: int, seed: int) -> None:
    scratch = folder / f".{shot}.tmp"
    make_shot(shot, seed).to_zarr(scratch, mode="w", zarr_format=2, consolidated=True)
    shutil.rmtree(folder / f"{shot}.zarr", ignore_errors=True)  # Dask may run a task twice
    scratch.rename(folder / f"{shot}.zarr")


def synthesise(folder: Path, count: int, seed: int, cluster: Cluster) -> None:
    """Make the shots that `folder` lacks. It must be empty, or made by an earlier call with the same arguments."""
    mark = json.dumps({"shots": count, "seed": seed})
    if any(folder.glob("*")) and not ((folder / _MARK).is_file() and (folder / _MARK).read_text() == mark):
        raise UserError(f"{folder} already holds other files or shots: name a new folder")
    write_text(folder / _MARK, mark)
    shots = list(range(FIRST_SHOT, FIRST_SHOT + count))
    if not (folder / SPLIT_FILE).exists():
        rows = "".join(f"{shot},{split}\n" for shot, split in random_split(shots, seed).items())
        write_text(folder / SPLIT_FILE, f"shot_id,split\n{rows}")
    jobs = [(1, partial(_write_shot, folder, shot, seed)) for shot in shots if not (folder / f"{shot}.zarr").exists()]
    list(cluster.run("Simulating", "shot", len(jobs), jobs))
