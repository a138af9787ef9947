"""Running the commands as users do, and looking at what they leave."""

import csv
import hashlib
import re

import pytest
import torch
import xarray as xr
from click.testing import CliRunner
from safetensors.torch import load_file
from threadpoolctl import threadpool_limits

from mastprep.cli import main as mastprep_main
from mastprep.cluster import Cluster
from tokacore.cache import Manifest
from tokatrain.cli import main as tokatrain_main
from tokatrain.data import WindowSet

COMMANDS = {"mastprep": mastprep_main, "tokatrain": tokatrain_main}
CPU = torch.device("cpu")
SMALL = ("model.width=32", "model.heads=2", "model.layers=2", "model.feedforward=64")
# For `sets`: every training in a second or so.
BRIEF = (*SMALL, "train.epochs=2", "train.min_steps=3", "train.shots=3", "pretrain.shots=1", "pretrain.epochs=1")
cuda = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))
devices = pytest.mark.parametrize("device", ["cpu", cuda])


def invoke(command, *args):
    return CliRunner().invoke(COMMANDS[command], list(map(str, args)), prog_name=command, catch_exceptions=False)


def _succeed(command, *args):
    result = invoke(command, *args)
    assert result.exit_code == 0, result.output
    return result.stdout


def mastprep(*args):
    return _succeed("mastprep", *args)


def tokatrain(*args):
    return _succeed("tokatrain", *args)


def refusal(command, *args):
    """The one line with which a command fails, apart from any plan and progress bar before it."""
    result = invoke(command, *args)
    text = re.sub(r"^(Plan for .*?\n\n|Shots: ).*?\n\n", "", result.stderr, flags=re.S)
    lines = [line for line in text.splitlines() if line.strip("\x1b[A ") and "%|" not in line]
    assert result.exit_code != 0, result.output
    assert len(lines) == 1, result.output
    assert lines[0].startswith("Error: ")
    return lines[0]


def build(source, cache, tasks="1-2", *options):
    return mastprep("build", "--tasks", tasks, "--source", source, "--cache", cache, *options)


def in_this_process(monkeypatch):
    def run(self, title, unit, total, jobs, most=0):
        with threadpool_limits(1):  # as on a worker
            yield from (job() for _, job in jobs)

    monkeypatch.setattr(Cluster, "run", run)


def sets(*overrides):
    return [word for override in overrides for word in ("--set", override)]


def windows_of(cache, task, split, device=CPU, **options):
    return WindowSet(cache, Manifest.load(cache).tasks[task][split], device, **options)


def digests(folder, pattern="**/*"):
    files = (path for path in sorted(folder.glob(pattern)) if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def contents(cache):
    """The tables of a cache's stores, apart from the fingerprints in their names."""
    files = digests(cache / "stores", "**/c.*")
    return sorted((path.split(".zarr")[0][:-17], path.split(".zarr")[1], digest) for path, digest in files.items())


def read_csv(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def nrmse(folder):
    return {row["task"]: float(row["NRMSE_mean"]) for row in read_csv(folder / "groups_metrics.csv")}


def weights(folder):
    return load_file(folder / "weights.safetensors")


def gradient(model):
    return torch.cat([parameter.grad.ravel() for parameter in model.parameters()])


def edit_shot(path, group, change):
    """Replace one group of a shot with `change(dataset)`, or remove it if that is None."""
    groups = xr.open_datatree(path, engine="zarr").load().to_dict()
    groups[f"/{group}"] = change(groups[f"/{group}"])
    tree = xr.DataTree.from_dict({name: ds.drop_encoding() for name, ds in groups.items() if ds is not None})
    tree.to_zarr(path, mode="w", zarr_format=2)
